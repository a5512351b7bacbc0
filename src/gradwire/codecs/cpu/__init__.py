"""The codecs as compiled CPU kernels. Importing this imports Numba.

`kernels` checks tensors and calls `runs`, which walks a layout tile by tile. Each tile passes
through the SIMD routines of `integers`, `rotation` and `packing`, or of `halves`, while it is in
the L1 cache.
"""

from gradwire.codecs.cpu.kernels import CpuKernels

__all__ = ["CpuKernels"]
