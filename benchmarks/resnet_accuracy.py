"""Test accuracy of a small ResNet on Fashion-MNIST, with exact and with 4-bit gradients.

    torchrun --standalone --nproc-per-node 2 benchmarks/resnet_accuracy.py

Needs Debian's dataset-fashion-mnist. Exits with an error if 4 bits lose a point or more.
"""

import argparse
import statistics
import sys
from pathlib import Path

import torch
from torch import nn
from torch.nn import functional

import gradwire as gw

sys.path.append(str(Path(__file__).parent.parent / "examples"))
import fashion_mnist

BATCH = 128


def conv(inputs: int, outputs: int, size: int = 3, stride: int = 1) -> nn.Module:
    layer = nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False)
    return nn.Sequential(layer, nn.BatchNorm2d(outputs))


class Block(nn.Module):
    def __init__(self, inputs: int, outputs: int, stride: int) -> None:
        super().__init__()
        first = conv(inputs, outputs, stride=stride)
        self.body = nn.Sequential(first, nn.ReLU(), conv(outputs, outputs))
        self.skip = nn.Identity() if stride == 1 else conv(inputs, outputs, 1, stride)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return functional.relu(self.body(x) + self.skip(x))


def accuracy(compression: str | None, seed: int, steps: int) -> float:
    world = gw.init()
    torch.manual_seed(seed)
    blocks = Block(16, 16, 1), Block(16, 32, 2), Block(32, 64, 2)
    head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, 10)
    net = nn.Sequential(conv(1, 16, stride=2), nn.ReLU(), *blocks, *head)
    net.to(world.device, memory_format=torch.channels_last)
    model = gw.replicate(net, compression=compression)
    optimizer = torch.optim.SGD(model.parameters(), 0.2, momentum=0.9, weight_decay=5e-4)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.2, total_steps=steps)

    def part(name: str) -> list[torch.Tensor]:
        tensors = fashion_mnist.load(fashion_mnist.FOLDER, name).tensors
        return [each[world.rank :: world.size].to(world.device) for each in tensors]

    images, labels = part("train")
    for rows in torch.randint(len(labels), (steps, BATCH // world.size)):
        functional.cross_entropy(model(images[rows] / 255), labels[rows]).backward()
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
    stats = gw.stats(model)
    if compression and stats.bytes_sent * 5 > stats.bytes_uncompressed:
        raise SystemExit(f"The gradients were hardly compressed:\n{stats}")

    images, labels = part("t10k")
    with torch.no_grad():
        guesses = torch.cat([model.eval()(each / 255).argmax(1) for each in images.split(250)])
    return 100 * world.mean((guesses == labels).double().mean().item(), len(labels))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--steps", type=int, default=600)
    options = parser.parse_args()
    torch.set_num_threads(1)
    means = []
    for compression in (None, "4bit"):
        runs = [accuracy(compression, seed, options.steps) for seed in range(options.seeds)]
        means.append(statistics.mean(runs))
        by_seed = " ".join(f"{each:.2f}" for each in runs)
        gw.init().print(f"{compression or 'exact':5} {means[-1]:.2f}%  by seed: {by_seed}")
    if means[0] - means[1] >= 1:
        raise SystemExit("4 bits lose a point or more.")


if __name__ == "__main__":
    main()
