"""Runs the native code, and looks up from a long wait for signals and faults."""

import mmap
import platform
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import numba
import numpy as np
import torch

from gradwire._native.floats import FP32, KINDS
from gradwire._native.jit import compile_kernel
from gradwire.transport.base import Message, Wait, finished
from gradwire.transport.shm import fused, layout, rings
from gradwire.transport.shm.layout import DONE, WAITING

_FUTEX_CALLS = {"x86_64": 202, "aarch64": 98, "riscv64": 98}
_NAP, _SHORT_NAP = 50_000_000, 500_000  # nanoseconds
_YIELDS = 100


@cache
def _kernels() -> tuple[Any, Any]:
    view, number = numba.int64[::1], numba.int64
    return (
        compile_kernel(fused.all_reduce, view, *[number] * 6),
        compile_kernel(rings.transfer, view, numba.int64[:, ::1]),
    )


class ShmTransport:
    """`members` are the group's ranks on this host. `check` raises if a wait is hopeless."""

    dtypes = frozenset(KINDS)
    """What `all_reduce` takes."""

    def __init__(
        self, memory: mmap.mmap, members: Sequence[int], rank: int, check: Callable[[], None]
    ) -> None:
        if platform.machine() not in _FUTEX_CALLS:
            raise OSError(f"the transport is not built for {platform.machine()} processors")
        self._fused, self._transfer = _kernels()
        self._bytes = np.frombuffer(memory, np.uint8)
        self._check = check
        self._local = {member: index for index, member in enumerate(members)}
        base, geometry = self._bytes.ctypes.data, layout.geometry(len(members))
        self._view = np.zeros(layout.FIELDS, np.int64)
        for field, value in {
            layout.RANK: self._local[rank],
            layout.SIZE: len(members),
            layout.FUTEX: _FUTEX_CALLS[platform.machine()],
            layout.YIELDS: _YIELDS,
            layout.CONTROL_AT: base,
            layout.COUNTERS_AT: base + geometry.counters_at,
            layout.SLOTS_AT: base + geometry.slots_at,
            layout.RINGS_AT: base + geometry.rings_at,
            layout.SLOT: geometry.slot,
            layout.RING: geometry.ring,
            layout.NAP_NANOSECONDS: _NAP,
        }.items():
            self._view[field] = value

    def reaches(self, peer: int) -> bool:
        return peer in self._local

    def agree(self, digest: int) -> bool:
        """A barrier. Returns whether all ranks brought the same digest."""
        return self._reduce(digest, 0, 0, FP32, 1)

    def all_reduce(self, digest: int, values: torch.Tensor, divisor: int) -> bool:
        """`agree` and, if they did, the rank-order sum of contiguous `values`, in place."""
        return self._reduce(digest, values.data_ptr(), values.nbytes, KINDS[values.dtype], divisor)

    def _reduce(self, digest: int, address: int, nbytes: int, kind: int, divisor: int) -> bool:
        status = self._fused(self._view, 0, digest, address, nbytes, kind, divisor)
        while status == WAITING:
            self._check()
            status = self._fused(self._view, 1, digest, address, nbytes, kind, divisor)
        return status == DONE

    def exchange(
        self,
        sends: Sequence[Message],
        receives: Sequence[Message],
        meanwhile: Callable[[], bool] | None = None,
    ) -> Wait:
        """Blocks until done, calling `meanwhile` often for as long as that returns True."""
        rows: list[tuple[int, ...]] = []
        for sending, messages in ((1, sends), (0, receives)):
            last: dict[int, int] = {}
            for peer, tensor in messages:
                address, behind = tensor.data_ptr(), last.get(peer, -1)
                last[peer] = len(rows)
                rows.append((sending, self._local[peer], address, tensor.nbytes, behind))
        if rows:
            table = np.array(rows, np.int64)
            self._view[layout.NAP_NANOSECONDS] = _SHORT_NAP if meanwhile else _NAP
            while self._transfer(self._view, table) == WAITING:
                self._check()
                busy = meanwhile is not None and meanwhile()
                self._view[layout.NAP_NANOSECONDS] = _SHORT_NAP if busy else _NAP
        return finished
