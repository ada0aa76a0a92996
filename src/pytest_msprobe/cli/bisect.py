"""Find the first commit at which a test fails, and name the op. Your working tree is not touched."""

from __future__ import annotations

import argparse
import json
import re
import sys
from pathlib import Path

from pytest_msprobe.cli import common
from pytest_msprobe.config import nearest_project
from pytest_msprobe.errors import MsprobeError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [-h] [--json] GOOD BAD -- TEST [TEST ...]"
    parser.epilog = "Exit status: 1 if one commit is named, and otherwise 2."
    parser.add_argument("good", metavar="GOOD", help="a commit at which the test passes")
    parser.add_argument("bad", metavar="BAD", help="a later commit, at which it fails")
    parser.add_argument("test", nargs="+", metavar="TEST", help="pytest's arguments")
    parser.add_argument("--json", action="store_true", help="print the result as JSON")


def _without_program(words: list[str]) -> list[str]:
    """Drop a leading ``pytest`` or ``python -m pytest``, which users of ``git bisect run`` tend to give."""
    program = Path(words[0])
    if program.is_dir() or not re.fullmatch(r"py\.?test|python[\d.]*", program.name):
        return words
    module = ["-m", "pytest"] if program.name.startswith("python") else []
    is_other_python = "/" in words[0] and program.parent.resolve() != Path(sys.executable).parent.resolve()
    if is_other_python or words[1 : 1 + len(module)] != module:
        raise MsprobeError("bisect runs only pytest, with its own Python. Give pytest's arguments as TEST.")
    return words[1 + len(module) :]


def run(args: argparse.Namespace) -> int:
    """Search, and return 1 if one commit is named, 2 if not, and 128 plus the signal if interrupted."""
    from pytest_msprobe.tools.bisect.search import bisect
    from pytest_msprobe.tools.bisect.workspace import Interrupted, Request

    arguments = _without_program(args.test)
    plugin_options = argparse.ArgumentParser(add_help=False, allow_abbrev=False, exit_on_error=False)
    plugin_options.add_argument("--msprobe-out", type=common.parse_absolute_path)
    plugin_options.add_argument("--msprobe-golden", action="store_true")
    try:
        flags = plugin_options.parse_known_args(arguments)[0]
    except argparse.ArgumentError as error:
        raise MsprobeError(f"In TEST, {error}.") from None
    root, project = nearest_project(Path.cwd())
    request = Request(
        arguments,
        out=flags.msprobe_out,
        record_all=flags.msprobe_golden,
        root=root,
        tensor_store=project.tensor_store,
    )
    try:
        with common.show_progress_bar() as progress:
            bisection = bisect(args.good, args.bad, request, progress)
    except Interrupted as stop:
        return 128 + stop.signal_number
    common.print_result(json.dumps(bisection.to_dict()) if args.json else bisection.render())
    return 1 if bisection.commit else 2
