"""Trains a timm ConvNeXt on Fashion-MNIST with compressed gradients.

torchrun --nproc-per-node 2 examples/convnext.py
"""

import argparse
from itertools import chain, islice, repeat

import fashion_mnist
import timm
import torch
from torch.utils.data import DataLoader, Subset

import gradwire as gw

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("--data", default=fashion_mnist.FOLDER)
parser.add_argument("--compression", default="4bit", help="2bit to 8bit, bf16, fp16, auto, exact")
parser.add_argument("--steps", type=int, default=1000)
parser.add_argument("--batch-size", type=int, default=64, help="on each rank")
parser.add_argument("--test-size", type=int, default=10_000)
args = parser.parse_args()

world = gw.init()
torch.manual_seed(0)
model = timm.create_model(
    "convnext_atto", in_chans=1, num_classes=10, patch_size=2, depths=(1, 1, 2, 1)
)
compression = None if args.compression == "exact" else args.compression
model = gw.replicate(model.to(world.device), compression=compression)
optimizer = torch.optim.AdamW(model.parameters(), weight_decay=0.05)
schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 2e-3, total_steps=args.steps)


def prepare(images: torch.Tensor) -> torch.Tensor:
    """To -1..1, and to 32 x 32, which halves evenly at each stage."""
    return torch.nn.functional.pad(images.to(world.device), (2, 2, 2, 2)) / 127.5 - 1


train = fashion_mnist.load(args.data, "train")
loader = DataLoader(train, args.batch_size, sampler=gw.Sampler(train))
for step, (images, labels) in enumerate(islice(chain.from_iterable(repeat(loader)), args.steps)):
    loss = torch.nn.functional.cross_entropy(model(prepare(images)), labels.to(world.device))
    loss.backward()
    gw.clip_grad_norm(model, 1.0)
    optimizer.step()
    optimizer.zero_grad()
    schedule.step()
    if step % 100 == 0:
        world.print(f"step {step}: loss {world.mean(loss.item()):.4f}")

test = fashion_mnist.load(args.data, "t10k")
test = Subset(test, range(min(args.test_size, len(test))))
loader = DataLoader(test, 250, sampler=gw.Sampler(test, shuffle=False, pad=False))
with gw.unwrapped(model.eval()) as plain, torch.no_grad():
    hits = [plain(prepare(images)).argmax(1).cpu() == labels for images, labels in loader]
accuracy = world.gather(torch.cat(hits)).float().mean()

traffic = gw.stats(model)
world.print(f"sent {traffic.bytes_sent} bytes a step for {traffic.bytes_uncompressed}")
world.print(f"test accuracy {accuracy:.2%}")
