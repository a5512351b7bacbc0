"""Collectives and models on real GPUs: NCCL with one rank, gloo on a shared card, and several."""

import os
from contextlib import contextmanager

import pytest
import torch
import torch.distributed as dist

import gradwire as gw
from gradwire.collectives.communicator import communicator
from gradwire.errors import MismatchError, RankError
from gradwire.transport.nccl import NcclTransport
from tests.models import batch, mlp
from tests.pool import Pool
from tests.reference import assert_same_on_all_ranks, ordered_sum, relative_error, values

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")

NCCL = "cpu:gloo,cuda:nccl"
SHARED_CARD = "two ranks on one card, gloo"
DELAY_CYCLES = 100_000_000


def several():
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two CUDA GPUs or more")
    return Pool("a" * min(torch.cuda.device_count(), 4), backend=NCCL)


POOLS = {
    "one rank, NCCL": lambda: Pool("a", backend=NCCL),
    SHARED_CARD: lambda: Pool("aa"),
    "several GPUs, NCCL": several,
}


@pytest.fixture(scope="module")
def pools():
    made = {}
    yield made
    for pool in made.values():
        pool.close()


@pytest.fixture(params=POOLS)
def pool(request, pools):
    if request.param not in pools or not pools[request.param].alive:
        pools[request.param] = POOLS[request.param]()
    return pools[request.param]


@pytest.fixture
def nccl_pool(pool, pools):
    if pool is pools.get(SHARED_CARD):
        pytest.skip("needs NCCL")
    return pool


def gpu():
    """The last card if it is shared, so that a thread left on GPU 0 shows."""
    device = gw.init().device
    return device if device.type == "cuda" else torch.device("cuda", torch.cuda.device_count() - 1)


def terms_of(count, dtype=torch.float32):
    return [values(rank, (count,), dtype) for rank in range(dist.get_world_size())]


def reduced(terms, **options):
    return gw.all_reduce(terms[dist.get_rank()].to(gpu(), copy=True), **options).cpu()


def check_all_reduce():
    size = dist.get_world_size()
    for count in (0, 1, 1001, 9_000_001):
        terms = terms_of(count)
        want = ordered_sum(terms, size)
        assert torch.equal(reduced(terms, op="mean", ordered=True), want)
        torch.testing.assert_close(reduced(terms, op="mean"), want)
    for compression, bound in [("8bit", 0.02), ("4bit", 0.3), ("bf16", 0.01)]:
        got = reduced(terms, op="mean", compression=compression)
        assert relative_error(got, want) < bound and torch.equal(got, want) == (size == 1)
        assert_same_on_all_ranks(got)
    for dtype in (torch.float16, torch.bfloat16, torch.int16, torch.int64):
        terms = terms_of(1001, dtype)
        assert torch.equal(reduced(terms), ordered_sum(terms))
    assert (reduced([torch.full((9,), 30000.0).half()] * size, op="mean") == 30000).all()
    if size > 1:
        with pytest.raises(MismatchError, match="shape is"):
            gw.all_reduce(torch.ones(1 + dist.get_rank(), device=gpu()))


def test_all_reduce(pool):
    pool.run(check_all_reduce)


def check_streams(through_future):
    """The producer is late, and the consumer on another stream: a missing wait reads zeros."""
    device, size = gpu(), dist.get_world_size()
    for options in ({}, {"ordered": True}, {"compression": "bf16"}):
        with torch.cuda.stream(torch.cuda.Stream(device)):
            tensor = torch.zeros(1 << 22, device=device)
            torch.cuda._sleep(DELAY_CYCLES)
            handle = gw.all_reduce(tensor.fill_(1), async_op=True, **options)
        with torch.cuda.stream(torch.cuda.Stream(device)):
            result = handle.get_future().wait() if through_future else handle.wait()
            assert (result == size).all()


@pytest.mark.parametrize("through_future", [False, True])
def test_order_between_streams(pool, through_future):
    pool.run(check_streams, through_future)


def loss_of(model, rank, step):
    return model(batch(rank, step).to(gpu())).square().mean()


def check_model(verb, options):
    size = dist.get_world_size()
    model = getattr(gw, verb)(mlp().to(gpu()), **options)
    for step in range(3):
        model.zero_grad()
        loss_of(model, dist.get_rank(), step).backward()
        everyones = []
        for rank in range(size):
            loss_of(plain := mlp().to(gpu()), rank, step).backward()
            everyones.append([each.grad.cpu() for each in plain.parameters()])
        for parameter, *terms in zip(model.parameters(), *everyones, strict=True):
            got = (parameter.grad.full_tensor() if verb == "shard" else parameter.grad).cpu()
            assert_same_on_all_ranks(got)
            bound = 0.02 if "compression" in options else 0 if options else 1e-6
            assert relative_error(got, ordered_sum(terms, size)) <= bound


OPTIONS = pytest.mark.parametrize(
    "options", [{}, {"ordered": True}, {"compression": "8bit"}], ids=str
)


@OPTIONS
def test_replicate(pool, options):
    pool.run(check_model, "replicate", options)


@OPTIONS
def test_shard(nccl_pool, options):
    nccl_pool.run(check_model, "shard", options)


@contextmanager
def no_synchronisation():
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


def check_no_synchronisation(verb, options):
    model, inputs = getattr(gw, verb)(mlp().to(gpu()), **options), batch(0).to(gpu())
    for _ in range(3):
        model(inputs).sum().backward()
    model.zero_grad()
    with no_synchronisation():
        model(inputs).sum().backward()
    assert all(each.grad is not None for each in model.parameters())


@OPTIONS
@pytest.mark.parametrize("verb", ["replicate", "shard"])
def test_a_step_does_not_wait_for_the_gpu(nccl_pool, verb, options):
    nccl_pool.run(check_no_synchronisation, verb, options)


def check_transport():
    """With one rank no schedule sends anything, so here each rank also sends to itself."""
    me, size, device = dist.get_rank(), dist.get_world_size(), gpu()
    transport, rows = NcclTransport(dist.group.WORLD), torch.ones(size, 8, device=device)
    assert communicator().uses_nccl(rows)
    transport.all_reduce(rows.view(-1))
    transport.reduce_scatter(rows[me], rows.view(-1))
    transport.all_gather(rows.view(-1), rows[me])
    assert (rows == size * size).all()
    own = torch.full((5,), me, dtype=torch.int16, device=device)
    received = own.new_full((size, 5), -1)
    transport.exchange([(peer, own) for peer in range(size)], list(enumerate(received)))()
    assert received[:, 0].tolist() == list(range(size))
    transport.broadcast(own, 0)
    assert not own.any()


def test_the_transport(nccl_pool):
    nccl_pool.run(check_transport)


def train_until_a_rank_dies():
    model = gw.replicate(mlp().to(gpu()), compression="4bit")
    with pytest.raises(RuntimeError):
        for step in range(1000):
            if step == 5 and dist.get_rank() == 1:
                os._exit(1)
            loss_of(model, dist.get_rank(), step).backward()
            torch.cuda.synchronize()
    with pytest.raises(RankError) as caught:
        gw.init().barrier()
    return str(caught.value)


def test_a_dead_rank_is_named():
    pool = several()
    try:
        pool.start(train_until_a_rank_dies)
        passed, text = pool.outcome(0)
        assert passed and "rank 1" in text, text
    finally:
        pool.kill()
