"""Contiguous stand-ins for the tensors of one call: gloo misreads other strides in silence."""

from typing import Any

import torch


class Staging:
    def __init__(self) -> None:
        self.reads: list[range] = []
        self.writes: list[range] = []
        self.is_contiguous = True
        self._copies: list[tuple[torch.Tensor, torch.Tensor]] = []

    @property
    def in_place(self) -> bool:
        """Whether the call writes straight to the caller's tensors."""
        return not self._copies

    def note(self, value: Any, written: bool) -> None:
        """Records the memory of the tensors in `value`, which may be nested in lists."""
        if isinstance(value, list | tuple):
            for each in value:
                self.note(each, written)
        elif _is_dense_cpu(value) and value.numel():
            (self.writes if written else self.reads).append(_span(value))
            self.is_contiguous &= value.is_contiguous()

    def stage(self, value: Any, written: bool) -> Any:
        """`value` with contiguous tensors only."""
        if isinstance(value, list | tuple):
            return [self.stage(each, written) for each in value]
        if not _is_dense_cpu(value) or (value.is_contiguous() and not value.is_neg()):
            return value
        copy = value.detach().clone(memory_format=torch.contiguous_format)
        if written:
            self._copies.append((value, copy))
        return copy

    def copy_back(self) -> None:
        with torch.inference_mode():
            for original, copy in self._copies:
                original.detach().copy_(copy)

    def conflicts(self, other: "Staging") -> bool:
        """Whether one of two calls writes where the other reads or writes."""
        return _overlap(self.writes, other.reads + other.writes) or _overlap(
            self.reads, other.writes
        )


def _is_dense_cpu(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.is_cpu and value.layout is torch.strided


def _span(tensor: torch.Tensor) -> range:
    last = sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    return range(tensor.data_ptr(), tensor.data_ptr() + (last + 1) * tensor.itemsize)


def _overlap(these: list[range], those: list[range]) -> bool:
    return any(a.start < b.stop and b.start < a.stop for a in these for b in those)
