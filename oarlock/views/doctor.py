"""What `oarlock doctor` prints."""

from rich.text import Text

from oarlock.launcher import doctor
from oarlock.text import printable
from oarlock.views.tables import console, table

_STYLES = {doctor.OK: "green", doctor.WARNING: "yellow", doctor.PROBLEM: "bold red"}


def show() -> bool:
    """False if there is a problem."""
    findings = doctor.examine()
    rows = [
        (
            Text(finding.level, _STYLES[finding.level]),
            finding.subject,
            Text.assemble(
                printable(finding.text), (f"\nfix: {finding.fix}" if finding.fix else "", "bold")
            ),
        )
        for finding in findings
    ]
    console().print(table(("", "check", "finding"), rows))
    return all(finding.level != doctor.PROBLEM for finding in findings)
