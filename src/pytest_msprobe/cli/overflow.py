"""Find the first NaN or infinity of a run, across its ranks."""

from __future__ import annotations

import argparse

from pytest_msprobe.cli import common
from pytest_msprobe.report import terminal
from pytest_msprobe.tools.stored.overflow import search


def declare(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("path", type=common.path, metavar="RUN", help=common.RUN)
    common.declare_choice(parser)
    common.declare_reports(parser)


def run(given: argparse.Namespace) -> int:
    call = common.Invocation(given)
    found = call.find(given.path)
    with common.progress() as progress:
        report = search(found, call.context, progress)
    clean = terminal.printable(
        f"{found.shown} has no NaN or infinity but masks: {report.compared} tensors examined"
    )
    text = clean if report.passed else terminal.render(report)
    return call.conclude(report, found.shown, call.command("overflow", found.shown), text)
