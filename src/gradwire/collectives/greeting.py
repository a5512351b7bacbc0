"""The first message of every collective, in which ranks compare signatures.

It has a fixed largest size, so ranks that disagree about everything else can still exchange it.
A small tensor rides along, and then needs no second trip.
"""

import torch

from gradwire.collectives.signature import Signature, describe_mismatch
from gradwire.errors import MismatchError
from gradwire.transport.gloo import GlooTransport

_HEADER = 16
_PAYLOAD_TO_ALL = 64 * 1024


class Greeting:
    """`ranks` are the members' global ranks, by which errors name them."""

    def __init__(self, transport: GlooTransport, rank: int, ranks: tuple[int, ...]) -> None:
        self._transport, self._rank, self._ranks = transport, rank, ranks
        self._peers = [peer for peer in range(len(ranks)) if peer != rank]
        self.capacity = _PAYLOAD_TO_ALL // max(1, len(self._peers)) // _HEADER * _HEADER
        with torch.inference_mode(False):
            self._rows = torch.zeros(
                len(ranks), _HEADER + self.capacity, dtype=torch.uint8, device="cpu"
            )
        self._digests = self._rows.numpy().view("int64")[:, 0]
        self._receives = [(peer, self._rows[peer]) for peer in self._peers]

    def exchange(self, signature: Signature, payload: torch.Tensor | None = None) -> torch.Tensor:
        """Raises on every rank unless all agree. Returns each rank's payload as a row of bytes."""
        end = _HEADER + (0 if payload is None else payload.nbytes)
        own = self._rows[self._rank, :end]
        if payload is not None:
            own[_HEADER:].view(payload.dtype).copy_(payload)
        self._digests[self._rank] = signature.digest
        self._transport.exchange([(peer, own) for peer in self._peers], self._receives)()
        if len(set(self._digests.tolist())) > 1:
            raise self.mismatch(signature)
        return self._rows[:, _HEADER:end]

    def mismatch(self, signature: Signature) -> MismatchError:
        """The error for digests that differed. Collective: it fetches what they stood for."""
        texts = self.share(signature.text)
        return MismatchError(describe_mismatch(dict(zip(self._ranks, texts, strict=True))))

    def share(self, data: bytes) -> list[bytes]:
        """Every rank's `data`, of any length."""
        sizes = torch.full((len(self._ranks), 1), len(data) + 1, device="cpu")
        self._all_to_all(list(sizes))
        rows = [torch.empty(int(size), dtype=torch.uint8, device="cpu") for size in sizes]
        rows[self._rank] = torch.frombuffer(bytearray(data + b"\0"), dtype=torch.uint8)
        self._all_to_all(rows)
        return [row.numpy().tobytes()[:-1] for row in rows]

    def _all_to_all(self, rows: list[torch.Tensor]) -> None:
        self._transport.exchange(
            [(peer, rows[self._rank]) for peer in self._peers],
            [(peer, rows[peer]) for peer in self._peers],
        )()
