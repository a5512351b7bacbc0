"""The codecs as Triton kernels. Importing this imports Triton.

`kernels` checks tensors and launches `program` once, with an instance for each tile that `tiles`
cuts from the layout. An instance computes with `arithmetic` and `rotation`, and moves codes with
`packing`.
"""

from gradwire.codecs.cuda.kernels import TritonKernels

__all__ = ["TritonKernels"]
