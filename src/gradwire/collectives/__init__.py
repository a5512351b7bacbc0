"""Reductions and gathers of plain tensors."""
