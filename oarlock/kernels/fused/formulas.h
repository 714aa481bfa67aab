/* One element's step, for both C and CUDA. It changes the weight w and the states m and v.
 *
 * `decay` is L2 regularisation, and `keep` is AdamW's. Adam's correction of its bias is already in
 * `rate` and `epsilon`.
 */
#define BEGIN(T) T g = gradient + decay * w

#define SGD(T, root) BEGIN(T); w = keep * w - rate * g

#define MOMENTUM(T, root) BEGIN(T); m = first * m + g; w = keep * w - rate * m

#define NESTEROV(T, root) BEGIN(T); m = first * m + g; w = keep * w - rate * (g + first * m)

#define ADAM(T, root)                                                                          \
    BEGIN(T);                                                                                  \
    m = first * m + (1 - first) * g;                                                           \
    v = second * v + (1 - second) * g * g;                                                     \
    w = keep * w - rate * (m / (root(v) + epsilon))
