"""The command line."""

from lesion.core.cli.parser import main

__all__ = ["main"]
