/* These macros do an optimizer step for one element. They are compiled both as C and as CUDA.
 *
 * T is the element's type, and `root` is the square root function for that type. A macro reads
 * `gradient` and the fields of `Scalars` (see __init__.py) from variables of the same names. It
 * updates the weight `w`, and the states that it has: `m` is the momentum, the mean gradient or
 * Adagrad's sum of squared gradients, and `v` is Adam's mean squared gradient.
 *
 * `decay` and `l1` are L2 and L1 regularisation, and `keep` is AdamW's weight decay. The caller has
 * already folded Adam's bias correction into `rate` and `epsilon`. Every state starts at zero, so
 * Adagrad's initial value is added here, as `first`.
 */
#define REGULARISE(T)                                                                          \
    T g = gradient + decay * w;                                                                \
    if (l1 != 0) /* The compiler moves this test out of the loop, so others pay nothing. */   \
        g += l1 * (T)((w > 0) - (w < 0))

#define SGD(T, root) REGULARISE(T); w = keep * w - rate * g

#define MOMENTUM(T, root) REGULARISE(T); m = first * m + g; w = keep * w - rate * m

#define NESTEROV(T, root) REGULARISE(T); m = first * m + g; w = keep * w - rate * (g + first * m)

#define ADAGRAD(T, root)                                                                       \
    REGULARISE(T);                                                                             \
    m = m + g * g;                                                                             \
    w = keep * w - rate * (g / (root(first + m) + epsilon))

#define ADAM(T, root)                                                                          \
    REGULARISE(T);                                                                             \
    m = first * m + (1 - first) * g;                                                           \
    v = second * v + (1 - second) * g * g;                                                     \
    w = keep * w - rate * (m / (root(v) + epsilon))
