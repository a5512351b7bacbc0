"""Compressed, exact and fault-aware gradient communication for PyTorch."""

from gradwire.collectives.all_reduce import all_reduce
from gradwire.collectives.compression import Compression
from gradwire.collectives.world import World, init
from gradwire.parallel.attach import attach
from gradwire.parallel.classifier import ShardedClassifier
from gradwire.parallel.replicate import replicate
from gradwire.parallel.stats import stats
from gradwire.training.sampler import Sampler

__all__ = [
    "Compression",
    "Sampler",
    "ShardedClassifier",
    "World",
    "all_reduce",
    "attach",
    "init",
    "replicate",
    "stats",
]
