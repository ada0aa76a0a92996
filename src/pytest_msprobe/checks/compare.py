"""Run a model on two sides, and judge one run against the other as if that were its golden."""

from __future__ import annotations

import random
import shutil
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

import numpy as np

from pytest_msprobe import frameworks
from pytest_msprobe.checks.check import Check, Setup
from pytest_msprobe.checks.golden import Judging, Recording
from pytest_msprobe.checks.shadow import Shadowing
from pytest_msprobe.frameworks.protocol import Baseline, Offer, Side
from pytest_msprobe.report.model import Report
from pytest_msprobe.trace.records import Array, Trace
from pytest_msprobe.trace.renaming import Renaming


@dataclass(frozen=True)
class Comparison:
    model: Callable[..., Any]
    reference: Callable[..., Any] | None
    args: Sequence[Any]
    kwargs: Mapping[str, Any]
    target: Side
    baseline: Side
    renaming: Renaming
    backward: bool


class _Comparing:
    """Inherited error blunts a comparison of two runs, so on another device or dtype ops are shadowed too."""

    replays = True

    def __init__(self, other: Trace, comparison: Comparison, setup: Setup, baseline: Baseline) -> None:
        self._comparison = comparison
        across = comparison.target != comparison.baseline
        self._judging = Judging(
            other,
            setup,
            "",
            baseline,
            strict=False,
            any_dtype=across,
            rewritten=comparison.reference is not None,
        )
        self.builder = self._judging.builder
        apart = replace(setup, context=setup.context.with_suffix("-op"))
        shadowed = across and setup.options.level != "module"
        self._shadowing = Shadowing(self.builder, apart, baseline) if shadowed else None

    def receive(self, index: int, offer: Offer, arrays: Mapping[int, Array]) -> None:
        offer = offer and cache(offer)  # one copy of its inputs serves both
        self._judging.receive(index, offer, arrays)
        if self._shadowing is not None:
            self._shadowing.receive(index, offer, arrays)

    def conclude(self) -> Report:
        comparison, report = self._comparison, self._judging.conclude()
        comparison.renaming.require_targets(self.builder.trace)
        other = "the baseline" if comparison.reference is None else "the reference"
        for finding in report.verdict.findings:
            finding.detail = finding.detail.replace("the golden", other)
        # Casts come and go with the dtype, and the shadow sees what inherited error hides.
        expected = ("inherited error", *("the ops changed",) * (comparison.reference is None))
        notes = [note for note in report.notes if self._shadowing is None or not note.startswith(expected)]
        report.verdict.notes[:] = [note.replace("the golden", other) for note in notes]
        if self._shadowing is not None:
            _merge(report, self._shadowing.conclude())
        whose = "" if comparison.reference is None else "the reference on "
        sides = f"{comparison.target} against {whose}{comparison.baseline}"
        return replace(report, baseline=comparison.baseline.device, sides=sides, environment={})


def _merge(report: Report, shadowed: Report) -> None:
    """Where both blame an op, the shadow's finding has the tighter limit."""
    verdict, own = report.verdict, shadowed.verdict.findings
    blamed = {finding.op.op for finding in own}
    others = [f for f in verdict.findings if f.op.op not in blamed or f.cause not in ("kernel", "non-finite")]
    others = [f for f in others if f.cause != "drift" or not own]
    verdict.findings[:] = sorted([*own, *others], key=lambda finding: finding.position)
    if own and verdict.findings[0] is own[0]:
        report.reproduction, shadowed.reproduction = shadowed.reproduction, report.reproduction
    if shadowed.repro is not None:
        shutil.rmtree(shadowed.repro, ignore_errors=True)
    failed = {(finding.op.name, finding.slot) for finding in own}
    for row in verdict.rows:
        row.status = "failed" if (row.op.name, row.slot) in failed else row.status
    verdict.coverage = shadowed.verdict.coverage


def compare(comparison: Comparison, setup: Setup, baseline: Baseline) -> Report:
    __tracebackhide__ = True
    setup = replace(setup, options=replace(setup.options, summaries="host"))  # ops are redone there anyway
    framework, traces = frameworks.require(), list[Trace]()
    tensors: dict[str, Array] = {}

    def run(model: Callable[..., Any], side: Side, own: Setup, begin: Callable[[Any], Any]) -> Report:
        __tracebackhide__ = True
        watched, step = framework.prepare(
            model, comparison.args, comparison.kwargs, side, comparison.backward
        )
        states = random.getstate(), np.random.get_state()
        try:
            with framework.seeded() as seed, Check(watched, own, begin) as check:
                seed(setup.context.seed)
                step()
        finally:
            random.setstate(states[0])
            np.random.set_state(states[1])
        return check.report

    def keep(digest: str, flat: Array) -> None:
        if digest not in tensors:
            tensors[digest] = flat.copy()

    silent = replace(setup, on_report=lambda _: None, options=replace(setup.options, kernel_dump=()))
    first = comparison.model if comparison.reference is None else comparison.reference
    run(first, comparison.baseline, silent, lambda _: Recording(silent, "", keep, traces.append))
    other = comparison.renaming.applied(traces.pop())
    other.tensor = lambda summary, _: tensors.get(summary.digest)
    return run(
        comparison.model, comparison.target, setup, lambda _: _Comparing(other, comparison, setup, baseline)
    )
