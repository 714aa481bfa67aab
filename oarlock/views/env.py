"""Prints the plan of a job for `oarlock env`: as tables, as JSON or as lines for a shell."""

import json
import shlex
import sys
from collections.abc import Iterator
from typing import Any, NamedTuple

from oarlock.env.plan import RankPlan, Variable
from oarlock.env.preview import node_of, preview
from oarlock.env.rank_id import name_ranks
from oarlock.env.spec import Member, Spec
from oarlock.errors import SettingError
from oarlock.text import counted, printable


class _Section(NamedTuple):
    """One table of variables, and the title above it."""

    title: str
    variables: dict[str, Variable]


def show(spec: Spec, only: int | None, *, explain: bool, as_json: bool, export: bool) -> None:
    """Print the variables of every rank, or of rank `only`. `explain` adds each value's reason."""
    if export and as_json:
        raise SettingError("--export and --json are different formats", "give only one", "export")
    if only == -1:  # In a command line for Paddle's launcher, `--rank -1` means any node.
        only = None
    members, ranks = preview(spec, only)
    if not ranks:
        raise SettingError("the job would run nothing", "give it a trainer or a server")
    if export and only is None and sum(member.size for member in members) > 1:
        raise SettingError("--export sets up one rank's shell", "say which with --rank N", "export")
    for note in (*spec.notes, *_notes_on_rank(spec, members, only)):
        print(f"oarlock: {note}", file=sys.stderr)
    if as_json:
        _print_json(ranks, explain)
    elif export:
        lines = "".join(f"{line}\n" for line in _shell_lines(spec, ranks[0], explain))
        sys.stdout.buffer.write(lines.encode(errors="surrogateescape"))
    else:
        _print_tables(spec, members, ranks, explain)


def _notes_on_rank(spec: Spec, members: list[Member], only: int | None) -> Iterator[str]:
    """Warn if --rank shows another host than it names in a line for Paddle's launcher."""
    cluster = spec.cluster
    if only is None or not cluster or cluster.starter or only >= cluster.most:
        return
    has_node_rank = "node_rank" in spec.sources and spec.sources["node_rank"].kind == "flag"
    node = node_of(only, members)
    if node != only and not has_node_rank:
        yield (
            f"warning: this shows rank {only}, which is on node {node}. For oarlock launch and "
            f"Paddle, --rank {only} means node {only}; to see that node, use --node-rank {only}"
        )


def _print_json(ranks: list[RankPlan], explain: bool) -> None:
    """Print one rank at a time. Each lists all endpoints, so the whole can be very large."""
    print('{\n  "ranks": [', end="")
    before = ""
    for rank in ranks:
        text = json.dumps(_as_json(rank, explain), indent=2)
        print(before + f"\n{text}".replace("\n", "\n    "), end="")
        before = ","
    print("\n  ]\n}")


def _as_json(rank: RankPlan, explain: bool) -> dict[str, Any]:
    described = {"rank": rank.rank, "host": rank.host, "env": rank.env}
    if explain:
        described["why"] = {name: variable.why for name, variable in rank.variables.items()}
    return described


def _shell_lines(spec: Spec, rank: RankPlan, explain: bool) -> Iterator[str]:
    for name in _removed_names(spec, rank):
        yield f"unset {shlex.quote(name)}"
    for name, variable in sorted(rank.variables.items()):
        if explain:
            yield f"# {printable(variable.why)}"
        yield f"export {name}={shlex.quote(variable.value)}"


def _removed_names(spec: Spec, rank: RankPlan) -> list[str]:
    """List the variables of an outer job that this rank gets no new value for."""
    return sorted(spec.stale - rank.variables.keys())


def _print_tables(spec: Spec, members: list[Member], ranks: list[RankPlan], explain: bool) -> None:
    from oarlock.views.tables import console, table

    out = console()
    for line in _summary(spec, members):
        out.print(printable(line))
    headers = ["variable", "value"]
    if explain:
        headers.append("why")
    for section in _sections(ranks):
        rows = []
        for name, variable in sorted(section.variables.items()):
            row = [name, variable.value or "''"]
            if explain:
                row.append(variable.why)
            rows.append(row)
        if rows:
            out.print(f"\n{section.title}", style="bold")
            out.print(table(headers, rows))
    removed = _removed_names(spec, ranks[0])
    if removed:
        out.print(f"\nRemoved, as they describe an outer job: {', '.join(removed)}")


def _summary(spec: Spec, members: list[Member]) -> Iterator[str]:
    """Yield the lines above the tables, which say what runs where."""
    inventory = spec.host.inventory
    for host in members:
        processes = counted(host.nprocs, "rank")
        if host.roles.servers:
            processes += f" and {counted(host.roles.servers, 'server')}"
        yield f"{processes} on {host.name}, device {inventory.kind.name} ({inventory.why})"
    if spec.cluster:
        yield "Each host settles its own address, ports and devices at the launch."
    if spec.command:
        yield f"command: {shlex.join(spec.command)}"


def _sections(ranks: list[RankPlan]) -> Iterator[_Section]:
    """Yield the variables that all ranks share, and then those that differ, role by role."""
    shared = {}
    for name, variable in ranks[0].variables.items():
        if all(rank.variables.get(name) == variable for rank in ranks):
            shared[name] = variable
    if len(ranks) > 1:
        yield _Section("Every rank", shared)
    else:
        yield _Section(f"Rank {ranks[0].rank}", shared)

    for role in ("trainer", "server"):
        group = [rank for rank in ranks if rank.id.role == role]
        if not group:
            continue
        differing = {}
        for name, variable in group[0].variables.items():
            if name not in shared:
                values = ", ".join(_shown_value(rank, name) for rank in group)
                differing[name] = Variable(values, variable.why)
        names = name_ranks(rank.rank for rank in group)
        yield _Section(f"{names.capitalize()}, in order", differing)


def _shown_value(rank: RankPlan, name: str) -> str:
    # Only some ranks may have a variable: NCCL_HOSTID goes to those that share a GPU.
    if name not in rank.variables:
        return "(unset)"
    return rank.variables[name].value or "''"
