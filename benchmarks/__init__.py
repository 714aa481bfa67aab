"""Benchmarks that time oarlock against comparable tools.

Run `make bench`, or `python -m benchmarks [NAME...]`. The modules of this package start jobs and
print tables. The scripts that the jobs' ranks run are in `programs/`. docs/benchmarks.md has the
results.
"""
