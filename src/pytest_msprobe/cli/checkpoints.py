"""Compare two checkpoints of any format, and name the parameter at fault."""

from __future__ import annotations

import argparse

from pytest_msprobe.cli import common

_CHECKPOINT = "a file of safetensors, torch or MindSpore; or a Hugging Face, distributed or Megatron folder"


def declare(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "target", type=common.path, metavar="TARGET", help=f"the checkpoint in question: {_CHECKPOINT}"
    )
    parser.add_argument("bench", type=common.path, metavar="BENCH", help="the checkpoint that is trusted")
    parser.add_argument(
        "--ignore",
        action="append",
        default=[],
        metavar="GLOB",
        help="leave out the tensors or modules with such a name; may be repeated",
    )
    common.declare_reports(parser)


def run(given: argparse.Namespace) -> int:
    from pytest_msprobe.tools.checkpoints.compare import compare
    from pytest_msprobe.tools.checkpoints.wording import render

    call = common.Invocation(given)
    paths = (given.target, given.bench)
    with common.progress() as progress:
        report = compare(paths, call.project.rules, given.ignore, call.context, progress)
    words = [*map(call.context.show, paths), *(f"--ignore={glob}" for glob in given.ignore)]
    title = f"{report.target} against {report.golden}"
    return call.conclude(report, title, call.command("checkpoints", *words), render(report))
