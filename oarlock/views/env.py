"""What `oarlock env` prints."""

import json
import shlex
import sys
from collections.abc import Iterator
from typing import Any

from oarlock.env.plan import RankPlan
from oarlock.env.preview import preview
from oarlock.env.rank_id import RankId, name_ranks
from oarlock.env.spec import Member, Spec
from oarlock.text import counted, printable


def show(spec: Spec, only: int | None, *, explain: bool, as_json: bool, export: bool) -> None:
    if export and as_json:
        raise ValueError("--export and --json are different formats; give only one")
    only = None if only == -1 else only  # in a Paddle command line it means "any"
    members, ranks = preview(spec, only)
    if export and only is None and sum(member.size for member in members) > 1:
        raise ValueError("--export sets up one rank's shell; say which with --rank N")
    if as_json:
        print(json.dumps({"ranks": [_as_json(rank, explain) for rank in ranks]}, indent=2))
    elif export:
        lines = "".join(f"{line}\n" for line in _exports(spec, ranks[0], explain))
        sys.stdout.buffer.write(lines.encode(errors="surrogateescape"))
    else:
        _tables(spec, members, ranks, explain)


def _as_json(rank: RankPlan, explain: bool) -> dict[str, Any]:
    why = {"why": {name: v.why for name, v in rank.variables.items()}} if explain else {}
    return {"rank": rank.rank, "host": rank.host, "env": rank.env, **why}


def _exports(spec: Spec, rank: RankPlan, explain: bool) -> Iterator[str]:
    for name in sorted(spec.stale - rank.variables.keys()):
        yield f"unset {shlex.quote(name)}"
    for name, (value, why) in sorted(rank.variables.items()):
        if explain:
            yield f"# {printable(why)}"
        yield f"export {name}={shlex.quote(value)}"


def _tables(spec: Spec, members: list[Member], ranks: list[RankPlan], explain: bool) -> None:
    from oarlock.views.tables import console, table

    out = console()
    kind, _, why = spec.host.inventory
    for host in members:
        servers = f" and {counted(host.roles.servers, 'server')}" if host.roles.servers else ""
        title = (
            f"{counted(host.nprocs, 'rank')}{servers} on {host.name}, device {kind.name} ({why})"
        )
        out.print(printable(title))
    if spec.cluster:
        out.print("Each host settles its own address, ports and devices at the launch.")
    if spec.command:
        out.print(printable(f"command: {shlex.join(spec.command)}"))

    shared = {
        name: variable
        for name, variable in ranks[0].variables.items()
        if all(rank.variables.get(name) == variable for rank in ranks)
    }
    everyone = "Every rank" if len(ranks) > 1 else f"Rank {ranks[0].rank}"
    sections = [(everyone, [(name, value or "''", why) for name, (value, why) in shared.items()])]
    for is_server in False, True:
        if role := [
            rank for rank in ranks if (RankId.from_number(rank.rank).is_server) == is_server
        ]:
            rows = [
                (name, ", ".join(rank.variables[name].value or "''" for rank in role), why)
                for name, (_, why) in role[0].variables.items()
                if name not in shared
            ]
            sections.append((f"{name_ranks(r.rank for r in role).capitalize()}, in order", rows))
    width = 3 if explain else 2
    for title, rows in sections:
        if rows:
            out.print(f"\n{title}", style="bold")
            out.print(
                table(("variable", "value", "why")[:width], [r[:width] for r in sorted(rows)])
            )
    if removed := sorted(spec.stale - ranks[0].variables.keys()):
        out.print(f"\nRemoved, as they describe an outer job: {', '.join(removed)}")
