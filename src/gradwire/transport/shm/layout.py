"""What lies where in a segment. Its size depends on the number of ranks and on nothing else.

In order: a control block for each rank, a pair of counters for each ordered pair of ranks, two
slots for each rank (the fused all-reduce), and a ring for each ordered pair (messages). Words that
different ranks write lie 128 bytes apart, so that they never share a cache line.
"""

from typing import NamedTuple

LINE = 128

# Bytes within a control block.
ARRIVED, DIGESTS, ASLEEP, CONTROL = 0, 8, LINE, 2 * LINE
# Bytes within a pair of counters.
WRITTEN, READ, COUNTERS = 0, LINE, 2 * LINE

# The fields of the array of int64 that holds one rank's private view and its progress.
RANK, SIZE, FUTEX, YIELDS, CONTROL_AT, COUNTERS_AT, SLOTS_AT, RINGS_AT, SLOT, RING = range(10)
STEP, FIRST_STEP, NAP_SECONDS, NAP_NANOSECONDS, FIELDS = range(10, 15)

# The columns of a table of transfers.
SENDS, PEER, ADDRESS, LEFT, BEHIND = range(5)

DONE, WAITING, MISMATCH = range(3)


class Geometry(NamedTuple):
    slot: int
    ring: int
    counters_at: int
    slots_at: int
    rings_at: int
    nbytes: int


def geometry(size: int) -> Geometry:
    # A slot fits a core's L2 cache together with the values it was copied from.
    slot = size * max(1 << 15, (1 << 18) // size // 4096 * 4096)
    ring = max(1 << 16, (1 << 22) >> (size - 2).bit_length())
    counters_at = size * CONTROL
    slots_at = -(-(counters_at + size * size * COUNTERS) // 4096) * 4096
    rings_at = slots_at + 2 * size * slot
    return Geometry(
        slot, ring, counters_at, slots_at, rings_at, rings_at + size * (size - 1) * ring
    )
