"""The settings of cascade.py. To check a file: python examples/cascade_config.py FILE"""

import difflib
import json
import math
import sys
import unicodedata
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any


@dataclass(frozen=True)
class Config:
    unet: int = 1  # which to train: 1 draws 14 x 14 images, 2 enlarges them to 28 x 28
    steps: int = 2000
    batch_size: int = 512  # over all ranks
    max_batch_size: int = 32  # what one rank runs at once
    learning_rate: float = 3e-4
    fp16: bool = False
    use_ema: bool = True
    compression: str = "exact"
    checkpoint_path: str = "runs/cascade"
    checkpoint_every: int = 200  # steps; also validates and samples
    caption: str = "a photo of a {}"  # {} stands for the name of the class
    text_encoder: str = "google-t5/t5-small"
    data: str = "/usr/share/datasets/fashion-mnist"
    dim: int = 32  # the width of the U-Nets
    sample_steps: int = 100

    def __post_init__(self) -> None:
        for field in fields(self):
            value = getattr(self, field.name)
            wanted, accepts = _KINDS[field.type]
            if not accepts(value):
                raise ValueError(f'"{field.name}" must be {wanted}, not {json.dumps(value)}.')
        if self.unet > 2:
            raise ValueError(f'"unet" must be 1 or 2, not {self.unet}.')
        if "{}" not in self.caption:
            raise ValueError('"caption" must hold {}, which stands for the name of the class.')


def _is_text(value: Any) -> bool:
    # In "C:\runs\new", JSON reads \r and \n as control characters.
    return type(value) is str and value != "" and "Cc" not in map(unicodedata.category, value)


_KINDS: dict[Any, Any] = {
    bool: ("true or false", lambda value: type(value) is bool),
    int: ("a whole number from 1 up", lambda value: type(value) is int and value > 0),
    float: ("a number above 0", lambda value: type(value) in (int, float) and 0 < value < math.inf),
    str: (r"a line of text in quotes (write a backslash as \\)", _is_text),
}


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    keys = [key for key, _ in pairs]
    for key in keys:
        if keys.count(key) > 1:
            raise ValueError(f'"{key}" is given twice. Keep one.')
    return dict(pairs)


def _parse(raw: bytes) -> Config:
    if not raw.strip():
        raise ValueError("the file is empty. Write {} for the defaults.")
    try:
        # Given bytes, json recognises UTF-8, UTF-16 and UTF-32, with a byte-order mark or without.
        values = json.loads(raw, object_pairs_hook=_without_repeats)
    except UnicodeDecodeError as error:
        raise ValueError(f"byte {error.start} is not Unicode. Save the file as UTF-8.") from None
    except json.JSONDecodeError as error:
        raise ValueError(
            f"line {error.lineno}, column {error.colno} is not valid JSON ({error.msg}). JSON has "
            "no comments, no comma after the last entry, and no single backslashes."
        ) from None
    if not isinstance(values, dict):
        raise ValueError('the file must hold one object, such as {"unet": 1}.')
    known = {field.name: field.type for field in fields(Config)}
    for key, value in values.items():
        if key not in known:
            close = difflib.get_close_matches(key, known, n=1)
            cure = f'Did you mean "{close[0]}"?' if close else f"Use {', '.join(known)}."
            raise ValueError(f"{json.dumps(key)} is not a setting. {cure}")
        if known[key] is int and type(value) is float and value.is_integer():
            values[key] = int(value)  # 1e5, 512.0
    return Config(**values)


def read_config(path: str | Path) -> Config:
    """Ends the program with a message if the file cannot be used."""
    try:
        return _parse(Path(path).read_bytes())
    except (OSError, ValueError) as error:
        raise SystemExit(f"{path}: {getattr(error, 'strerror', error)}") from None


if __name__ == "__main__":
    print(read_config(sys.argv[1]) if len(sys.argv) == 2 else sys.exit(__doc__))
