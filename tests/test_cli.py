"""The commands' help, and how they read a command line and name its mistakes."""

import re

import pytest

from oarlock import cli, flags
from oarlock.env.options import OPTIONS
from oarlock.errors import SettingError


@pytest.fixture
def help_of(capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")

    def read(*command):
        assert cli.main([*command, "--help"]) == 0
        return capsys.readouterr().out

    return read


def test_the_help_of_launch_is_short_and_begins_with_the_common_options(help_of):
    text = help_of("launch")
    assert len(text.splitlines()) < 55
    assert "\nCommon options:\n  -n, --nprocs N" in text
    listed = re.findall(r"^  (?:-\w, )?(--[\w-]+)", text, re.MULTILINE)
    assert sorted(listed) == sorted(["--detach", *(option.flag for option in OPTIONS)])


def test_help_lists_no_option_that_its_command_refuses(help_of):
    assert "--hosts" not in help_of("manifest")
    assert "--module" not in help_of("bench")


def test_no_summary_of_a_command_is_cut_short(help_of):
    assert "..." not in help_of().partition("Commands:")[2]


def test_no_command_is_a_mistake_that_shows_the_help(capsys):
    assert cli.main([]) == 2
    assert "Commands:" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("line", "pattern"),
    [
        ("lanch", "no such command 'lanch'"),
        ("env --log-dirr x", "no such option.*--log-dirr.*.*--log-dir\\b"),
        ("env -n", "option '-n' requires an argument; see oarlock env --help$"),
        ("stop", "missing argument 'JOB'; see oarlock stop --help$"),
        ("logs --tail -1", "invalid value for '--tail'"),
    ],
)
def test_a_mistake_is_one_line_like_any_other(line, pattern):
    with pytest.raises(SettingError, match=f"^{pattern}") as caught:
        cli.main(line.split())
    assert "\n" not in str(caught.value)


def test_a_job_command_gets_its_flags_as_they_were_typed():
    command = flags.JobCommand("any", callback=lambda flags: flags, sections={})
    line = "--nproc_per 2 -n1 -m --env A=1 --env=B=2 -H a -n=3 --log-dir="
    assert flags.run(command, "any", line.split()) == [
        ("nproc-per-node", "2"),
        ("nprocs", "3"),
        ("module", "true"),
        ("env", "A=1"),
        ("env", "B=2"),
        ("-H", "a"),
        ("log-dir", ""),
    ]
