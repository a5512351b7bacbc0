"""Compressed, exact and fault-aware gradient communication for PyTorch."""

from gradwire import testing
from gradwire.collectives.all_reduce import all_reduce
from gradwire.collectives.compression import Compression
from gradwire.collectives.world import World, init
from gradwire.integrations.backend import register as _register_backend
from gradwire.parallel.attach import attach
from gradwire.parallel.batch_norm import sync_batch_norm
from gradwire.parallel.classifier import ShardedClassifier
from gradwire.parallel.diagnose import diagnose
from gradwire.parallel.replicate import replicate
from gradwire.parallel.shard import shard
from gradwire.parallel.stats import stats
from gradwire.parallel.unwrap import full_state_dict, unwrapped
from gradwire.training.accumulate import accumulate
from gradwire.training.checkpoint import load, save
from gradwire.training.clip import clip_grad_norm
from gradwire.training.ema import EMA
from gradwire.training.sampler import Sampler

__all__ = [
    "EMA",
    "Compression",
    "Sampler",
    "ShardedClassifier",
    "World",
    "accumulate",
    "all_reduce",
    "attach",
    "clip_grad_norm",
    "diagnose",
    "full_state_dict",
    "init",
    "load",
    "replicate",
    "save",
    "shard",
    "stats",
    "sync_batch_norm",
    "testing",
    "unwrapped",
]

_register_backend()
