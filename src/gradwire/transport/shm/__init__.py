"""Shared memory between the ranks of one host.

- `segment`: creates the memory and hands it to checked peers.
- `layout`: what lies where in it.
- `signals`, `rings` and `fused`: the native code, which imports Numba.
- `transport`: the Python face of that code.
"""
