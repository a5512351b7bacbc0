"""Times contenders against each other on all ranks."""

import time
from collections.abc import Callable, Mapping

import torch
import torch.distributed as dist


def timed(work: Callable[[], object], device: torch.device) -> float:
    """The seconds that the slowest rank takes over ``work``, from a common start."""
    slowest(0.0, device)  # as a barrier
    start = time.perf_counter()
    work()
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    return slowest(time.perf_counter() - start, device)


def slowest(value: float, device: torch.device) -> float:
    """The largest ``value`` on any rank."""
    values = torch.tensor(value, dtype=torch.float64, device=device)
    dist.all_reduce(values, op=dist.ReduceOp.MAX)
    return values.item()


def interleave(trials: Mapping[str, Callable[[], float]], rounds: int) -> dict[str, list[float]]:
    """Each trial's result in each round. They take turns, so that noise falls on all alike."""
    names = list(trials)
    results: dict[str, list[float]] = {name: [] for name in names}
    for turn in range(rounds):
        first = turn % len(names)
        for name in names[first:] + names[:first]:
            results[name].append(trials[name]())
    return results


def format_seconds(seconds: float) -> str:
    if seconds < 1e-3:
        return f"{seconds * 1e6:.1f} us"
    return f"{seconds * 1e3:.2f} ms" if seconds < 1 else f"{seconds:.2f} s"
