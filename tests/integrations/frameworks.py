"""What the tests of the three training frameworks share."""

import os

import torch
import torch.distributed as dist
from torch import nn

import gradwire as gw

SAMPLES, BATCH, ACCUMULATION = 48, 4, 2
STEPS = SAMPLES // (2 * BATCH * ACCUMULATION)


def as_torchrun():
    """Sets the variables by which a framework recognises the job that this pool is."""
    rank, size = str(dist.get_rank()), str(dist.get_world_size())
    os.environ.update(RANK=rank, LOCAL_RANK=rank, WORLD_SIZE=size, LOCAL_WORLD_SIZE=size)
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT="0", OMP_NUM_THREADS="1")


def pair(ranks):
    """Two ranks that no other test uses, as frameworks keep state for the life of a process."""
    pool = ranks(2, POOL="frameworks")
    pool.run(as_torchrun)
    return pool


def as_srun(monkeypatch):
    """Makes this the first of two SLURM tasks, which Accelerate does not join by itself."""
    place = {"JOB_ID": 1, "STEP_ID": 0, "PROCID": 0, "LOCALID": 0, "NTASKS": 2, "STEP_NUM_TASKS": 2}
    for name, value in place.items():
        monkeypatch.setenv(f"SLURM_{name}", str(value))


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(256, 512), nn.Tanh(), nn.Linear(512, 256))


def dataset():
    inputs = torch.randn(SAMPLES, 256, generator=torch.Generator().manual_seed(1))
    return [{"inputs": row, "labels": row.flip(0)} for row in inputs]


def check_exact(stock, ours, traffic):
    gw.testing.assert_same(ours, stock)
    assert traffic.steps == STEPS, "one reduction for each step of the optimizer"
    assert traffic.bytes_sent == traffic.bytes_uncompressed > 0


def check_compressed(start, stock, ours, traffic):
    """4-bit gradients take a seventh of the bytes, and move the weights as stock's do."""
    assert traffic.steps == STEPS
    assert traffic.bytes_uncompressed == sum(each.nbytes for each in start.values())
    assert 6.5 < traffic.bytes_uncompressed / traffic.bytes_sent < 8
    start, stock, ours = (
        torch.cat([each.flatten() for each in state.values()]) for state in (start, stock, ours)
    )
    assert 0 < (ours - stock).norm() < 0.25 * (stock - start).norm()
    first, second = gw.init().gather(ours[None])
    assert torch.equal(first, second)
