"""Reads Fashion-MNIST for the examples. `apt install dataset-fashion-mnist` puts it in FOLDER."""

import gzip
from pathlib import Path

import torch
from torch.utils.data import TensorDataset

FOLDER = "/usr/share/datasets/fashion-mnist"
CLASSES = (
    "t-shirt", "pair of trousers", "pullover", "dress", "coat",
    "sandal", "shirt", "sneaker", "bag", "boot",
)  # fmt: skip


def load(folder: str, part: str) -> TensorDataset:
    """The uint8 images, 1 x 28 x 28, and the labels of the part "train" or "t10k"."""

    def numbers(name: str, header: int) -> torch.Tensor:
        path = Path(folder).expanduser() / f"{part}-{name}-ubyte.gz"
        if not path.is_file():
            raise SystemExit(f"{path} is missing. Install dataset-fashion-mnist, or name a folder.")
        raw = bytearray(gzip.decompress(path.read_bytes()))
        return torch.frombuffer(raw, dtype=torch.uint8, offset=header)

    images, labels = numbers("images-idx3", 16), numbers("labels-idx1", 8)
    return TensorDataset(images.view(-1, 1, 28, 28), labels.long())
