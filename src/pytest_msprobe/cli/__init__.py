"""The pytest-msprobe command. It exits with 0 if all agrees, 1 if not, and 2 if it cannot tell."""

from __future__ import annotations

import argparse
import gc
import io
import os
import sys
import traceback
from collections.abc import Sequence
from pathlib import Path

from pytest_msprobe.cli import bisect, checkpoints, compare, env, explain, export, overflow, repro, show
from pytest_msprobe.errors import MsprobeError
from pytest_msprobe.report.terminal import printable


def parser() -> argparse.ArgumentParser:
    top = argparse.ArgumentParser(
        "pytest-msprobe",
        description="Work with goldens, msprobe's dumps, environments, checkpoints and logs.",
        epilog="Exit status: 0 agrees, 1 differs, 2 no verdict.",
    )
    commands = top.add_subparsers(title="commands", required=True, metavar="COMMAND")
    for module in (compare, show, overflow, repro, export, env, checkpoints, bisect, explain):
        own = commands.add_parser(
            module.__name__.rpartition(".")[2],
            help=module.__doc__,
            description=module.__doc__,
            allow_abbrev=False,
        )
        module.declare(own)
        own.set_defaults(run=module.run)
    return top


def main(arguments: Sequence[str] | None = None) -> int:
    try:
        given = parser().parse_args(arguments)
    except SystemExit as refusal:
        return int(refusal.code or 0)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        return int(given.run(given))
    except MsprobeError as error:
        print(f"pytest-msprobe: {printable(str(error))}", file=sys.stderr)
    except OSError as error:
        name = f"{Path(os.fsdecode(error.filename)).name[:80]}: " if error.filename else ""
        print(
            f"pytest-msprobe: {printable(name)}{error.strerror}. Check the path and the disk.",
            file=sys.stderr,
        )
    except KeyboardInterrupt:
        return 130
    except Exception:  # Python's own status would be 1, which here means that the runs differ
        traceback.print_exc()
    return 2


def command() -> int:
    """As a process of its own. A dump is millions of objects, which are not worth collecting."""
    gc.disable()
    try:
        return main()
    finally:
        gc.freeze()
