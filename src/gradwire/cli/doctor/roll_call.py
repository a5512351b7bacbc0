"""Finds out who came, through the store alone, which works when no process group would."""

import contextlib
import json
import os
import time
from collections.abc import Callable, Sequence
from typing import Any

import torch.distributed as dist

from gradwire.cli.doctor.cards import Card, group_by, ranks_of
from gradwire.cli.doctor.meeting_point import MeetingPoint
from gradwire.cli.doctor.problems import CheckError, Problem, name_ranks

_POLL_SECONDS = 0.05
_PARTING_SECONDS = 5.0


class RollCall:
    """Polls, since a store logs every wait that times out."""

    def __init__(self, point: MeetingPoint, card: Card) -> None:
        attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
        self.store = dist.PrefixStore(f"gradwire/doctor/{attempt}", point.store)
        self.cards = [card]
        """All who came in time, and this process, in rank order."""
        self.reports = card["rank"] == 0
        """Whether this process speaks for the job."""
        self._point, self._card = point, card

    def take(self, deadline: float) -> None:
        """Raises unless each rank came exactly once."""
        store = self.store
        self._post("cards", self._card)
        _until(
            lambda: store.check(["closed"]) or self._count("cards") >= self._card["size"], deadline
        )
        # The first to stop waiting closes the list, so that all judge the same one.
        closed = int(store.compare_set("closed", "", str(len(self._read("cards")))))
        came = self._read("cards")
        late = self._card not in came[:closed]
        present = came if late else came[:closed]
        self.cards = sorted(present, key=lambda card: card["rank"])
        self.reports = not late and self.cards[0] == self._card
        problems = conflicts(self.cards) or _absences(came[:closed], self._point.loopback)
        if problems:
            raise CheckError(*problems)

    def latecomers(self) -> list[Problem]:
        """What is wrong with processes that came when the job was complete."""
        return conflicts(self._read("cards"))

    def share(self, topic: str, value: Any, deadline: float) -> list[Any]:
        """Every rank's `value`, in rank order."""
        self._post(topic, [self._card["rank"], value])
        _until(lambda: self._count(topic) >= len(self.cards), deadline)
        values = dict(self._read(topic))
        if gone := set(ranks_of(self.cards)) - values.keys():
            what = f"After the ranks had met, {name_ranks(gone)} stopped answering."
            raise CheckError(Problem("rank_lost", what, "Read the output of those ranks."))
        return [values[rank] for rank in sorted(values)]

    def announce(self, problems: Sequence[Problem]) -> None:
        """Says that the report is out, and what it holds."""
        with contextlib.suppress(dist.DistError):
            self.store.set("reported", json.dumps([problem.what for problem in problems]))

    def await_report(self) -> list[str]:
        """The problems in the report. Waits for it: a launcher may end all ranks once one exits."""
        with contextlib.suppress(dist.DistError):
            if _until(lambda: self.store.check(["reported"]), time.monotonic() + _PARTING_SECONDS):
                return json.loads(self.store.get("reported"))
        return []

    def leave(self) -> None:
        with contextlib.suppress(dist.DistError):
            self.store.add("left/count", 1)
            if self._point.server is not None:
                deadline = time.monotonic() + _PARTING_SECONDS
                _until(lambda: self._count("left") >= self._count("cards"), deadline)

    def _post(self, topic: str, value: Any) -> None:
        self.store.append(topic, json.dumps(value) + "\n")  # type: ignore[attr-defined]
        self.store.add(f"{topic}/count", 1)

    def _count(self, topic: str) -> int:
        return self.store.add(f"{topic}/count", 0)

    def _read(self, topic: str) -> list[Any]:
        return [json.loads(line) for line in self.store.get(topic).splitlines()]


def conflicts(cards: Sequence[Card]) -> list[Problem]:
    problems = []
    sizes = group_by(cards, lambda card: card["size"])
    if len(sizes) > 1:
        told = "; ".join(f"{size} on {name_ranks(ranks_of(each))}" for size, each in sizes.items())
        cure = (
            "Give every rank the same WORLD_SIZE: the number of processes on all hosts together. "
            "With torchrun, give every host the same --nnodes and --nproc-per-node."
        )
        problems.append(Problem("different_sizes", f"WORLD_SIZE differs: {told}.", cure))
    for rank, twins in group_by(cards, lambda card: card["rank"]).items():
        if len(twins) > 1:
            who = ", ".join(f"pid {card['pid']} on {card['host']}" for card in twins)
            cure = (
                "Give each process a RANK of its own, and each torchrun a --node-rank of its own. "
                "Under srun or mpirun, leave RANK unset. Two jobs need different MASTER_PORTs."
            )
            what = f"{len(twins)} processes claim rank {rank}: {who}."
            problems.append(Problem("duplicate_rank", what, cure))
    return problems


def _absences(cards: Sequence[Card], loopback: bool) -> list[Problem]:
    size = cards[0]["size"]
    missing = set(range(size)) - set(ranks_of(cards))
    if not missing:
        return []
    what = f"Of {size} ranks, {name_ranks(missing)} did not arrive in time."
    cure = (
        f"Check that {size} processes were started, all with the same MASTER_ADDR and MASTER_PORT, "
        "and read the output of the missing ones. If they start slowly, raise --timeout."
    )
    if loopback:
        cure += " The address is loopback here: ranks on other hosts need one that leads to rank 0."
    return [Problem("missing_ranks", what, cure)]


def _until(condition: Callable[[], bool], deadline: float) -> bool:
    while not condition():
        if time.monotonic() > deadline:
            return False
        time.sleep(_POLL_SECONDS)
    return True
