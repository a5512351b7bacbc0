"""Sizes, and the bytes themselves as docs/wire-format.md describes them."""

import struct

import pytest
import torch

from gradwire.codecs import EXACT, Format, Layout, Run
from tests.codecs.helpers import WIDTHS, encoded, normal, round_trip, whole


@pytest.mark.parametrize(
    ("format", "name", "count", "nbytes"),
    [
        (Format(4), "4bit/128", 128, 72),
        (Format(4), "4bit/128", 129, 84),
        (Format(3, 100), "3bit/100", 800, 364),
        (Format(8, 1), "8bit/1", 3, 28),
        (Format("bf16"), "bf16/128", 128, 260),
        (Format("fp16", 2), "fp16/2", 3, 16),
        (Format(7), "7bit/128", 0, 0),
        (EXACT, "exact", 3, 8),
    ],
)
def test_names_and_sizes(format, name, count, nbytes):
    assert str(format) == name
    assert format.nbytes(count, torch.float16) == nbytes
    assert Layout((Run(5, count, format),) * 2, torch.float16).nbytes == 2 * nbytes


def test_impossible_formats_and_layouts_raise():
    for arguments in [(1,), (9,), ("fp8",), (4, 0)]:
        with pytest.raises(ValueError, match="no format"):
            Format(*arguments)
    for run in [Run(-1, 4, EXACT), Run(0, -4, EXACT)]:
        with pytest.raises(ValueError, match="negative"):
            Layout((run,), torch.float32)
    with pytest.raises(ValueError, match="float64"):
        Layout((Run(0, 4, Format(4)),), torch.float64)


def test_the_documented_example(kernels):
    values = torch.tensor([-1.0, 0.0, 0.6, 2.5, 1.0])
    packet = encoded(kernels, values, whole(values, Format(3)))
    assert bytes(packet.tolist()).hex(" ") == "02 00 00 3f 00 00 00 00 d0 4e 00 00"
    assert round_trip(kernels, values, Format(3)).tolist() == [-1.0, 0.0, 0.5, 2.5, 1.0]


@pytest.mark.parametrize("bits", WIDTHS)
def test_a_reader_in_plain_python_finds_the_decoded_values(kernels, bits):
    values = normal(301) + torch.linspace(-6, 6, 301)
    format = Format(bits, 50)
    packet = bytes(encoded(kernels, values, whole(values, format)).tolist())
    stream = int.from_bytes(packet[7 * 8 :], "little")
    expected = []
    for index in range(301):
        zero, *scale_bytes, offset = struct.unpack_from("<4Bf", packet, index // 50 * 8)
        (scale,) = struct.unpack("<f", bytes([0, *scale_bytes]))
        stream, code = divmod(stream, 2**bits)
        expected.append((code - zero) * scale + offset)
    assert stream == 0  # the padding
    assert torch.equal(round_trip(kernels, values, format), torch.tensor(expected))
