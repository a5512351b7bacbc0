import pytest
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader

from gradwire.training.sampler import Sampler


@pytest.fixture
def samplers(monkeypatch):
    """Builds the sampler of each rank of an imagined world."""

    def build(size, dataset, **options):
        built = []
        for rank in range(size):
            with monkeypatch.context() as patch:
                patch.setattr(dist, "is_initialized", lambda: True)
                patch.setattr(dist, "get_rank", lambda rank=rank: rank)
                patch.setattr(dist, "get_world_size", lambda: size)
                built.append(Sampler(dataset, **options))
        return built

    return build


@pytest.mark.parametrize("pad", [True, False])
@pytest.mark.parametrize("shuffle", [True, False])
@pytest.mark.parametrize(("size", "count"), [(1, 5), (2, 10), (3, 10), (4, 1), (4, 3), (2, 0)])
def test_the_shares_cover_the_dataset_in_every_epoch(samplers, size, count, shuffle, pad):
    world = samplers(size, range(count), shuffle=shuffle, pad=pad)
    for _ in range(3):
        shares = [list(sampler) for sampler in world]
        assert [len(share) for share in shares] == [len(sampler) for sampler in world]
        seen = sorted(index for share in shares for index in share)
        if pad:
            assert {len(share) for share in shares} == {-(-count // size)}
            assert set(seen) == set(range(count))
        else:
            assert seen == list(range(count))


def test_unshuffled_shares_are_dealt_in_order(samplers):
    assert [list(s) for s in samplers(2, range(5), shuffle=False)] == [[0, 2, 4], [1, 3, 0]]


def test_no_two_seeds_or_epochs_share_an_order():
    world = [Sampler(range(50), seed=seed) for seed in (-1, 0, 1)]
    assert len({tuple(sampler) for sampler in world for _ in range(3)}) == 9


def test_set_epoch_chooses_the_next_pass():
    sampler = Sampler(range(50))
    epochs = [list(sampler) for _ in range(3)]
    sampler.set_epoch(1)
    assert [list(sampler), list(sampler)] == epochs[1:]


@pytest.mark.filterwarnings("ignore:This DataLoader will create", "ignore:.*fork")
@pytest.mark.parametrize("batch_size", [4, None])
@pytest.mark.parametrize(
    "options", [{}, {"num_workers": 2}, {"num_workers": 2, "persistent_workers": True}], ids=str
)
def test_a_loader_sees_one_epoch_a_pass_even_after_a_break(options, batch_size):
    dataset = range(40)
    reference = Sampler(dataset)
    epochs = [list(reference) for _ in range(3)]
    loader = DataLoader(dataset, batch_size=batch_size, sampler=Sampler(dataset), **options)

    def indices(batches):
        return torch.cat([torch.as_tensor(batch).reshape(-1) for batch in batches]).tolist()

    assert indices(loader) == epochs[0]
    assert indices([next(iter(loader))]) == epochs[1][: batch_size or 1]
    assert indices(loader) == epochs[2]


def test_global_random_state_is_neither_read_nor_changed():
    orders = []
    for seed in (1, 2):
        before = torch.manual_seed(seed).get_state()
        orders.append(list(Sampler(range(50))))
        assert torch.equal(torch.get_rng_state(), before)
    assert orders[0] == orders[1]


def test_several_ranks_without_a_group_are_told_to_init(monkeypatch):
    monkeypatch.setattr(dist, "is_initialized", lambda: False)
    monkeypatch.setenv("RANK", "0")
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.raises(RuntimeError, match=r"one of 2 ranks.*Call gw\.init\(\)"):
        Sampler(range(4))


def test_bad_arguments():
    with pytest.raises(TypeError, match="dataset with a length"):
        Sampler(iter(range(4)))
    with pytest.raises(TypeError, match="seed must be a whole number"):
        Sampler(range(4), seed=0.5)
