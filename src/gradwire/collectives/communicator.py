"""The collectives of one group, on flat tensors: picks a schedule and runs it in order."""

import hashlib
import itertools
import json
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist

from gradwire.codecs import Run
from gradwire.collectives import compressed, exact, gather
from gradwire.collectives.greeting import Greeting
from gradwire.collectives.link import Link
from gradwire.collectives.signature import Signature
from gradwire.collectives.summation import accumulator, sum_in_order
from gradwire.collectives.worker import Handle, Worker
from gradwire.runtime import session
from gradwire.runtime.mesh import Mesh
from gradwire.runtime.topology import Topology
from gradwire.runtime.verdict import Lane
from gradwire.transport.gloo import UNUSED_TAG, GlooTransport


class Communicator:
    """A task is a function of a signature and further arguments, given to `run` or `submit`.

    It starts with `agree` or `all_reduce`, and may then use `link`.
    """

    def __init__(self, mesh: Mesh, ranks: tuple[int, ...], key: str) -> None:
        self.mesh, self.ranks = mesh, ranks
        self.rank, self.size = ranks.index(mesh.rank), len(ranks)
        tag = int(hashlib.sha256(key.encode()).hexdigest(), 16) % UNUSED_TAG
        gloo = GlooTransport(mesh.gloo, [mesh.ranks.index(rank) for rank in ranks], tag)
        topology = Topology.from_keys([mesh.host_keys[rank] for rank in ranks])
        self.link = Link(self.rank, topology, gloo)
        self.serials = itertools.count()
        """Numbers things that all ranks create in the same order."""
        self.transport_name = "c10d"
        self._greeting = Greeting(gloo, self.rank, ranks)
        self._worker = Worker(mesh, Lane(str(tag), ranks))

    def submit(self, task: Callable[..., Any], signature: Signature, *args: Any) -> Handle:
        return self._worker.submit(signature.phase, task, signature, *args)

    def run(self, task: Callable[..., Any], signature: Signature, *args: Any) -> Any:
        return self.submit(task, signature, *args).wait()

    def refuse(self, phase: str, error: Exception) -> None:
        """Takes this rank's turn in a call whose arguments it rejects, so that its peers raise."""
        if not self.mesh.heartbeat.fault:
            self.submit(self.agree, Signature.refusal(phase, error))

    @contextmanager
    def checking(self, phase: str) -> Iterator[None]:
        """Wraps the checks before a collective: if they raise here, it raises on the others."""
        try:
            yield
        except Exception as error:
            self.refuse(phase, error)
            raise

    def share(self, signature: Signature, value: Any) -> list[Any]:
        """Every rank's `value`, which is anything that JSON can hold. Blocks."""
        texts = self.run(self._share, signature, json.dumps(value).encode())
        return [json.loads(text) for text in texts]

    def agree(self, signature: Signature) -> None:
        """A barrier that raises on every rank unless all brought the same signature."""
        self._greeting.exchange(signature)

    def all_reduce(
        self, signature: Signature, values: torch.Tensor, runs: tuple[Run, ...], divisor: int
    ) -> torch.Tensor:
        """Sums `values` in place and divides. `runs` cover it, or are empty for an exact sum."""
        link = self.link
        if self.size == 1:
            return values
        if runs:
            self.agree(signature)
            compressed.all_reduce(link, values, runs, divisor)
        elif values.nbytes <= self._greeting.capacity and values.is_cpu:
            terms = self._greeting.exchange(signature, values).view(values.dtype).unbind()
            spare = torch.empty_like(values, dtype=accumulator(values.dtype))
            sum_in_order(terms, values, divisor, spare)
            for peer in link.peers:
                link.count(peer, values.nbytes)
        else:
            self.agree(signature)
            exact.all_reduce(link, values, divisor)
        return values

    def all_gather(self, signature: Signature, pieces: Sequence[torch.Tensor]) -> None:
        """Fills `pieces[r]`, a flat tensor of any length, with what rank `r` holds there."""
        self.agree(signature)
        gather.all_gather(self.link, pieces)

    def broadcast(self, signature: Signature, values: torch.Tensor, source: int) -> None:
        pieces = [values if rank == source else values[:0] for rank in range(self.size)]
        self.all_gather(signature, pieces)

    def _share(self, signature: Signature, data: bytes) -> list[bytes]:
        self.agree(signature)
        return self._greeting.share(data)


def communicator(group: dist.ProcessGroup | None = None, purpose: str = "user") -> Communicator:
    """The communicator of `group` (None: the world).

    Each purpose has an order of its own, so that a collective which a layer makes in backward
    neither waits behind gradient buckets nor has to fall between the same two on every rank.
    """
    current = session.current()
    found = current.cache.get((group, purpose))
    if found is None:
        if group is None:
            found = communicator(current.group, purpose)
        elif not isinstance(group, dist.ProcessGroup):
            raise ValueError(
                f"group must be a process group that rank {dist.get_rank()} belongs to, not "
                f"{group!r}. Ranks outside a group leave its collectives out."
            )
        else:
            ranks = tuple(dist.get_process_group_ranks(group))
            key = f"{group.group_name}/{ranks}/{purpose}"
            found = Communicator(current.mesh(group), ranks, key)
        current.cache[group, purpose] = found
    return found
