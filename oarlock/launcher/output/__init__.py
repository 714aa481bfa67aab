"""Carries the ranks' output to the console and the log files.

A `Stream` reads one pipe from a rank, and `Lines` cuts its bytes into whole lines. Those go to an
`Outlet` of the `Console` and to the `Logs`, which leave the actual writing to a `Writer`'s thread.
"""
