"""Margins and class sampling: what a sharded classifier computes without its peers."""

import math

import torch


def add_margins(cosines: torch.Tensor, arcface: float, cosface: float) -> torch.Tensor:
    """cos(angle + arcface) - cosface."""
    if arcface:
        # The root's slope is infinite at a cosine of +-1. The floor cuts it off, and lies below
        # every other value that the product can take.
        floor = torch.finfo(cosines.dtype).eps ** 2
        sines = ((1 - cosines) * (1 + cosines)).clamp(min=floor).sqrt()
        cosines = cosines * math.cos(arcface) - sines * math.sin(arcface)
    return cosines - cosface


def sample_classes(positives: torch.Tensor, count: int, rate: float, rank: int) -> torch.Tensor:
    """Sorted indices below `count`: all `positives`, filled up at random to the share `rate`."""
    # One draw, whatever the size of the shard, keeps ranks that were seeded alike in step.
    seed = int(torch.randint(1 << 31, (), device="cpu")) + rank
    generator = torch.Generator(positives.device).manual_seed(seed)
    priority = torch.rand(count, generator=generator, device=positives.device, dtype=torch.float32)
    priority[positives] = 2
    wanted = max(math.ceil(rate * count), len(positives.unique()))
    return priority.topk(wanted, sorted=False).indices.sort().values
