"""One table of ops, and the three things that are made from it: tensors, programs and sharding.

These files are best read in order:

    table.py, rules.py       what an op is; the ops themselves are in ops/
    value.py, tensor.py      eager mode, and the backward walk that both modes use
    program.py, backward.py  static mode
    dispatch.py              how one function serves both modes
    executor.py, running.py  how a program runs
    mesh.py, sharding/       how a program is split among ranks
"""
