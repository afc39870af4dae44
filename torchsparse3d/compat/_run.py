"""`python -m torchsparse3d run`: starts a script with the stand-ins installed."""

import argparse
import os
import sys
from pathlib import Path
from typing import NoReturn

from ._finder import INTERFACES, STARTUP_VARIABLE
from ._install import check_interfaces

_DEFAULT = [name for name in INTERFACES if name != "torchsparse14"]


def run(arguments: list[str]) -> NoReturn:
    """Replaces this process by a new Python, so that the script starts just as it would alone."""
    parser = argparse.ArgumentParser(
        prog="python -m torchsparse3d run",
        usage="%(prog)s [--with NAME,...] (SCRIPT | -m MODULE) [ARGS ...]",
        description="Runs a script, and the processes that it starts, with stand-ins for the "
        "compiled packages that it imports.",
        allow_abbrev=False,
    )
    parser.add_argument(
        "--with",
        dest="interfaces",
        metavar="NAME,...",
        action="extend",
        type=lambda names: names.replace(",", " ").split(),
        help=f"any of {', '.join(INTERFACES)}; default: all but torchsparse14",
    )
    parser.add_argument("-m", dest="module", action="store_true", help="run a module, as python -m")
    parser.add_argument("command", nargs=argparse.REMAINDER, help="the script and its arguments")
    args = parser.parse_args(arguments)
    interfaces = _DEFAULT if args.interfaces is None else args.interfaces
    try:
        check_interfaces(interfaces)
    except ValueError as error:
        parser.error(str(error))
    if not args.command:
        parser.error("name a script, or a module after -m")
    if sys.flags.ignore_environment or sys.flags.no_site:
        parser.error("the stand-ins cannot be installed under Python's -E, -I or -S")

    folders = [str(Path(__file__).parent / "_startup"), os.environ.get("PYTHONPATH")]
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, folders))
    os.environ[STARTUP_VARIABLE] = " ".join(interfaces)
    command = [*_interpreter_options(), *(["-m"] if args.module else []), *args.command]
    os.execv(sys.executable, [sys.executable, *command])


def _interpreter_options() -> list[str]:
    """Those before `-m torchsparse3d`, such as the `-u` that torchrun passes."""
    own = sys.orig_argv
    return own[1 : own.index("-m")] if "-m" in own[: -len(sys.argv)] else []
