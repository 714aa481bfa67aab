"""Random cases for the collectives, and NumPy's answers. Every rank draws the same ones."""

import functools

import ml_dtypes
import numpy as np

BFLOAT16 = np.dtype(ml_dtypes.bfloat16)
UFUNCS = {"sum": np.add, "max": np.maximum, "min": np.minimum, "prod": np.multiply, "avg": np.add}
INTEGERS = [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]
OPS = {
    np.dtype(name): ops
    for names, ops in [
        (["bool", *INTEGERS], ("sum", "max", "min", "prod")),
        ([BFLOAT16, "float16", "float32", "float64"], tuple(UFUNCS)),
        (["complex64", "complex128"], ("sum", "prod", "avg")),
    ]
    for name in names
}
OPAQUE = [*map(np.dtype, ["S3", "U2", "datetime64[s]", "longdouble", [("a", "i2"), ("b", "f8")]])]


def _unaligned(a):
    return np.frombuffer(bytearray(b"." + a.tobytes()), a.dtype, offset=1).reshape(a.shape)


def _reversed(a):
    if not a.ndim:
        return np.array(a)
    return np.flip(np.flip(a).copy())


def _swapped(a):
    if a.dtype == BFLOAT16:  # It has only one byte order.
        return np.array(a)
    return np.array(a, a.dtype.newbyteorder())


# Each of these makes a copy with the same values, laid out in another way.
LAYOUTS = {
    "plain": np.array,
    "fortran": lambda a: np.array(a, order="F"),
    "strided": lambda a: np.stack([a, a], axis=-1)[..., 0],
    "reversed": _reversed,
    "swapped": _swapped,
    "unaligned": _unaligned,
}


def _on_gpu(cupy, a):
    wide = cupy.asarray(np.stack([a, a], axis=-1))
    return {
        "plain": cupy.asarray(a),
        "strided": wide[..., 0],
        "fortran": cupy.asarray(np.array(a.T, order="C")).transpose(),
    }


def has_bfloat16(cupy):
    return not cupy.__version__.startswith("13.") and np.lib.NumpyVersion(np.__version__) >= "2.1.2"


def gpu_layouts(cupy):
    names = "plain", "strided", "fortran"
    return {
        name: lambda a, name=name: _on_gpu(cupy, np.array(a, order="C"))[name] for name in names
    }


def pick(random, options):
    options = list(options)
    return options[random.integers(len(options))]


def draw_shape(random, dtype):
    """Draw a shape, often of about a power of two of bytes, where a backend may change method."""
    if random.random() < 0.2:
        return pick(random, [(), (0,), (2, 0, 3), (1,), (1, 1)])
    exponent_limit = 15
    if random.random() < 0.3:
        exponent_limit = 21
    size = 2 ** random.integers(3, exponent_limit) // dtype.itemsize
    size = max(1, int(size + random.integers(-2, 3)))
    return pick(random, [(size,), (size,), (3, size // 2), (size // 6, 2, 3)])


def draw_values(random, dtype, shape, extremes=True):
    if dtype.kind in "iu":
        return random.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype, True)
    if dtype.kind == "b":
        return random.random(shape) < 0.7
    if dtype not in OPS:
        return random.integers(0, 100, shape).astype(dtype)
    if dtype.kind == "c":
        return (random.normal(size=shape) + 1j * random.normal(size=shape)).astype(dtype)
    values = random.normal(size=shape)
    if random.random() < 0.3 and values.size and extremes:
        special = [np.nan, np.inf, -np.inf, 0, -0.0, 1e-45, 6e-8, 65504, 3e38]
        values.flat[random.integers(values.size, size=20)] = random.choice(special, 20)
    return values.astype(dtype)


def reduced(everyones, op, hosts=None):
    """Reduce the rows in rank order. With `hosts`, first reduce the ranks of each host."""
    dtype = everyones.dtype
    if dtype in ("float16", BFLOAT16):
        everyones = everyones.astype("float32")
    fold = functools.partial(functools.reduce, UFUNCS[op])
    if hosts:
        total = fold([fold(everyones[ranks]) for ranks in hosts])
    else:
        total = fold(everyones)
    if op == "avg":
        total = total / len(everyones)
    return np.asarray(total).astype(dtype)


def rounds(dtype, op):
    """Say whether the order of combining matters."""
    return dtype.kind not in "biu" and op in ("sum", "prod", "avg")


def assert_same(got, wanted, op=None, ranks_in_any_order=0):
    wanted = np.asarray(wanted)
    assert got.shape == wanted.shape
    assert got.dtype == wanted.dtype or got.dtype.newbyteorder() == wanted.dtype
    got = got.astype(wanted.dtype)
    if ranks_in_any_order and rounds(wanted.dtype, op):
        slack = 4 * ranks_in_any_order * float(ml_dtypes.finfo(wanted.dtype).eps)
        np.testing.assert_allclose(got.astype(complex), wanted.astype(complex), slack, slack)
    elif wanted.dtype.kind == "c" and op in ("prod", "avg"):  # NumPy may fuse or reorder the parts
        np.testing.assert_allclose(got, wanted, rtol=100 * np.finfo(wanted.dtype).eps)
    elif wanted.dtype == BFLOAT16:
        np.testing.assert_array_equal(got.astype("float32"), wanted.astype("float32"))
    else:
        np.testing.assert_array_equal(got, wanted)
