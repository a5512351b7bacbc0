"""Check that the ranks can meet, measure their links, and advise a compression."""

from gradwire.cli.doctor.command import add_arguments, run

__all__ = ["add_arguments", "run"]
