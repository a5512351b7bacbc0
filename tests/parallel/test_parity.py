"""Sharded training equals replicated training, bit for bit."""

import contextlib
import itertools
import random

import pytest
import torch
import torch.distributed as dist

import gradwire as gw
from gradwire.testing import assert_same
from tests.models import RegNet, Transformer, seeded

OPTIMIZERS = {
    "sgd": lambda ps, **k: torch.optim.SGD(ps, 0.02, momentum=0.9, weight_decay=1e-3, **k),
    "adamw": lambda ps, **k: torch.optim.AdamW(ps, 3e-3, **k),
}


def train(model, kind, optimizer, steps=20, precision=None, clip=None, pieces=1, **flavour):
    """One loop for every precision and both verbs."""
    optimizer = OPTIMIZERS[optimizer](model.parameters(), **flavour)
    scaler = torch.amp.GradScaler("cpu", init_scale=2.0**18, enabled=precision == "fp16")
    history = []
    for step in range(steps):
        for piece in range(pieces):
            with model.no_sync() if piece < pieces - 1 else contextlib.nullcontext():
                loss = kind.loss(model, dist.get_rank(), step * pieces + piece)
                scaler.scale(loss).backward()
        if clip:
            scaler.unscale_(optimizer)
            history.append(gw.clip_grad_norm(model, clip))
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        history.append(loss.detach())
    return {"model": model, "optimizer": optimizer, "scaler": scaler, "history": history}


def check_parity(kind, precision, many, sync, optimizer, sharding=(), layout=None, **loop):
    def build():
        model = seeded(kind, dist.get_rank())
        model = model.to(memory_format=layout) if layout else model
        return (
            gw.sync_batch_norm(model, group_size=None if sync is True else sync) if sync else model
        )

    replicated = gw.replicate(build(), precision=precision)
    sharded = gw.shard(
        build(), precision=precision, units=kind.units if many else (), **dict(sharding)
    )
    start = gw.full_state_dict(sharded)
    results = [
        train(m, kind, optimizer, precision=precision, **loop) for m in (replicated, sharded)
    ]
    assert_same(*results)
    end = gw.full_state_dict(sharded)
    assert all(end[key].isfinite().all() and not torch.equal(end[key], start[key]) for key in end)


CELLS = [
    (size, kind, precision, many, sync, optimizer)
    for size, (kind, sync), precision, many, optimizer in itertools.product(
        [2, 3, 4],
        [(RegNet, False), (RegNet, True), (Transformer, False)],
        [None, "bf16", "fp16"],
        [False, True],
        OPTIMIZERS,
    )
]
QUICK = random.Random(3).sample(CELLS, 10)


@pytest.mark.parametrize(
    ("size", "kind", "precision", "many", "sync", "optimizer"),
    [pytest.param(*cell, marks=[] if cell in QUICK else pytest.mark.slow) for cell in CELLS],
)
def test_twenty_steps(ranks, size, kind, precision, many, sync, optimizer):
    ranks(size).run(check_parity, kind, precision, many, sync, optimizer)


@pytest.mark.parametrize(
    ("hosts", "kind", "sync", "optimizer", "options"),
    [
        ("a", RegNet, True, "adamw", {"layout": torch.channels_last}),
        ("aaa", RegNet, False, "sgd", {"layout": torch.channels_last, "pieces": 2}),
        ("aaa", Transformer, False, "adamw", {"clip": 0.5, "sharding": {"reshard": False}}),
        ("aabb", RegNet, 4, "sgd", {"clip": 0.5, "sharding": {"group_size": 2}}),
        ("aabb", RegNet, 2, "sgd", {}),
        ("abab", Transformer, False, "sgd", {"sharding": {"group_size": 1}}),
        ("aaa", Transformer, False, "adamw", {"foreach": True}),
        ("aaa", Transformer, False, "sgd", {"foreach": True}),
    ],
)
def test_options(ranks, hosts, kind, sync, optimizer, options):
    ranks(hosts).run(check_parity, kind, None, True, sync, optimizer, steps=6, **options)


def check_fused(optimizer):
    models = [verb(seeded(RegNet)) for verb in (gw.replicate, gw.shard)]
    for model in models:
        train(model, RegNet, optimizer, fused=True)
    torch.testing.assert_close(*map(gw.full_state_dict, models), rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_fused_optimizers_agree_up_to_rounding(ranks, optimizer):
    ranks(3).run(check_fused, optimizer)
