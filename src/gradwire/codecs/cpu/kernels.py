"""Checks tensors, then hands their addresses to the compiled kernels."""

import threading
from collections.abc import Callable
from typing import Any

import numba
import numpy as np
import torch

from gradwire._native.floats import FP32, KINDS
from gradwire._native.jit import compile_kernel
from gradwire.codecs.cpu import runs
from gradwire.codecs.layout import GROUP, ROW, Layout
from gradwire.codecs.reference import ReferenceKernels

_CACHE_LINE = 64


class CpuKernels:
    """`Kernels` that make one native call each, without the GIL. Threads may share them."""

    def __init__(self) -> None:
        self._encode = _compile(runs.encode)
        self._decode = _compile(runs.decode)
        self._reduce = _compile(runs.reduce)
        self._scratch = _Scratch()

    def encode(self, values: torch.Tensor, layout: Layout, packet: torch.Tensor) -> None:
        layout.check_values(values)
        layout.check_packet(packet)
        if layout.nbytes:
            self._encode(*self._context(layout), _address(values), _address(packet))

    def decode(self, packet: torch.Tensor, layout: Layout, values: torch.Tensor) -> None:
        layout.check_values(values)
        layout.check_packet(packet)
        if layout.nbytes:
            self._decode(*self._context(layout), _address(packet), _address(values), 0)

    def decode_add(self, packet: torch.Tensor, layout: Layout, total: torch.Tensor) -> None:
        if layout.dtype not in KINDS:
            return ReferenceKernels().decode_add(packet, layout, total)
        layout.check_values(total, torch.float32)
        layout.check_packet(packet)
        if layout.nbytes:
            self._decode(*self._context(layout), _address(packet), _address(total), 1)

    def reduce(
        self,
        packets: torch.Tensor,
        position: int,
        values: torch.Tensor,
        layout: Layout,
        divisor: int,
        out: torch.Tensor | None,
    ) -> None:
        if layout.dtype not in KINDS:
            return ReferenceKernels().reduce(packets, position, values, layout, divisor, out)
        layout.check_values(values)
        layout.check_reduce(packets, position, divisor)
        if out is not None:
            layout.check_packet(out)
        if layout.nbytes:
            peers = packets.shape[0]
            self._reduce(
                *self._context(layout),
                _address(packets) if peers else 0,
                packets.stride(0),
                peers,
                position,
                _address(values),
                divisor,
                0 if out is None else _address(out),
            )

    def _context(self, layout: Layout) -> tuple[Any, int, int, int, int]:
        """The arguments that every kernel starts with."""
        scratch, dtype = self._scratch, layout.dtype
        if scratch.tile < layout.tile:
            scratch.grow(layout.tile)
        # Other dtypes are only ever copied, which does not look at the kind.
        return layout.table, KINDS.get(dtype, FP32), dtype.itemsize, scratch.wide, scratch.loose


class _Scratch(threading.local):
    """A thread's working memory, large enough for the largest tile that it has met."""

    tile = wide = loose = 0

    def grow(self, tile: int) -> None:
        self._memory = np.empty(5 * tile + 2 * GROUP + _CACHE_LINE, np.uint8)
        address = self._memory.ctypes.data
        self.wide = address + -address % _CACHE_LINE
        self.loose = self.wide + 4 * tile
        self.tile = tile


def _compile(kernel: Callable[..., None]) -> Callable[..., None]:
    table = numba.types.Array(numba.from_dtype(ROW), 1, "C", readonly=True)
    return compile_kernel(kernel, table, *[numba.int64] * (kernel.__code__.co_argcount - 1))


def _address(tensor: torch.Tensor) -> int:
    if not tensor.is_cpu or not (address := tensor.data_ptr()):
        raise ValueError(f"expected a tensor with memory on the CPU, got one on {tensor.device}")
    return address
