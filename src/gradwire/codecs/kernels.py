"""The operations that every implementation of the codecs offers, and the choice among them."""

import warnings
from functools import cache
from typing import Protocol

import torch

from gradwire.codecs.layout import Layout
from gradwire.codecs.reference import ReferenceKernels


class Kernels(Protocol):
    """Moves values between a flat tensor and packets.

    `values` is 1-D, contiguous and of `layout.dtype`; elements outside the runs are left alone. A
    packet is 1-D contiguous uint8, starts at a multiple of 4 bytes, and has at least
    `layout.nbytes`; bytes beyond those are left alone. Anything else raises `ValueError`.
    """

    def encode(self, values: torch.Tensor, layout: Layout, packet: torch.Tensor) -> None:
        """Writes the runs of `values` to `packet`."""

    def decode(self, packet: torch.Tensor, layout: Layout, values: torch.Tensor) -> None:
        """Overwrites the runs of `values` with what `packet` holds."""

    def decode_add(self, packet: torch.Tensor, layout: Layout, total: torch.Tensor) -> None:
        """Adds what `packet` holds, not rounded to `layout.dtype`, to the runs of fp32 `total`."""

    def reduce(
        self,
        packets: torch.Tensor,
        position: int,
        values: torch.Tensor,
        layout: Layout,
        divisor: int,
        out: torch.Tensor | None,
    ) -> None:
        """Sums the rows of `packets`, with `values` inserted at `position`, and divides.

        The sum runs left to right in fp32. Without `out`, the result is rounded into `values`.
        With it, the result is encoded into `out`, and `values` receives the decoded copy of that.
        A dtype outside `COMPRESSIBLE` is summed in itself, and an integer quotient is truncated.
        """


def kernels_for(device: torch.device | str) -> Kernels:
    """The fastest kernels for tensors on `device`."""
    return _kernels(torch.device(device).type)


@cache
def _kernels(device_type: str) -> Kernels:
    if device_type == "cuda":
        return _cuda_kernels()
    if device_type != "cpu":
        return ReferenceKernels()
    from gradwire.codecs.cpu import CpuKernels  # Numba loads here, and not before

    return CpuKernels()


def _cuda_kernels() -> Kernels:
    try:
        from gradwire.codecs.cuda import TritonKernels  # Triton loads here, and not before
    except ImportError as error:
        warnings.warn(
            f"gradwire cannot load its Triton kernels ({error}). CUDA tensors use the plain-torch "
            "codecs, which give the same bytes but are much slower. Install the Triton version "
            "that your PyTorch requires.",
            stacklevel=4,
        )
        return ReferenceKernels()
    return TritonKernels()
