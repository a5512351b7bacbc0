"""Pieces of a training loop."""
