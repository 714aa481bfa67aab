"""All that an agent does besides running its ranks, when its job spans hosts."""

import os
import signal
from collections.abc import Sequence
from functools import partial
from typing import Any

from oarlock import linux
from oarlock.env.inherited import TOKEN_VARIABLE
from oarlock.launcher.cluster.client import ClusterClient
from oarlock.launcher.cluster.peers import Handlers, Peers
from oarlock.launcher.cluster.registration import terms_of
from oarlock.launcher.cluster.remote_agents import RemoteAgents
from oarlock.launcher.cluster.request import LaunchRequest
from oarlock.launcher.context import Context
from oarlock.launcher.failure.outcome import Failure
from oarlock.launcher.spawn import results
from oarlock.launcher.spawn.agent_side import Origin
from oarlock.rendezvous.hub.roster import JobSettings
from oarlock.rendezvous.keys import find_token, new_token
from oarlock.rendezvous.protocol import ALL, LEADER


class Party:
    def __init__(
        self,
        context: Context,
        handlers: Handlers,
        job: tuple[Sequence[tuple[str, str]], Sequence[str]],
        origin: Origin | None,
        posting: LaunchRequest | None,
    ) -> None:
        """Raises ValueError if there is no usable token."""
        spec, self._job, self._origin = context.spec, job, origin
        if posting:
            self._token, terms = posting.token, JobSettings(*posting.terms)
        elif spec.is_remote_launcher and TOKEN_VARIABLE not in os.environ:
            self._token, terms = new_token().encode(), terms_of(spec)
        else:
            self._token, terms = find_token(os.environ), terms_of(spec)
        if posting and origin:
            tell = partial(results.pass_on, self._tell_front, origin.slots)
            context = context._replace(tell=tell)
        self.context = context
        own: Handlers = {
            "stopping": self._on_stopping,
            "lost": lambda name: self._front.drop(name) if self._front else None,
            "kill": lambda: setattr(context.orders, "kill", True),
            "event": context.tell,
            "delivery": partial(results.receive, origin.slots if origin else {}),
        }
        self._membership = ClusterClient(context, {**handlers, **own}, self._token, terms)
        self._front: RemoteAgents | None = None
        self._opened = False

    @property
    def failure(self) -> Failure | None:
        """Why there was no next round."""
        return None if self.context.orders.stop else self._membership.failure

    @property
    def instance(self) -> str:
        return self._membership.instance

    def next_round(self) -> Peers | None:
        membership = self._membership
        if not self._opened:
            self._opened = True
            membership.open()
            if self.context.spec.is_remote_launcher and membership.hub:
                self._front = RemoteAgents(
                    self.context, membership, self._token, self._job, self._payload()
                )
        return membership.next_round()

    def stop(self, number: int) -> None:
        """This host has been told to. In an elastic job the others may go on without it."""
        membership, orders = self._membership, self.context.orders
        if not orders.stop and number != signal.SIGKILL:
            membership.send("stopping", number, membership.leaving_ends_job)
            if membership.peers and not membership.leaving_ends_job:
                membership.peers.regroup = f"{self.context.spec.host.name} is leaving"
        if orders.kill and self._front:
            self.tell_all("kill")
        if number == signal.SIGKILL:
            membership.leave("has lost its launcher")

    def tell_all(self, *news: Any) -> None:
        if peers := self._membership.peers:
            peers.tell(ALL, "news", *news)

    def close(self) -> int:
        """Returns the job's exit code, if that has ended while this host was waiting to join."""
        if self._front:
            self._front.finish()
        self._membership.close()
        return self._membership.over or 0

    def _payload(self) -> bytes:
        if not self._origin:
            return b""
        with open(linux.reopen(int(self._job[1][-1])), "rb") as file:
            return file.read()

    def _tell_front(self, *news: Any) -> None:
        if peers := self._membership.peers:
            peers.tell(LEADER, "news", *news)

    def _on_stopping(self, name: str, number: int, ends_job: bool) -> None:
        orders, peers = self.context.orders, self._membership.peers
        if ends_job and not orders.stop:
            orders.stop = number
            self.context.announce(f"stopping, as {name} got {signal.Signals(number).name}")
        elif peers and not ends_job:
            peers.regroup, peers.leaving = f"{name} is leaving", number
