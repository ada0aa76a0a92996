"""List what a golden or a dump holds."""

from __future__ import annotations

import argparse
import json

from pytest_msprobe.cli import common
from pytest_msprobe.tools.stored.listing import list_run


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("path", type=common.parse_absolute_path, metavar="RUN", help=common.RUN_HELP)
    parser.add_argument(
        "pattern", nargs="?", metavar="GLOB", help="only these names, ops or modules, with their inputs"
    )
    common.add_step_and_rank(parser)
    parser.add_argument("--json", action="store_true", help="print it as JSON")


def run(args: argparse.Namespace) -> int:
    invocation = common.Invocation(args)
    stored_run = invocation.find_run(args.path)
    with common.show_progress_bar() as progress:
        listing = list_run(stored_run, args.pattern, invocation.context, progress)
    common.print_result(json.dumps(listing.to_dict(), allow_nan=False) if args.json else listing.render())
    return 0
