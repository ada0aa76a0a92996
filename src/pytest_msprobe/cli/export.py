"""Write a golden as a msprobe dump, for msprobe's own tools."""

from __future__ import annotations

import argparse

from pytest_msprobe.cli import common
from pytest_msprobe.report.terminal import escape_control_chars
from pytest_msprobe.tools.stored.export import export_run


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "path",
        type=common.parse_absolute_path,
        metavar="GOLDEN",
        help="a golden, or a PrecisionDebugger's folder",
    )
    parser.add_argument(
        "folder", type=common.parse_absolute_path, metavar="DIR", help="a new folder for the steps"
    )
    common.add_step_and_rank(parser)


def run(args: argparse.Namespace) -> int:
    invocation = common.Invocation(args)
    golden = invocation.find_run(args.path)
    with common.show_progress_bar() as progress:
        exported = export_run(golden, args.folder, invocation.context, progress)
    lines = [f"wrote {invocation.context.show(path)}" for path in exported.paths]
    if exported.lacks_statistics:
        lines.append("note: the golden has no max, min and mean; record it again, with the default store")
    common.print_result("\n".join(map(escape_control_chars, lines)))
    return 0
