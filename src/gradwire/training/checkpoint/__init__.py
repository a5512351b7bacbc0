"""Checkpoints. docs/checkpoints.md defines the format."""

from gradwire.training.checkpoint.loading import load
from gradwire.training.checkpoint.saving import save

__all__ = ["load", "save"]
