"""Stands in for the rendezvous's state on a host whose job keeps that at its hub."""

from collections.abc import Callable
from typing import Any

from oarlock.rendezvous.protocol import OK, REFUSED, RankExit, Waiting, check
from oarlock.rendezvous.store.state import Observer, Reply, Request


class Relay:
    def __init__(self, reply: Reply, observer: Observer, to_hub: Callable[..., None]) -> None:
        self.members: dict[int, int] = {}  # the rank of each process that has joined, by pid
        self._clients: dict[bytes, int] = {}
        self._reply = reply
        self._observer = observer
        self._to_hub = to_hub

    def handle(self, request: Request, operation: str, arguments: list[Any]) -> None:
        try:
            if operation == "report" and request.client in self._clients:  # by this host's clock
                waited = self._observer(self._clients[request.client], Waiting.read(arguments))
                self._reply(request, OK, waited)
                return
            if operation == "join":
                check(arguments, (str, int, int))
                self._clients[request.client] = self.members[arguments[2]] = arguments[1]
        except ValueError as error:
            self._reply(request, REFUSED, str(error))
        else:
            self._to_hub("request", *request, operation, arguments)

    def depart(self, departure: RankExit) -> None:
        if departure.pid is None or departure.pid in self.members:
            self._to_hub("depart", departure)
