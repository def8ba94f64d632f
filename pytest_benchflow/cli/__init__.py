"""The `pytest-benchflow` command. `main` lists its subcommands, and the other modules hold them.

A subcommand is a function that adds its arguments to a parser, and returns the `Handler` that runs it.
"""

import argparse
from collections.abc import Callable

#: Runs a subcommand with its parsed arguments, and returns the exit status.
Handler = Callable[[argparse.Namespace], int]
