"""This rank's share of a dataset."""

import hashlib
import operator
from collections.abc import Iterator, Sized

import torch
import torch.distributed as dist
import torch.utils.data

from gradwire.runtime.launcher import detect


class Sampler(torch.utils.data.Sampler[int]):
    """Yields this rank's share of the indices of ``dataset``, in a new order on each pass.

    The order depends only on ``seed`` and the number of passes begun, so every rank must make
    the same passes. ``pad=True`` repeats a few samples to give all ranks equally many;
    ``pad=False`` yields each sample exactly once, for validation.
    """

    def __init__(
        self, dataset: Sized, *, shuffle: bool = True, seed: int = 0, pad: bool = True
    ) -> None:
        if not isinstance(dataset, Sized):
            raise TypeError(f"Sampler needs a dataset with a length, got {type(dataset).__name__}.")
        self.dataset = dataset
        self.shuffle = shuffle
        self.seed = _whole_number("seed", seed)
        self.pad = pad
        self.epoch = 0  # of the next pass
        self.rank, self.world_size = _rank_and_size()

    def set_epoch(self, epoch: int) -> None:
        """Choose the epoch of the next pass. Optional: passes count themselves."""
        self.epoch = _whole_number("epoch", epoch)

    def __len__(self) -> int:
        return len(self._positions())

    def __iter__(self) -> Iterator[int]:
        # A generator, so the epoch moves on at the first index drawn. Not at iter(), which a
        # DataLoader with workers calls twice; not at the last index, which a `break` never reaches.
        epoch, self.epoch = self.epoch, self.epoch + 1
        count, positions = len(self.dataset), self._positions()
        if not positions:
            return
        indices = torch.arange(positions.start, positions.stop, positions.step, device="cpu")
        indices %= count
        if self.shuffle:
            indices = torch.randperm(count, generator=self._generator(epoch), device="cpu")[indices]
        for piece in indices.split(4096):
            yield from piece.tolist()

    def _positions(self) -> range:
        """This rank's places in the epoch's order. Those past its end wrap around."""
        count = len(self.dataset)
        padding = -count % self.world_size if self.pad else 0
        return range(self.rank, count + padding, self.world_size)

    def _generator(self, epoch: int) -> torch.Generator:
        # Hashed: with seed + epoch, the run with seed 1 would replay seed 0 one epoch later.
        digest = hashlib.sha256(f"{self.seed},{epoch}".encode()).digest()
        return torch.Generator().manual_seed(int.from_bytes(digest[:8], "little"))


def _whole_number(name: str, value: int) -> int:
    try:
        return operator.index(value)
    except TypeError:
        raise TypeError(f"{name} must be a whole number, got {value!r}.") from None


def _rank_and_size() -> tuple[int, int]:
    if dist.is_initialized():
        return dist.get_rank(), dist.get_world_size()
    launch = detect(need_address=False)
    if launch.size > 1:
        raise RuntimeError(
            f"This process is one of {launch.size} ranks ({launch.launcher}), but there is no "
            "process group yet. Call gw.init() before creating a Sampler."
        )
    return 0, 1
