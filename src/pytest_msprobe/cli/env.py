"""Show, save or compare what can explain a difference between two machines."""

from __future__ import annotations

import argparse
import json
from pathlib import Path
from typing import TYPE_CHECKING

from pytest_msprobe.check.context import Context
from pytest_msprobe.cli import common
from pytest_msprobe.errors import MsprobeError

if TYPE_CHECKING:
    from pytest_msprobe.tools.env.survey import Survey


def declare(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "files",
        type=common.path,
        nargs="*",
        metavar="FILE",
        help="TARGET and BENCH, each a saved file, a golden, a folder of goldens or a launch file; "
        "or BENCH alone, to compare this machine with it",
    )
    parser.add_argument(
        "--save",
        type=common.path,
        metavar="JSON",
        help="write this machine's facts, and those of every FILE (launch files and goldens)",
    )
    parser.add_argument("--json", action="store_true", help="print the facts or the comparison as JSON")


def run(given: argparse.Namespace) -> int:
    context = Context.outside_pytest(Path.cwd(), "", "")
    return (_compare if given.files and not given.save else _collect)(given, context)


def _with_machine(survey: Survey, context: Context) -> Survey:
    from pytest_msprobe.tools.env.machine import survey_machine

    with common.progress() as progress:
        progress("asking the frameworks", 1)
        survey.machine, notes = survey_machine(context)
    survey.notes += notes
    return survey


def _collect(given: argparse.Namespace, context: Context) -> int:
    from pytest_msprobe.report import terminal
    from pytest_msprobe.tools.env import survey_file as saved
    from pytest_msprobe.tools.env import wording as env
    from pytest_msprobe.tools.env.files import survey_files

    if given.save:
        saved.require_replaceable(given.save, context.show(given.save))
    survey = _with_machine(survey_files(given.files, context.show), context)
    text = env.listing(survey)
    if given.save:
        saved.write(survey, given.save, context.show(given.save))
        text += f"\nsaved as {terminal.printable(context.show(given.save))}"
    common.say(json.dumps(saved.document(survey)) if given.json else text)
    return 0


def _compare(given: argparse.Namespace, context: Context) -> int:
    from pytest_msprobe.tools.env import wording as env
    from pytest_msprobe.tools.env.compare import compare
    from pytest_msprobe.tools.env.files import side
    from pytest_msprobe.tools.env.survey import Survey

    if len(given.files) > 2:
        raise MsprobeError("env compares two files. To gather several into one, add --save FILE.json.")
    sides = [side(file, context.show) for file in given.files]
    names = list(map(context.show, given.files))
    if len(sides) == 1:
        if not (sides[0].machine or sides[0].goldens):
            raise MsprobeError(
                f"{names[0]} says nothing of a machine. Name a second launch file, or add --save FILE.json."
            )
        sides = [_with_machine(Survey(), context), *sides]
        names = ["this machine", *names]
    found = compare(*sides)
    if not found.compared:
        raise MsprobeError(
            f"{names[0]} and {names[1]} have nothing in common to compare. Name two of one kind, or goldens "
            "with the same names."
        )
    common.say(json.dumps(env.to_dict(found, *names)) if given.json else env.render(found, *names))
    return int(bool(found.differences))
