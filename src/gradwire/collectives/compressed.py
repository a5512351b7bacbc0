"""The compressed all-reduce: scatter packets, sum and encode again at the owner, gather packets.

A value is quantised twice at any world size. The owner keeps the decoded copy of what it sends,
so all ranks end with the same bits.
"""

from collections.abc import Sequence

import torch

from gradwire.codecs import Run, kernels_for
from gradwire.collectives.cells import Cell, cut
from gradwire.collectives.link import Link, Round, Stage

CELL_STAGES = 2


def all_reduce(link: Link, values: torch.Tensor, runs: tuple[Run, ...], divisor: int) -> None:
    members = range(link.size)
    link.run(
        reduce_cell(link, members, values[cell.start : cell.stop], cell, divisor)
        for cell in cut(runs, values.dtype, link.size, link.grain)
    )


def reduce_cell(
    link: Link, members: Sequence[int], values: torch.Tensor, cell: Cell, divisor: int
) -> Round:
    """The two stages of one cell among `members`, of which this rank is one."""
    kernels, me = kernels_for(values.device), members.index(link.rank)
    own = cell.layouts[me]
    others = [(members[at], layout) for at, layout in enumerate(cell.layouts) if at != me]
    count = len(others)
    with link.scratch.borrow(2 * count + 1, cell.widest, torch.uint8, values.device) as rows:
        theirs = []
        for row, (peer, layout) in enumerate(others):
            theirs.append((peer, rows[row, : layout.nbytes]))
            kernels.encode(values, layout, theirs[-1][1])
        mine = rows[count:, : own.nbytes]
        yield Stage(
            theirs, [(peer, mine[row]) for row, (peer, _) in enumerate(others)], link.one_host
        )

        result = mine[count]
        kernels.reduce(mine[:count], me, values, own, divisor, result)
        yield Stage([(peer, result) for peer, _ in others], theirs, link.one_host)

        for (_, packet), (_, layout) in zip(theirs, others, strict=True):
            kernels.decode(packet, layout, values)
