"""What a schedule may ask of a transport.

The rules are NCCL's, so that one schedule serves every transport: there are no tags, messages
between two ranks match in the order they were posted, a send and its receive have one size and
stand in the same exchange, and every rank posts its exchanges in the same order. An exchange may
finish before it returns.
"""

from collections.abc import Callable, Sequence
from typing import Protocol

import torch

Message = tuple[int, torch.Tensor]
"""A peer, by its index in the group, and a contiguous 1-D tensor."""

Wait = Callable[[], None]


class Transport(Protocol):
    def exchange(self, sends: Sequence[Message], receives: Sequence[Message]) -> Wait:
        """Starts the transfers. The tensors are in use until the returned function has returned."""


def finished() -> None:
    """The wait of an exchange that is already over."""
