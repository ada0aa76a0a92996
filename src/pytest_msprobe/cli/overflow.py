"""Find the first NaN or infinity of a run, across its ranks."""

from __future__ import annotations

import argparse

from pytest_msprobe.cli import common
from pytest_msprobe.report import terminal
from pytest_msprobe.tools.stored.overflow import find_first_nonfinite


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("path", type=common.parse_absolute_path, metavar="RUN", help=common.RUN_HELP)
    common.add_step_and_rank(parser)
    common.add_report_options(parser)


def run(args: argparse.Namespace) -> int:
    """Search the stored run, report what was found, and return the exit code."""
    invocation = common.Invocation(args)
    stored_run = invocation.find_run(args.path)
    with common.show_progress_bar() as progress:
        report = find_first_nonfinite(stored_run, invocation.context, progress)
    clean = terminal.escape_control_chars(
        f"{stored_run.shown} has no NaN or infinity but masks: {report.compared} tensors examined"
    )
    text = clean if report.passed else terminal.render(report)
    return invocation.conclude(
        report, stored_run.shown, invocation.command_line("overflow", stored_run.shown), text
    )
