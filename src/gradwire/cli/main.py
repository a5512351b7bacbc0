"""The `gradwire` command."""

import argparse
import importlib.metadata
import sys
from collections.abc import Sequence

from gradwire.cli import bench, demo, doctor, export, local_ranks
from gradwire.cli.arguments import whole_number
from gradwire.runtime.launcher import detect


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="gradwire",
        description="Try gradwire, check a cluster, measure your links, and export weights.",
    )
    version = importlib.metadata.version("gradwire")
    parser.add_argument("--version", action="version", version=f"gradwire {version}")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, module in (("demo", demo), ("bench", bench)):
        command = commands.add_parser(name, help=module.__doc__, description=module.__doc__)
        module.add_arguments(command)
        command.add_argument(
            "--ranks",
            type=whole_number(1),
            metavar="N",
            help="ranks to start on this host when there is no launcher (default: 2)",
        )
        command.add_argument("--json", action="store_true", help="print JSON and not a table")
        command.set_defaults(run=module.run, fail=command.error)
    command = commands.add_parser("doctor", help=doctor.__doc__, description=doctor.__doc__)
    doctor.add_arguments(command)
    command.add_argument("--json", action="store_true", help="print JSON and not text")
    command.set_defaults(run=doctor.run)
    command = commands.add_parser("export", help=export.__doc__, description=export.__doc__)
    export.add_arguments(command)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    argv = list(sys.argv[1:] if argv is None else argv)
    args = build_parser().parse_args(argv)
    if args.command == "export":
        return export.run(args)
    try:
        return args.run(args) if args.command == "doctor" else _on_ranks(args, argv)
    except KeyboardInterrupt:
        return 130


def _on_ranks(args: argparse.Namespace, argv: Sequence[str]) -> int:
    """Runs the command on the launcher's ranks, or else on ranks of its own."""
    try:
        launch = detect()
    except ValueError as error:
        args.fail(str(error))
    if launch.launcher == "none":
        return local_ranks.run([sys.executable, "-m", "gradwire", *argv], args.ranks or 2)
    if args.ranks not in (None, launch.size):
        args.fail(
            f"--ranks is {args.ranks}, but {launch.launcher} started {launch.size}. "
            "Leave --ranks out under a launcher."
        )
    return args.run(args)
