"""Prints the findings of `oarlock doctor` as a table."""

import sys

from rich.text import Text

from oarlock.launcher import doctor
from oarlock.text import printable
from oarlock.views.tables import Cell, console, table

_STYLES = {doctor.OK: "green", doctor.WARNING: "yellow", doctor.PROBLEM: "bold red"}


def show() -> bool:
    """Examine this machine and print the findings. Return False if any of them is a problem."""
    if sys.stderr.isatty():
        print("Checking this machine. Trying out PyTorch or Paddle takes a while.", file=sys.stderr)
    findings = doctor.examine()
    console().print(table(("", "check", "finding"), map(_row, findings)))
    return all(finding.level != doctor.PROBLEM for finding in findings)


def _row(finding: doctor.Finding) -> list[Cell]:
    description = Text(printable(finding.text))
    if finding.fix:
        description.append(f"\nfix: {finding.fix}", style="bold")
    return [Text(finding.level, _STYLES[finding.level]), finding.subject, description]
