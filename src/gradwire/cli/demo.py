"""Train a small transformer on Python's manual, with exact and then compressed gradients."""

import argparse
import json

import torch
from rich import box
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn
from rich.table import Table

import gradwire as gw
from gradwire.cli import arguments
from gradwire.cli.demo_training import Run, train
from gradwire.cli.sizes import format_size
from gradwire.cli.timing import format_seconds


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--steps",
        type=arguments.whole_number(1),
        default=600,
        help="optimizer steps in each run (default: %(default)s)",
    )
    parser.add_argument(
        "--seed",
        type=arguments.whole_number(0),
        default=0,
        help="chooses the first weights and the order of the text (default: %(default)s)",
    )
    parser.add_argument(
        "--compression",
        type=arguments.list_of(arguments.model_compression),
        default="4bit",
        help="2bit to 8bit, bf16, fp16 or auto, with commas between (default: %(default)s)",
    )


def run(args: argparse.Namespace) -> int:
    torch.set_num_threads(1)
    world = gw.init()
    console = Console(stderr=True, quiet=not world.is_main, highlight=False)
    console.print(f"Training a transformer on Python's reference manual. Ranks: {world.size}.")
    runs = [_train(world, name, args, console) for name in (None, *args.compression)]
    if world.is_main and args.json:
        settings = {"ranks": world.size, "steps": args.steps, "seed": args.seed}
        print(json.dumps({**settings, "runs": [vars(run) for run in runs]}, indent=2))
    elif world.is_main:
        Console().print(_table(world, runs, args.steps))
    return 0


def _train(
    world: gw.World, compression: str | None, args: argparse.Namespace, console: Console
) -> Run:
    with Progress(
        TextColumn("{task.description:>5}"),
        BarColumn(),
        MofNCompleteColumn(),
        TextColumn("{task.fields[loss]}"),
        TimeElapsedColumn(),
        console=console,
        refresh_per_second=4,
        disable=not world.is_main,
    ) as progress:
        task = progress.add_task(compression or "exact", total=args.steps, loss="")

        def on_step(loss: float) -> None:
            progress.update(task, advance=1, loss=f"loss {loss:.2f}")

        return train(world, compression, steps=args.steps, seed=args.seed, on_step=on_step)


def _table(world: gw.World, runs: list[Run], steps: int) -> Table:
    exact = runs[0]
    caption = f"Loss in nats a character; {exact.untrained_loss:.2f} before training."
    if world.local_size == world.size:
        caption += "\nThese ranks share a host. Fewer bytes save time on a slower link."
    table = Table(
        title=f"\n{exact.parameters:,} parameters, {steps} steps",
        caption=caption,
        box=box.SIMPLE_HEAD,
    )
    table.add_column("gradients")
    for name in ("held-out loss", "vs exact", "sent a step", "fewer by", "step time"):
        table.add_column(name, justify="right", no_wrap=True)
    for run in runs:
        sent, compared = run.bytes_sent_per_step, run is not exact
        table.add_row(
            run.compression,
            f"{run.held_out_loss:.4f}",
            f"{run.held_out_loss / exact.held_out_loss - 1:+.2%}" if compared else "",
            format_size(sent),
            f"{exact.bytes_sent_per_step / sent:.1f}x" if compared and sent else "",
            format_seconds(run.step_seconds),
        )
    return table
