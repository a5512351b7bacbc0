"""Shared memory to the ranks of this host, and sockets to the rest."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from gradwire.transport.base import Message, Wait
from gradwire.transport.tcp import TcpTransport

if TYPE_CHECKING:
    from gradwire.transport.shm.transport import ShmTransport


class RoutedTransport:
    def __init__(self, near: "ShmTransport", far: TcpTransport) -> None:
        self._near, self._far = near, far

    def exchange(self, sends: Sequence[Message], receives: Sequence[Message]) -> Wait:
        near_sends, far_sends = self._split(sends)
        near_receives, far_receives = self._split(receives)
        wait = self._far.exchange(far_sends, far_receives)
        # The neighbour that this rank waits for may, by way of another host, wait for its sockets.
        self._near.exchange(near_sends, near_receives, meanwhile=self._far.advance)
        return wait

    def _split(self, messages: Sequence[Message]) -> tuple[list[Message], list[Message]]:
        near: list[Message] = []
        far: list[Message] = []
        for message in messages:
            (near if self._near.reaches(message[0]) else far).append(message)
        return near, far
