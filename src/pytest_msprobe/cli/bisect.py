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


def declare(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [-h] [--json] GOOD BAD -- TEST [TEST ...]"
    parser.epilog = "Exit status: 1 if one commit is named, and otherwise 2."
    parser.add_argument("good", metavar="GOOD", help="a commit at which the test passes")
    parser.add_argument("bad", metavar="BAD", help="a later commit, at which it fails")
    parser.add_argument("test", nargs="+", metavar="TEST", help="pytest's arguments")
    parser.add_argument("--json", action="store_true", help="print the result as JSON")


def _without_program(words: list[str]) -> list[str]:
    """Those who know ``git bisect run`` give a whole command."""
    program = Path(words[0])
    if program.is_dir() or not re.fullmatch(r"py\.?test|python[\d.]*", program.name):
        return words
    module = ["-m", "pytest"] * program.name.startswith("python")
    elsewhere = "/" in words[0] and program.parent.resolve() != Path(sys.executable).parent.resolve()
    if elsewhere or words[1 : 1 + len(module)] != module:
        raise MsprobeError("bisect runs only pytest, with its own Python. Give pytest's arguments as TEST.")
    return words[1 + len(module) :]


def run(given: argparse.Namespace) -> int:
    from pytest_msprobe.tools.bisect.search import bisect
    from pytest_msprobe.tools.bisect.workspace import Interrupted, Request

    arguments = _without_program(given.test)
    ours = argparse.ArgumentParser(add_help=False, allow_abbrev=False, exit_on_error=False)
    ours.add_argument("--msprobe-out", type=common.path)
    ours.add_argument("--msprobe-golden", action="store_true")
    try:
        flags = ours.parse_known_args(arguments)[0]
    except argparse.ArgumentError as error:
        raise MsprobeError(f"In TEST, {error}.") from None
    root, project = nearest_project(Path.cwd())
    request = Request(arguments, flags.msprobe_out, flags.msprobe_golden, root, project.tensor_store)
    try:
        with common.progress() as progress:
            found = bisect(given.good, given.bad, request, progress)
    except Interrupted as stop:
        return 128 + stop.number
    common.say(json.dumps(found.to_dict()) if given.json else found.render())
    return 1 if found.commit else 2
