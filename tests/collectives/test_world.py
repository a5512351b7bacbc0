import time

import pytest
import torch

import gradwire as gw
from tests.reference import values


def check_helpers():
    world = gw.init()
    assert world is gw.init()
    assert world.mean(world.rank, weight=world.rank + 1) == pytest.approx(8 / 6)
    assert world.mean(float("nan") if world.is_main else 5.0, weight=world.rank) == 5.0
    mean = world.mean(torch.tensor([1.0, 2.0], requires_grad=True) * world.rank)
    assert torch.equal(mean, torch.tensor([1.0, 2.0])) and not mean.requires_grad
    with pytest.raises(ValueError, match="weight=-1"):
        world.mean(1.0, weight=-1 if world.rank == 2 else 1)
    with pytest.raises(ValueError, match="weight 0"):
        world.mean(1.0, weight=0)

    for lengths, dtype in [((3, 0, 5), torch.int16), ((400_000, 1, 7), torch.float32)]:
        parts = [values(rank, (2, length), dtype).T for rank, length in enumerate(lengths)]
        assert torch.equal(world.gather(parts[world.rank]), torch.cat(parts))
    assert world.gather(torch.tensor(world.is_main)).tolist() == [True, False, False]
    assert world.gather(torch.empty(0, 4)).shape == (0, 4)
    with pytest.raises(ValueError, match="row shape"):
        world.gather(torch.ones(2, world.rank))


def test_mean_and_gather(ranks):
    ranks(3).run(check_helpers)


def check_main_first(path):
    world = gw.init()
    with world.main_first():
        if world.is_main:
            time.sleep(0.2)
            path.write_text("ready")
        assert path.read_text() == "ready"
    with pytest.raises(Exception, match="no disk"), world.main_first():
        assert world.is_main
        raise OSError("no disk")
    with path.open("a") as file:
        world.barrier()
        world.print("!", file=file, end="")
    world.barrier()


def test_main_first_and_print(ranks, tmp_path):
    ranks(3).run(check_main_first, tmp_path / "file")
    assert (tmp_path / "file").read_text() == "ready!"


def place():
    world = gw.init()
    return world.rank, world.size, world.local_rank, world.local_size, world.device.type


def test_local_ranks_follow_the_hosts_when_no_launcher_says(ranks):
    assert ranks("aba").run(place) == [
        (0, 3, 0, 2, "cpu"),
        (1, 3, 0, 1, "cpu"),
        (2, 3, 1, 2, "cpu"),
    ]


def check_bad_arguments():
    for timeout in (0, -1, "60", float("nan"), True):
        with pytest.raises(ValueError, match="positive number of seconds"):
            gw.init(timeout=timeout)
    with pytest.raises(ValueError, match="'gloo'"):
        gw.init(backend="glue")
    assert gw.init(backend=" Gloo ").size == 1


def test_bad_arguments(ranks):
    ranks(1).run(check_bad_arguments)
