"""Carries the ranks' output to the console and the log files.

A `Stream` reads one pipe or pseudo-terminal from a rank. `Lines` cuts a pipe's bytes into whole
lines, and a `Screen` a pseudo-terminal's. The lines go to an `Outlet` of the `Console` and to the
`Logs`, which leave the actual writing to a `Writer`'s thread. On a terminal, the outlet's `Display`
keeps the ranks' unfinished rows below them.
"""
