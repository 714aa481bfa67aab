"""Turns the replies to a call that has failed into the usual report."""

from collections.abc import Sequence

from oarlock.env.rank_id import name_rank
from oarlock.errors import RankFailed
from oarlock.launcher.failure.outcome import Failure
from oarlock.launcher.spawn import pickling
from oarlock.pool import messages
from oarlock.pool.job import Link, PoolJob, Reply

_MAKE_AGAIN = "DDP wrappers and PyTorch's subgroups; its default group is made for you"


def is_out_of_step(reply: Reply) -> bool:
    """Say whether a rank has left its call before the end."""
    return isinstance(reply.message, messages.Failed) and reply.message.kind != "result"


def explain(job: PoolJob, links: Sequence[Link], classes: Sequence[type]) -> RankFailed | None:
    """Return the error for the latest call, which went to these links, or None if it has none."""
    failed = {
        reply.link.rank: (reply, reply.message)
        for reply in job.replies
        if isinstance(reply.message, messages.Failed)
    }
    if not failed:
        return None
    reply, message = _find_culprit(list(failed.values()))
    rank, ready = reply.link.rank, reply.link.ready
    assert ready
    summary = f"{name_rank(rank)} raised {message.raised.headline}"
    failure = Failure("exception", summary, 1, rank=rank, host=ready.host, pid=ready.pid)
    failure.detail = message.raised.traceback.rstrip("\n")
    groups = {"victim": failure.victims, "stopped": failure.stopped}
    for other, (_, its) in sorted(failed.items()):
        if other != rank:
            groups.get(its.kind, failure.also_failed).append(other)
    facts = {}
    if job.is_out_of_step and any(its.has_torch_group for _, its in failed.values()):
        facts["make again"] = _MAKE_AGAIN
    error = job.error_for(failure, facts)
    error.__cause__ = pickling.rebuild_error(message.text, list(map(bytes, reply.frames)), classes)
    return error


def _find_culprit(failed: list[tuple[Reply, messages.Failed]]) -> tuple[Reply, messages.Failed]:
    """Choose the first rank that failed by itself, or the lowest with the very same error."""
    for kinds in ("own",), ("result",), ("victim", "stopped"):
        if suspects := [each for each in failed if each[1].kind in kinds]:
            break
    alike = [each for each in suspects if each[1].raised == suspects[0][1].raised]
    return min(alike, key=lambda each: each[0].link.rank)
