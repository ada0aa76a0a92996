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
    from pytest_msprobe.tools.env.survey import EnvSurvey


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the files to compare, and the options for saving and printing the facts."""
    parser.add_argument(
        "files",
        type=common.parse_absolute_path,
        nargs="*",
        metavar="FILE",
        help="TARGET and BENCH, each a saved file, a golden, a folder of goldens or a launch file; "
        "or BENCH alone, to compare this machine with it",
    )
    parser.add_argument(
        "--save",
        type=common.parse_absolute_path,
        metavar="JSON",
        help="write this machine's facts, and those of every FILE (launch files and goldens)",
    )
    parser.add_argument("--json", action="store_true", help="print the facts or the comparison as JSON")


def run(args: argparse.Namespace) -> int:
    context = Context.outside_pytest(Path.cwd(), "", "")
    if args.files and not args.save:
        return _compare_environments(args, context)
    return _print_and_save_facts(args, context)


def _with_machine(survey: EnvSurvey, context: Context) -> EnvSurvey:
    """Add the facts of this machine to the survey, and return it."""
    from pytest_msprobe.tools.env.machine import survey_machine

    with common.show_progress_bar() as progress:
        progress("asking the frameworks", 1)
        survey.machine, notes = survey_machine(context)
    survey.notes += notes
    return survey


def _print_and_save_facts(args: argparse.Namespace, context: Context) -> int:
    """Print the facts of this machine and of the named files, and save them if asked to."""
    from pytest_msprobe.report import terminal
    from pytest_msprobe.tools.env import survey_file, wording
    from pytest_msprobe.tools.env.files import survey_files

    if args.save:
        survey_file.require_replaceable(args.save, context.show(args.save))
    survey = _with_machine(survey_files(args.files, context.show), context)
    text = wording.render_survey(survey)
    if args.save:
        survey_file.write(survey, args.save, context.show(args.save))
        text += f"\nsaved as {terminal.escape_control_chars(context.show(args.save))}"
    common.print_result(json.dumps(survey_file.to_json_document(survey)) if args.json else text)
    return 0


def _compare_environments(args: argparse.Namespace, context: Context) -> int:
    """Compare two files, or this machine with one file."""
    from pytest_msprobe.tools.env import wording
    from pytest_msprobe.tools.env.compare import compare
    from pytest_msprobe.tools.env.files import read_side
    from pytest_msprobe.tools.env.survey import EnvSurvey

    if len(args.files) > 2:
        raise MsprobeError("env compares two files. To gather several into one, add --save FILE.json.")
    sides = [read_side(file, context.show) for file in args.files]
    names = list(map(context.show, args.files))
    if len(sides) == 1:
        if not (sides[0].machine or sides[0].goldens):
            raise MsprobeError(
                f"{names[0]} says nothing of a machine. Name a second launch file, or add --save FILE.json."
            )
        sides = [_with_machine(EnvSurvey(), context), *sides]
        names = ["this machine", *names]
    comparison = compare(*sides)
    if not comparison.compared:
        raise MsprobeError(
            f"{names[0]} and {names[1]} have nothing in common to compare. Name two of one kind, or goldens "
            "with the same names."
        )
    common.print_result(
        json.dumps(wording.to_dict(comparison, *names)) if args.json else wording.render(comparison, *names)
    )
    return int(bool(comparison.differences))
