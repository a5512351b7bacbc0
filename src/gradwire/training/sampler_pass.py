"""One pass of a `Sampler`: how far the training loop has come, and how a loader takes it up."""

from collections import deque
from collections.abc import Iterable

import torch

from gradwire._torch.dataloader import draw_seed, watch_calling_loader


class Pass:
    """Made when the first of this rank's `length` indices is drawn."""

    def __init__(self, epoch: int, start: int, length: int) -> None:
        self.epoch, self.start, self._length = epoch, start, length
        self._loader = watch_calling_loader()
        self.persistent = self._loader is not None and self._loader.persistent
        self._drawn, self._ended = 0, False
        self._ahead: deque[tuple[int, int]] = deque()
        """For each prefetched batch: its number, and how many indices came before it."""

    def draw(self) -> None:
        loader, ahead = self._loader, self._ahead
        if loader is not None and loader.prefetches:
            batch = loader.requested
            if not ahead or ahead[-1][0] != batch:
                ahead.append((batch, self._drawn))
                while ahead and ahead[0][0] < loader.delivered:
                    ahead.popleft()
        self._drawn += 1

    def run_out(self) -> None:
        """An index after the last was asked for. The loop may still have batches to come."""
        loader = self._loader
        self._ended = loader is None or (
            not loader.prefetches and (not self._drawn or loader.smallest_batch > 1)
        )

    @property
    def consumed(self) -> int:
        """How many indices have reached the training loop."""
        loader = self._loader
        if loader is None or not loader.prefetches:
            return self._drawn
        waiting = [before for batch, before in self._ahead if batch >= loader.delivered]
        if waiting and not loader.in_order:
            raise ValueError(
                "A DataLoader with in_order=False has no place in its epoch to save. Use "
                "in_order=True, or save between epochs."
            )
        return waiting[0] if waiting else self._drawn

    @property
    def finished(self) -> bool:
        """Whether the loop has had its last batch and was left."""
        loader = self._loader
        if self._ended or loader is None:
            return self._ended
        return loader.ended or (
            loader.dropped and self._length - self.consumed < loader.smallest_batch
        )


class Rewind:
    """A loader draws a seed when it creates an iterator, which a run that went on did not do."""

    def __init__(self, generators: Iterable[torch.Generator], loaders: int) -> None:
        self._states = [
            (each, each.get_state()) for each in generators if each.device.type == "cpu"
        ]
        self._loaders = loaders

    def undo_loader_draws(self) -> None:
        """Puts back each generator from which nothing but those seeds has been drawn."""
        for generator, state in self._states:
            trial = torch.Generator()
            trial.set_state(state)
            for _ in range(self._loaders):
                draw_seed(trial)
                if torch.equal(trial.get_state(), generator.get_state()):
                    generator.set_state(state)
                    break
