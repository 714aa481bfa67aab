"""A rank program that holds a backend to NumPy's answers. Each rank can compute every input."""

import array
import ctypes
import functools
import itertools
import sys
import warnings

import numpy as np

import oarlock

group = oarlock.init(backend=sys.argv[1])
seeds = itertools.count()
warnings.simplefilter("ignore", RuntimeWarning)

INTEGERS = [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]
UFUNCS = {"sum": np.add, "max": np.maximum, "min": np.minimum, "prod": np.multiply, "avg": np.add}
OPS = {
    **dict.fromkeys(["bool", *INTEGERS], ("sum", "max", "min", "prod")),
    **dict.fromkeys(["float16", "float32", "float64"], tuple(UFUNCS)),
    **dict.fromkeys(["complex64", "complex128"], ("sum", "prod", "avg")),
}
# Around each size at which a backend may change its method, and fewer elements than ranks.
SHAPES = [(), (0,), (1, 0, 2), (1,), (6,), (7,), (13, 1), (2049,), (3, 5, 701), (65537,), (131072,)]


def inputs(dtype, shape):
    random, dtype = np.random.default_rng(next(seeds)), np.dtype(dtype)
    whole = (group.size, *shape)
    if dtype.kind in "iu":
        return random.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, whole, dtype, True)
    if dtype.kind == "c":
        return (random.normal(size=whole) + 1j * random.normal(size=whole)).astype(dtype)
    return (
        random.random(whole) < 0.5 if dtype.kind == "b" else random.normal(size=whole).astype(dtype)
    )


def reduced(everyones, op):
    wide = everyones.astype("float32") if everyones.dtype == "float16" else everyones
    total = functools.reduce(UFUNCS[op], wide)
    return np.asarray(total / group.size if op == "avg" else total).astype(everyones.dtype)


def check(everyones, op, x=None):
    x = np.array(everyones[group.rank]) if x is None else x
    assert group.all_reduce(x, op=op) is x
    if x.dtype.kind == "c" and op != "sum":  # NumPy may fuse or reorder the parts
        np.testing.assert_allclose(x, reduced(everyones, op), rtol=1e-5)
    else:
        np.testing.assert_array_equal(x, reduced(everyones, op))
    assert group.broadcast(x.copy()).tobytes() == x.tobytes()


for dtype, ops in OPS.items():
    for op in ops:
        for shape in SHAPES if op == "sum" or dtype == "float32" else [(5,), (9001,)]:
            check(inputs(dtype, shape), op)

every_half = np.arange(65536, dtype="uint16").view("float16")
for op in UFUNCS:
    check(np.stack([np.roll(every_half, 1237 * rank) for rank in range(group.size)]), op)
    special = np.array([np.nan, np.inf, -np.inf, 0, 1e-45, 3e38], "float32")
    check(np.stack([np.roll(special, rank) for rank in range(group.size)]), op)

LAYOUTS = [
    np.array,
    np.asfortranarray,
    lambda a: np.repeat(a, 2, axis=1)[:, ::2],
    lambda a: a[::-1].copy()[::-1],
    lambda a: a.astype(a.dtype.newbyteorder()),
    lambda a: np.frombuffer(bytearray(b"." + a.tobytes()), a.dtype, offset=1).reshape(a.shape),
]
for shift in range(len(LAYOUTS)):  # ranks need not agree on layout
    layout = LAYOUTS[(group.rank + shift) % len(LAYOUTS)]
    everyones = inputs("float64", (30, 40))
    x = layout(everyones[group.rank])
    group.all_reduce(x)
    np.testing.assert_array_equal(x, reduced(everyones, "sum"))
    x = layout(everyones[group.rank])
    np.testing.assert_array_equal(group.broadcast(x, group.size - 1), everyones[-1])

whole = np.zeros(10)
group.all_reduce(whole[::2].__iadd__(1))
assert list(whole) == [group.size, 0] * 5

for src, shape in itertools.product(range(group.size), SHAPES):
    everyones = inputs("int16", shape)
    np.testing.assert_array_equal(
        group.broadcast(np.array(everyones[group.rank]), src=src), everyones[src]
    )
for dtype in "U3", "datetime64[s]", "longdouble", [("a", "i4"), ("b", "f8")]:
    x = (np.arange(5) + group.rank).astype(dtype)
    assert list(group.broadcast(x)) == list(np.arange(5).astype(dtype))
assert list(
    group.broadcast(np.frombuffer(b"ab", "B") if group.rank == 0 else np.zeros(2, "B"))
) == [97, 98]

assert group.all_reduce(array.array("d", [1.5]), "sum")[0] == 1.5 * group.size
assert group.all_reduce((ctypes.c_int * 1)(group.rank), "max")[0] == group.size - 1
assert group.broadcast(x=bytearray([group.rank + 7]), src=np.int64(0)) == bytes([7])

for step in range(3000):  # back to back, so that a rank running ahead would show
    assert group.all_reduce(np.full(1 + step % 40, step + group.rank), "min")[-1] == step
print("all correct on", group.backend)
