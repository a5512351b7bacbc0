"""Byte counts to and from text. A KB is 1024 bytes."""

import re

_UNITS = {"B": 1, "KB": 2**10, "MB": 2**20, "GB": 2**30}


def parse_size(text: str) -> int:
    match = re.fullmatch(r"([0-9]*\.?[0-9]+)\s*(?:([KMG])(?:I?B)?|B?)", text.strip().upper())
    if match is None:
        raise ValueError(f"{text!r} is not a size: expected a number with B, KB, MB or GB")
    return int(float(match[1]) * _UNITS[f"{match[2] or ''}B"])


def format_size(count: float) -> str:
    unit = next((unit for unit in reversed(_UNITS) if count >= _UNITS[unit]), "B")
    return f"{round(count / _UNITS[unit], 2):g} {unit}"
