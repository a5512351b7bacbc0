"""Compression of stock DDP's gradients, set the way torch_cgx sets it. `compat/` exports it."""
