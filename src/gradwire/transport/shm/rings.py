"""Messages of any size through one fixed ring for each ordered pair of ranks."""

from typing import Any

from gradwire._native.arrays import copy
from gradwire._native.jit import inline
from gradwire.transport.shm.layout import (
    ADDRESS,
    BEHIND,
    COUNTERS,
    COUNTERS_AT,
    DONE,
    LEFT,
    PEER,
    RANK,
    READ,
    RING,
    RINGS_AT,
    SENDS,
    SIZE,
    WAITING,
    WRITTEN,
)
from gradwire.transport.shm.signals import load, pause, store, wake

_BURST = 1 << 17


def transfer(view: Any, table: Any) -> int:
    """Moves what the rows of `table` describe. After `WAITING`, call it again with the same table.

    A row waits for the row that it is `BEHIND`: the previous message of the same ring, or -1.
    """
    turns = 0
    while True:
        left, moved = 0, 0
        for index in range(len(table)):
            row = table[index]
            if row[LEFT] and (row[BEHIND] < 0 or table[row[BEHIND], LEFT] == 0):
                moved += _move(view, row)
            left += row[LEFT]
        if left == 0:
            return DONE
        turns = 0 if moved else turns + 1
        if turns and pause(view, turns):
            return WAITING


@inline
def _move(view: Any, row: Any) -> int:
    me, peer, capacity = view[RANK], row[PEER], view[RING]
    writer, reader = (me, peer) if row[SENDS] else (peer, me)
    counters = view[COUNTERS_AT] + (writer * view[SIZE] + reader) * COUNTERS
    ring = view[RINGS_AT] + (writer * (view[SIZE] - 1) + reader - (reader > writer)) * capacity
    written, read = load(counters + WRITTEN), load(counters + READ)
    position = written if row[SENDS] else read
    ready = capacity - (written - read) if row[SENDS] else written - read
    offset = position & (capacity - 1)
    count = min(row[LEFT], ready, capacity - offset, _BURST)
    if count:
        if row[SENDS]:
            copy(row[ADDRESS], ring + offset, count)
            store(counters + WRITTEN, position + count)
        else:
            copy(ring + offset, row[ADDRESS], count)
            store(counters + READ, position + count)
        wake(view, peer)
        row[ADDRESS] += count
        row[LEFT] -= count
    return count
