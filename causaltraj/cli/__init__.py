"""The command line. It parses, calls the function of the same name, and prints."""

from causaltraj.cli.commands import app, main

__all__ = ["app", "main"]
