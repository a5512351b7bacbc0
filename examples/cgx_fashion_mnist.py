"""A script written for torch_cgx: a DDP backbone, and a last layer split by class beside it.

    mpirun -n 2 -x CGX_COMPRESSION_QUANTIZATION_BITS=8 -x CGX_COMPRESSION_BUCKET_SIZE=128 \\
        -x CGX_INNER_COMMUNICATOR_TYPE=SHM python examples/cgx_fashion_mnist.py [--hook]

Needs `pip install ./compat`, and Fashion-MNIST from `apt install dataset-fashion-mnist`.
"""

import argparse
import os
from pathlib import Path

import fashion_mnist
import torch
import torch.distributed as dist
import torch_cgx  # noqa: F401  (registers the backend)
from cgx_utils import CGXState, cgx_hook
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import gradwire as gw

FEATURES, CLASSES = 128, 10


def make_backbone() -> nn.Module:
    return nn.Sequential(
        nn.Conv2d(1, 16, 5, stride=2, padding=2, bias=False),
        nn.BatchNorm2d(16),
        nn.ReLU(),
        nn.Conv2d(16, 32, 3, stride=2, padding=1, bias=False),
        nn.BatchNorm2d(32),
        nn.ReLU(),
        nn.Flatten(),
        nn.Linear(32 * 7 * 7, FEATURES, bias=False),
        nn.BatchNorm1d(FEATURES),
        nn.ReLU(),
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--data", type=Path, default=Path(fashion_mnist.FOLDER))
    parser.add_argument("--steps", type=int, default=700)
    parser.add_argument("--batch-size", type=int, default=256, help="over all ranks")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--hook", action="store_true", help="register cgx_hook")
    args = parser.parse_args()
    if "OMPI_COMM_WORLD_RANK" not in os.environ:
        parser.error("start this script with Open MPI's mpirun")
    if not args.data.is_dir():
        parser.error(f"{args.data} is missing: install dataset-fashion-mnist, or pass --data")

    rank, size = int(os.environ["OMPI_COMM_WORLD_RANK"]), int(os.environ["OMPI_COMM_WORLD_SIZE"])
    os.environ["WORLD_SIZE"] = str(size)
    os.environ.setdefault("MASTER_ADDR", "127.0.0.1")
    os.environ.setdefault("MASTER_PORT", "4040")
    dist.init_process_group("cgx", init_method="env://", rank=rank)

    torch.manual_seed(args.seed)
    backbone = DistributedDataParallel(make_backbone())
    if args.hook:
        settings = {
            "bits": int(os.environ.get("CGX_COMPRESSION_QUANTIZATION_BITS", 32)),
            "bucket_size": int(os.environ.get("CGX_COMPRESSION_BUCKET_SIZE", 512)),
        }
        state = CGXState(dist.group.WORLD, layer_min_size=1024, compression_params=settings)
        backbone.register_comm_hook(state, cgx_hook)
    head = gw.ShardedClassifier(FEATURES, CLASSES)

    optimizer = torch.optim.SGD(
        [*backbone.parameters(), *head.parameters()], lr=0.1, momentum=0.9, weight_decay=5e-4
    )
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.2, total_steps=args.steps)
    images, labels = fashion_mnist.load(args.data, "train").tensors
    epochs = args.steps * args.batch_size // len(images) + 1
    order = torch.cat([torch.randperm(len(images)) for _ in range(epochs)])
    for step, batch in enumerate(order.split(args.batch_size)[: args.steps]):
        mine = batch[rank::size]
        loss = head(backbone(images[mine] / 255), labels[mine])
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
        if rank == 0 and step % 100 == 0:
            print(f"step {step}: loss {loss.item():.4f}", flush=True)

    images, labels = fashion_mnist.load(args.data, "t10k").tensors
    backbone.eval()
    correct = torch.zeros(())
    with torch.no_grad():
        for batch in torch.arange(len(images)).split(1000):
            mine = batch[rank::size]
            correct += (head.predict(backbone(images[mine] / 255)) == labels[mine]).sum()
    dist.all_reduce(correct)
    if rank == 0:
        traffic = gw.stats(backbone)
        print(f"sent {traffic.bytes_sent} bytes a step for {traffic.bytes_uncompressed}")
        print(f"test accuracy {100 * correct.item() / len(images):.2f}%")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
