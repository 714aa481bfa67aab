"""Whom an inbox wakes, in one process. A list stands for the transport from rank 1."""

import pytest

from oarlock.kernels.backends.transport import Header
from oarlock.kernels.inbox import Envelope, Inbox, Message, Recv


class Waiting:
    """An inbox in which a recv for each of these tags has looked once, and found nothing."""

    def __init__(self, tags):
        self.unread, self.woken = [], set()
        self.inbox = Inbox(0, 2, lambda _: self.unread[0] if self.unread else None)
        self.recvs = [Recv(1, Envelope(0, tag), is_probe=False) for tag in tags]
        for number, recv in enumerate(self.recvs):
            recv.wake = lambda number=number: self.woken.add(number)
            self.inbox.join(recv)
            self.inbox.look(recv)


@pytest.mark.parametrize("is_being_read", [False, True])
def test_a_message_wakes_only_its_recv_and_the_watcher(is_being_read):
    waiting = Waiting(range(100))
    inbox, (*others, owner) = waiting.inbox, waiting.recvs
    waiting.unread.append(Header(0, 99, 0, b""))
    inbox.look(others[0])
    assert waiting.woken == {99}
    if is_being_read:
        inbox.look(owner)
    for recv in others:  # Each may look at any time, as it does for its deadline.
        inbox.look(recv)
    if not is_being_read:
        inbox.look(owner)
    waiting.unread.clear()
    inbox.leave(owner)
    assert owner.message.header.tag == 99
    assert waiting.woken == {0, 99}


def test_a_recv_is_woken_for_a_stored_message_behind_that_of_another():
    waiting = Waiting([0, 7, 7])
    inbox, (_, first, second) = waiting.inbox, waiting.recvs
    for data in b"a", b"b":
        inbox.store(Message(1, Header(0, 7, 1, b""), data))
    inbox.look(second)
    assert second.message is None
    waiting.woken.clear()
    inbox.look(first)
    inbox.leave(first)
    assert 2 in waiting.woken
    inbox.look(second)
    assert (first.message.data, second.message.data) == (b"a", b"b")
