"""The options that settle how a user's point file is read."""

import argparse
from typing import Any


def add_file_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("reading a point file").add_argument
    add("--columns", type=_count_or_names, help="as 6 or id,x,y,z, if the file does not say")
    add("--decimal", choices=(".", ","), metavar="MARK", help="for text that can be read both ways")


def file_options(args: argparse.Namespace) -> dict[str, Any]:
    """The keywords for `read_points`."""
    return {"columns": args.columns, "decimal": args.decimal}


def _count_or_names(text: str) -> int | list[str]:
    if text.isdecimal():
        return int(text)
    if text.count(",") < 2:
        raise argparse.ArgumentTypeError(f"must be a number, or three or more names, got {text}")
    return text.split(",")
