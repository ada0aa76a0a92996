"""Compare two checkpoints of any format, and name the parameter at fault."""

from __future__ import annotations

import argparse

from pytest_msprobe.cli import common

_CHECKPOINT = "a file of safetensors, torch or MindSpore; or a Hugging Face, distributed or Megatron folder"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the two checkpoints, the names to leave out and the report options."""
    parser.add_argument(
        "target",
        type=common.parse_absolute_path,
        metavar="TARGET",
        help=f"the checkpoint in question: {_CHECKPOINT}",
    )
    parser.add_argument(
        "bench", type=common.parse_absolute_path, metavar="BENCH", help="the checkpoint that is trusted"
    )
    parser.add_argument(
        "--ignore",
        action="append",
        default=[],
        metavar="GLOB",
        help="leave out the tensors or modules with such a name; may be repeated",
    )
    common.add_report_options(parser)


def run(args: argparse.Namespace) -> int:
    from pytest_msprobe.tools.checkpoints.compare import compare
    from pytest_msprobe.tools.checkpoints.wording import render

    invocation = common.Invocation(args)
    paths = (args.target, args.bench)
    with common.show_progress_bar() as progress:
        report = compare(paths, invocation.project.rules, args.ignore, invocation.context, progress)
    words = [*map(invocation.context.show, paths), *(f"--ignore={glob}" for glob in args.ignore)]
    title = f"{report.target} against {report.golden}"
    return invocation.conclude(report, title, invocation.command_line("checkpoints", *words), render(report))
