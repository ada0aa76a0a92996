"""Judge one run against another, and name the op at fault."""

from __future__ import annotations

import argparse
from contextlib import ExitStack
from functools import partial

from pytest_msprobe.cli import common
from pytest_msprobe.judge.rules import RuleBook
from pytest_msprobe.report import terminal
from pytest_msprobe.store.msprobe.mappings import KINDS
from pytest_msprobe.tools.stored import spreadsheet
from pytest_msprobe.tools.stored.compare_runs import judge_runs
from pytest_msprobe.tools.stored.compare_traces import Terms


def declare(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "target", type=common.path, metavar="TARGET", help=f"the run in question: {common.RUN}"
    )
    parser.add_argument(
        "bench", type=common.path, metavar="BENCH", help="the run that is trusted, as the golden"
    )
    common.declare_choice(parser)
    parser.add_argument("--statistics", action="store_true", help="go by max, min, mean and norm alone")
    parser.add_argument(
        "--any-dtype", action="store_true", help="the runs are meant to have other float types"
    )
    for kind in KINDS:
        parser.add_argument(
            f"-{kind[0]}m",
            f"--{kind}-mapping",
            type=common.path,
            nargs=None if kind == "data" else "?",  # with no file, msprobe turns on what is always on here
            metavar="FILE",
            help=f"msprobe's {kind} mapping",
        )
    common.declare_reports(parser)
    for kind in ("csv", "xlsx"):
        parser.add_argument(
            f"--{kind}", type=common.path, metavar="FILE", help="write a table with msprobe's columns"
        )


def run(given: argparse.Namespace) -> int:
    call = common.Invocation(given)
    terms = Terms(RuleBook(call.project.rules, ""), any_dtype=given.any_dtype, statistics=given.statistics)
    for kind in KINDS:
        if file := getattr(given, f"{kind}_mapping"):
            terms.mappings.add(kind, file, call.context.show(file))
    target = call.find(given.target)
    bench = call.find(given.bench)
    with ExitStack() as stack:
        with common.progress() as progress:
            report, tables = judge_runs(target, bench, terms, call.context, stack, progress)
        unused = (rule for rule in terms.rules.rules if rule not in terms.rules.used)
        report.verdict.notes += [
            f"a rule matches nothing: {rule.describe()}" for rule in unused if "test" not in rule.selectors
        ]
        title = f"{target.shown} against {bench.shown}"
        agreed = terminal.printable(
            f"{target.shown} agrees with {bench.shown}: {report.compared} tensors compared"
        )
        text = agreed if report.passed else terminal.render(report)
        writers = {
            "csv": partial(spreadsheet.write_csv, tables=tables),
            "xlsx": partial(spreadsheet.write_xlsx, tables=tables),
        }
        return call.conclude(report, title, call.command("compare", target.shown, bench.shown), text, writers)
