"""Types for command-line flags. Each says what it accepts when given something else."""

import re
from argparse import ArgumentTypeError
from collections.abc import Callable
from typing import TypeVar

from gradwire.cli.sizes import parse_size

T = TypeVar("T")

COMPRESSIONS = (*(f"{bits}bit" for bits in range(2, 9)), "bf16", "fp16")


def whole_number(low: int) -> Callable[[str], int]:
    def parse(text: str) -> int:
        if not re.fullmatch(r"[0-9]{1,18}", text.strip()) or int(text) < low:
            raise ArgumentTypeError(f"expected a whole number of {low} or more, got {text!r}")
        return int(text)

    return parse


def list_of(parse: Callable[[str], T]) -> Callable[[str], list[T]]:
    """Values with commas between them, in order and without repeats."""
    return lambda text: list(dict.fromkeys(parse(item) for item in text.split(",")))


def message_size(text: str) -> int:
    try:
        size = parse_size(text)
    except ValueError as error:
        raise ArgumentTypeError(str(error)) from None
    if size == 0 or size % 4:
        raise ArgumentTypeError(
            f"{text!r} does not hold whole fp32 values: expected a positive multiple of 4 bytes"
        )
    return size


def compression(text: str) -> str:
    name = re.sub(r"[\s_-]", "", text.lower())
    if name not in COMPRESSIONS:
        raise ArgumentTypeError(f"expected one of {', '.join(COMPRESSIONS)}, got {text!r}")
    return name
