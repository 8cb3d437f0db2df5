"""The command line. Heavy libraries are imported by the commands that need them, so `--help` is quick."""

from purejaxgdpo.cli.entry import main

__all__ = ["main"]
