"""Conversions against torch's, with and without the CPU's own fp16 instructions."""

import pytest
import torch

from gradwire._native import floats
from gradwire._native.flow import cases, routine, sweep
from gradwire._native.jit import inline
from tests.codecs.helpers import assert_same_bits


@pytest.fixture(scope="module", params=["native", "software"])
def convert(request):
    @routine
    def transfer(source, target, count, kind, widens):
        if request.param == "software":
            source.builder.target = ("", "", "")
        for known in cases(kind, (floats.FP16, floats.BF16)):
            for wide in cases(widens, (False, True)):
                before, after = (known, floats.FP32) if wide else (floats.FP32, known)
                for index, lanes in sweep(count):
                    floats.store(target, index, after, floats.load(source, index, before, lanes))

    @inline
    def call(source, target, count, kind, widens):
        transfer(source, target, count, kind, widens)

    def convert(values, dtype):
        result, widens = torch.empty_like(values, dtype=dtype), dtype == torch.float32
        kind = floats.KINDS[values.dtype if widens else dtype]
        call(values.data_ptr(), result.data_ptr(), len(values), kind, int(widens))
        return result

    return convert


def every_value(dtype):
    return torch.arange(-(2**15), 2**15).short().view(dtype)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_every_half_widens_exactly(convert, dtype):
    halves = every_value(dtype)
    assert_same_bits(convert(halves, torch.float32), halves.float())


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_narrowing_rounds_like_torch_around_every_tie(convert, dtype):
    exact = every_value(dtype).float()
    ties = (exact[1:] / 2 + exact[:-1] / 2).view(torch.int32)
    beyond = (every_value(torch.bfloat16).float().view(torch.int32) | 0xF000).flip(0)
    bits = torch.cat([exact.view(torch.int32), ties - 1, ties, ties + 1, beyond, beyond + 0xFFF])
    values = bits.view(torch.float32)
    assert_same_bits(convert(values, dtype), values.to(dtype))
