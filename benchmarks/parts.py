"""The command line of a benchmark whose parts run by name."""

import argparse
import warnings
from pathlib import Path

import causaltraj as ct


def run_parts(description, functions, options):
    """`options` has argparse's keywords for each further flag."""
    parts = {part.__name__: part for part in functions}
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("parts", nargs="+", choices=parts)
    parser.add_argument("--agents", type=Path, help="the folder of the published agents")
    for flag, keywords in options.items():
        parser.add_argument(flag, **keywords)
    given = parser.parse_args()
    warnings.simplefilter("ignore", ct.CausalTrajWarning)
    for name in given.parts:
        parts[name](given)
