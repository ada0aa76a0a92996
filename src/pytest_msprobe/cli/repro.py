"""Write a single-op test for one op of a run, from its saved tensors or from its statistics."""

from __future__ import annotations

import argparse
from contextlib import ExitStack
from dataclasses import replace

from pytest_msprobe.cli import common
from pytest_msprobe.errors import MsprobeError, suggest
from pytest_msprobe.report.terminal import printable
from pytest_msprobe.repro.case import NoRepro
from pytest_msprobe.store.location import file_stem
from pytest_msprobe.store.output import free_name, holds_only_a_repro, mark_repros
from pytest_msprobe.store.runs import spell
from pytest_msprobe.tools.stored.open_run import open_rank
from pytest_msprobe.tools.stored.repro import write_entry
from pytest_msprobe.trace.records import Op, Trace


def declare(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("path", type=common.path, metavar="RUN", help=common.RUN)
    parser.add_argument(
        "name", metavar="NAME", help="as in Functional.gelu.0.forward, or fc1/linear.backward"
    )
    common.declare_choice(parser)
    parser.add_argument("--device", default="cpu", help="where the test runs the op (default: cpu)")
    parser.add_argument(
        "--out", type=common.path, metavar="DIR", help="a new folder (default: in .msprobe/repros)"
    )


def run(given: argparse.Namespace) -> int:
    call = common.Invocation(given)
    found = call.find(given.path)
    context = call.context
    if len(found.ranks) > 1:
        raise MsprobeError(f"{found.shown} has {spell('rank', found.ranks)}. Choose one with --rank.")
    if given.out and given.out.exists() and (not given.out.is_dir() or any(given.out.iterdir())):
        raise MsprobeError(f"{context.show(given.out)} exists. Name a new folder with --out.")
    with ExitStack() as stack:
        with common.progress() as progress:
            trace = open_rank(found, found.ranks[0], context, stack, progress).trace
        op = _named(trace, given.name, found.shown)
        stem = file_stem(op.name, f"{found.shown} {found.ranks} {op.scope.step}")
        folder = given.out or free_name(context.repro / stem, holds_only_a_repro)
        try:
            written = write_entry(trace, op, replace(context, repro=folder), given.device.lower())
        except NoRepro as reason:
            raise MsprobeError(f"There is no repro of {op.name}: {reason}.") from None
    if not given.out:
        mark_repros(context.repro)
    drawn = f"{written.drawn} drawn within their statistics" if written.drawn else "as they were saved"
    lines = [
        f"wrote a test of {op.op} ({op.phase}) against the same call in float64",
        f"run          {context.command(folder)}",
        f"tensors      {drawn}",
        f"here         it {'fails' if written.fails else 'passes'} on {given.device}",
    ]
    if written.stored_error is not None:
        lines.append(
            f"there        the saved result is {written.stored_error:.1e} away from the test's answer"
        )
    common.say("\n".join(map(printable, lines)))
    return 0


def _named(trace: Trace, name: str, shown: str) -> Op:
    """The name of a tensor, or a call with no direction, will do too."""
    ops = [op for op in trace.ops if op.name in (name, f"{name}.forward")]
    ops = ops or [op for op in trace.ops if name.startswith((f"{op.name}.input.", f"{op.name}.output."))]
    if not ops:
        alike = [op.name for op in trace.ops if op.kind == "op" and op.op.lower() in name.lower()][:2000]
        raise MsprobeError(
            f"{shown} has no {name!r}. {suggest(name, alike or [op.name for op in trace.ops[:2000]])}"
        )
    if len(steps := sorted({op.scope.step for op in ops})) > 1:
        raise MsprobeError(f"{shown} has {name} in {spell('step', steps)}. Choose one with --step.")
    return ops[0]
