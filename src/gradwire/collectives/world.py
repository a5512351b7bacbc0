"""`init`, and the `World` that it returns."""

import builtins
import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from gradwire.collectives.communicator import Communicator, communicator
from gradwire.collectives.signature import Signature
from gradwire.runtime import launcher, session

_BARRIER = Signature("barrier")
_MAIN_FIRST = Signature("main_first")


@dataclass(frozen=True)
class World:
    """This process's place in the job. All methods but `print` are called by every rank."""

    rank: int
    size: int
    local_rank: int
    local_size: int
    device: torch.device
    launcher: str

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    def print(self, *values: object, **options: Any) -> None:
        """`print`, on rank 0 only."""
        if self.is_main:
            builtins.print(*values, **{"flush": True, **options})

    def barrier(self) -> None:
        """Waits for every rank, however long they take."""
        comm = communicator()
        comm.run(comm.agree, _BARRIER)

    @contextmanager
    def main_first(self) -> Iterator[None]:
        """Rank 0 runs the block, and then the others do. If it raises there, they all raise."""
        comm = communicator()
        if not self.is_main:
            comm.run(comm.agree, _MAIN_FIRST)
            yield
            return
        try:
            yield
        except Exception as error:
            comm.refuse("main_first", RuntimeError(f"its block raised {error!r}"))
            raise
        comm.run(comm.agree, _MAIN_FIRST)

    def mean(self, value: float | torch.Tensor, weight: float | torch.Tensor = 1) -> Any:
        """The weighted mean over ranks: a float for a number, a tensor for a tensor.

        A rank of weight 0 does not count, even if its value is NaN, as an empty batch's mean is.
        """
        comm = communicator()
        with comm.checking("mean"):
            values = torch.as_tensor(value, dtype=torch.float64, device="cpu").detach()
            share = float(weight)
            if not 0 <= share < math.inf:
                raise ValueError(f"weight={weight!r} is not accepted. Use a number from 0 up.")
        terms = values.flatten() * share if share else values.new_zeros(values.numel())
        sums = torch.cat([terms, values.new_tensor([share])])
        comm.run(comm.all_reduce, Signature("mean", {"shape": list(values.shape)}), sums, (), 1)
        if sums[-1] == 0:
            raise ValueError("Every rank gave weight 0, so there is no mean.")
        result = (sums[:-1] / sums[-1]).view(values.shape)
        if not isinstance(value, torch.Tensor):
            return result.tolist()
        dtype = value.dtype if value.is_floating_point() else torch.get_default_dtype()
        return result.to(value.device, dtype)

    def gather(self, tensor: torch.Tensor) -> torch.Tensor:
        """The tensors of all ranks, joined along the first dimension, whose length may differ."""
        return gather_rows(communicator(), tensor, "gather")[0]


def gather_rows(
    comm: Communicator, tensor: torch.Tensor, phase: str
) -> tuple[torch.Tensor, list[int]]:
    """Joins each rank's rows in rank order. Also returns how many each rank gave."""
    with comm.checking(phase):
        if not isinstance(tensor, torch.Tensor) or tensor.layout is not torch.strided:
            raise TypeError(f"{phase} takes a dense tensor, not {tensor!r:.80}.")
    tensor = torch.atleast_1d(tensor.detach())
    signature = Signature(phase, {"dtype": tensor.dtype, "row shape": list(tensor.shape[1:])})
    lengths = torch.zeros(comm.size, dtype=torch.int64, device="cpu")
    lengths[comm.rank] = len(tensor)
    counts = comm.run(comm.all_reduce, signature, lengths, (), 1).tolist()
    joined = tensor.new_empty((sum(counts), *tensor.shape[1:]))
    parts = joined.split(counts)
    parts[comm.rank].copy_(tensor)
    if joined.numel():
        comm.run(comm.all_gather, signature, [part.view(-1).view(torch.uint8) for part in parts])
    return joined, counts


def init(*, backend: str | None = None, timeout: float | timedelta | None = None) -> World:
    """Joins the job that torchrun, SLURM, Open MPI or MPICH started, or makes a job of one.

    Adopts the default process group if there is one. Cleans up at exit, and may be called again.

    Args:
        backend: a torch.distributed backend. By default NCCL for GPUs and gloo for the CPU.
        timeout: seconds for which a rank may be silent, 300 by default. A busy rank is not silent.
    """
    current = session.start(backend, timeout)
    if World not in current.cache:
        comm = communicator()
        comm.run(comm.agree, Signature("init"))
        neighbours = comm.link.topology.neighbours(comm.rank)
        local_rank, local_size, name = neighbours.index(comm.rank), len(neighbours), "none"
        launch = current.launch
        if launch is not None and (launch.rank, launch.size) == (comm.rank, comm.size):
            name = launch.launcher
            if launch.local_rank is not None:
                local_rank = launch.local_rank
            local_size = launch.local_size or local_size
        device = _pick_device(local_rank)
        current.cache[World] = World(comm.rank, comm.size, local_rank, local_size, device, name)
    return current.cache[World]


def _pick_device(local_rank: int) -> torch.device:
    if not torch.cuda.is_available() or dist.get_backend() == "gloo":
        return torch.device("cpu")
    # A program that has already chosen a GPU keeps it.
    chosen = torch.cuda.current_device() if torch.cuda.is_initialized() else 0
    index = chosen or launcher.device_index(local_rank, torch.cuda.device_count())
    torch.cuda.set_device(index)
    return torch.device("cuda", index)
