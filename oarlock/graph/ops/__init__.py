"""The records of the op table, each beside the function that users call.

graph/table.py explains a record, and the names `xp`, `out` and `grad` that all kernels use. A
record's kernels work on bare arrays. The function beside it takes tensors or variables: it checks
and normalizes the arguments, and then calls `apply`.
"""
