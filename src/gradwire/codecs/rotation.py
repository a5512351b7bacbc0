"""Rotated blocks in plain torch: what the narrowest formats send in place of a min/max grid.

A Hadamard transform spreads an outlier over its whole block, and leaves values that a fixed grid
fits well. It is done on integers, so the order of its sums changes no bit. See docs/wire-format.md.
"""

import torch

from gradwire.codecs.format import ROTATED_BLOCK

MARK = -(2**31)
"""The first header word of a rotated block. That of any other block is not negative."""

SIGN_WORDS = 0x13198A2E03707344, 0x243F6A8885A308D3
"""The bits of `SIGNS`, lowest first. Each word fits an int64."""

SIGNS = tuple(1 - 2 * (word >> i & 1) for word in SIGN_WORDS for i in range(64))
"""From the digits of pi. They keep a regular pattern of values from turning into an outlier."""

PEAK = 255
"""The largest magnitude in a block becomes this integer. A sum of 128 then fits in 16 bits."""

SMALLEST_PEAK = 2.0**-110
"""From here up, every factor is a normal fp32."""

STEPS = {2: 80, 3: 47}
"""By width, the grid step that best fits a normal distribution: 64ths of the mean magnitude."""

STEP_SHIFT = 13
"""Divides by those 64, and by the 128 values of the mean."""


def encode(blocks: torch.Tensor, bits: int) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """For finite `blocks` whose range holds 0: which to send rotated, their headers and codes."""
    top, magnitudes = 2**bits - 1, blocks.abs()
    peak = magnitudes.amax(1, keepdim=True)
    most = torch.full_like(peak, PEAK)
    usable = (magnitudes.amin(1, keepdim=True) > 0) & (peak >= SMALLEST_PEAK)
    whole = (blocks * (most / peak)).nan_to_num(0, 0, 0).round().int()
    spread = _hadamard(whole * _signs(whole.device))
    step = (_sum(spread.abs()) * STEPS[bits] >> STEP_SHIFT).clamp(min=1)
    codes = (spread // step + (top + 1) // 2).clamp(0, top)
    levels = 2 * codes - top
    energy, overlap = _sum(whole * whole), _sum(spread * levels)
    usable &= 2 * overlap * overlap >= ROTATED_BLOCK * energy * _sum(levels * levels)
    scale = energy.float() / overlap.float() * (peak / most)
    headers = torch.cat([torch.full_like(whole[:, :1], MARK), scale.view(torch.int32)], dim=1)
    return usable, headers, codes.to(torch.uint8)


def decode(headers: torch.Tensor, codes: torch.Tensor, bits: int) -> torch.Tensor:
    """What each block's values are if it is rotated, not yet clamped."""
    whole = _hadamard(2 * codes.int() - (2**bits - 1))
    return (whole * _signs(whole.device)).float() * headers.view(torch.float32)[:, 1:]


def _signs(device: torch.device) -> torch.Tensor:
    """`SIGNS`, computed on `device`: a copy from the host would wait for a card."""
    shifts = torch.arange(64, device=device)
    bits = torch.cat([torch.full_like(shifts, word) >> shifts for word in SIGN_WORDS])
    return 1 - 2 * (bits & 1).int()


def _hadamard(rows: torch.Tensor) -> torch.Tensor:
    for _ in range(ROTATED_BLOCK.bit_length() - 1):
        even, odd = rows[:, 0::2], rows[:, 1::2]
        rows = torch.cat([even + odd, even - odd], dim=1)
    return rows


def _sum(rows: torch.Tensor) -> torch.Tensor:
    return rows.sum(1, keepdim=True, dtype=torch.int64)
