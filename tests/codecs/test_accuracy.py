"""What the lossy formats promise about decoded values, for each implementation."""

import pytest
import torch

from gradwire.codecs import COMPRESSIBLE, Format
from tests.codecs.helpers import LOSSY, normal, round_trip

pytestmark = pytest.mark.parametrize("bits", LOSSY)


def assert_within_bound(values, decoded, bits, block=128):
    """Half a step of the block's grid, plus the rounding to the dtype, computed in float64.

    A block that may go rotated can instead err by about its own norm.
    """
    info = torch.finfo(values.dtype)
    for true, found in zip(values.double().split(block), decoded.split(block), strict=True):
        peak = true.abs().max()
        if isinstance(bits, int):
            bound = ((true.max() - true.min()) / (2**bits - 1)).clamp(min=2**-126) * 0.5002
        else:
            bound = peak * {"bf16": 2**-9, "fp16": 2**-12}[bits] * 1.001
        rounding = (peak + bound + info.tiny) * info.eps / 2
        error, straddles = true - found.double(), true.all() and true.min() < 0 < true.max()
        if bits in (2, 3) and block == len(true) == 128 and straddles and peak >= 2**-110:
            assert error.norm() <= 1.03 * true.norm() + rounding
        else:
            assert error.abs().max() <= bound + rounding


@pytest.mark.parametrize("dtype", COMPRESSIBLE)
def test_error_is_at_most_half_a_step(kernels, bits, dtype):
    for block, shift in [(128, 0), (7, 0), (100, 10), (1000, -1000)]:
        values = (normal(777, block) + shift).to(dtype)
        assert_within_bound(values, round_trip(kernels, values, Format(bits, block)), bits, block)


def test_error_is_relative_to_the_scale_of_the_values(kernels, bits):
    values = normal(1000)
    plain = round_trip(kernels, values, Format(bits))
    for factor in (2.0**-100, 65536.0, 2.0**100):
        assert torch.equal(round_trip(kernels, values * factor, Format(bits)), plain * factor)
    for factor in (1e-30, 1e9, 1e-38, 1e-43):
        scaled = values * factor
        assert_within_bound(scaled, round_trip(kernels, scaled, Format(bits)), bits)


@pytest.mark.parametrize("dtype", COMPRESSIBLE)
def test_constants_are_exact(kernels, bits, dtype):
    info = torch.finfo(dtype)
    for constant in (0.0, 0.1, -30000.0, info.max, info.min, info.tiny, info.tiny * info.eps):
        for count in (1, 131):
            values = torch.full((count,), constant, dtype=dtype)
            assert torch.equal(round_trip(kernels, values, Format(bits)), values)
    values = normal(70).to(dtype)
    assert torch.equal(round_trip(kernels, values, Format(bits, 1)), values)


@pytest.mark.parametrize("dtype", COMPRESSIBLE)
def test_zeros_stay_zero(kernels, bits, dtype):
    for values in (normal(999), normal(999).abs(), -normal(999).abs(), normal(999) + 2):
        values[::5] = 0
        assert not round_trip(kernels, values.to(dtype), Format(bits, 37))[::5].any()


@pytest.mark.parametrize("dtype", COMPRESSIBLE)
def test_the_ends_of_the_range_stay_finite(kernels, bits, dtype):
    for low, high in [(-1, 1), (0, 1), (-1, 0), (-1, -1e-3), (1e-3, 1), (-0.3, 1), (-1, 0.7)]:
        shape = torch.linspace(low, high, 128, dtype=torch.float64)
        values = (shape * torch.finfo(dtype).max).to(dtype)
        decoded = round_trip(kernels, values, Format(bits))
        assert decoded.isfinite().all()
        assert_within_bound(values, decoded, bits)


@pytest.mark.parametrize("dtype", COMPRESSIBLE)
def test_inf_or_nan_spoils_its_own_block_only(kernels, bits, dtype):
    for bad in (torch.inf, -torch.inf, torch.nan, -torch.nan):
        for index in (43, 75, 85):
            for values in (normal(100), normal(100).abs(), -normal(100).abs()):
                values[index] = bad
                decoded = round_trip(kernels, values.to(dtype), Format(bits, 43))
                assert decoded[43:86].isnan().all()
                assert decoded[:43].isfinite().all() and decoded[86:].isfinite().all()


def test_the_random_stream_is_untouched(kernels, bits):
    before = torch.get_rng_state()
    round_trip(kernels, normal(300), Format(bits))
    assert torch.equal(torch.get_rng_state(), before)
