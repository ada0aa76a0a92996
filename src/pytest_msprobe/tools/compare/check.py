"""Run a model on two sides, and judge one run against the other as if that were its golden."""

from __future__ import annotations

import random
import shutil
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any

import numpy as np

from pytest_msprobe import frameworks
from pytest_msprobe.check.op_check import OpCheck, OpReceiver
from pytest_msprobe.check.setup import Setup
from pytest_msprobe.frameworks import nests
from pytest_msprobe.frameworks.cotangents import Cotangents
from pytest_msprobe.frameworks.protocol import Baseline, Framework, LazyReplay, Side
from pytest_msprobe.judge.unverified import Unverified
from pytest_msprobe.judge.verdict import COMPARED, Verdict
from pytest_msprobe.report.model import Report
from pytest_msprobe.tools.compare.dropout_rates import other_rates
from pytest_msprobe.tools.compare.port import make_alike
from pytest_msprobe.tools.golden.check import Judging, Recording
from pytest_msprobe.tools.shadow.check import Shadowing
from pytest_msprobe.trace.builder import Dropout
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
    backward: Cotangents | None


class _Comparing(OpReceiver):
    """Inherited error blunts a comparison of two runs, so on another device or dtype ops are shadowed too."""

    replays = True

    def __init__(
        self,
        other: Trace,
        comparison: Comparison,
        setup: Setup,
        baseline: Baseline,
        known: Verdict,
        dropouts: list[Dropout] | None,
    ) -> None:
        """``dropouts`` holds the calls of the other side, if their rates are to be compared."""
        self._comparison = comparison
        self._known = known
        self._dropouts = dropouts
        across = comparison.target != comparison.baseline
        self._judging = Judging(
            other,
            setup,
            "",
            baseline,
            strict=False,
            any_dtype=across,
            rewritten=comparison.reference is not None,
            renaming=comparison.renaming,
        )
        self.builder = self._judging.builder
        self.builder.dropouts = None if dropouts is None else []
        apart = replace(setup, context=setup.context.with_suffix("-op"))
        shadowed = across and setup.options.level != "module"
        self._shadowing = Shadowing(self.builder, apart, baseline) if shadowed else None
        own = self._shadowing or self._judging
        self.hidden = own.hidden
        self.inspection = own.inspection

    def receive(self, index: int, offer: LazyReplay, arrays: Mapping[int, Array]) -> None:
        offer = offer and cache(offer)  # one copy of its inputs serves both
        self._judging.receive(index, offer, arrays)
        if self._shadowing is not None:
            self._shadowing.receive(index, offer, arrays)

    @property
    def has_fault(self) -> bool:
        return self._judging.has_fault

    def conclude(self) -> Report:
        comparison = self._comparison
        report = self._judging.conclude()
        other = "the baseline" if comparison.reference is None else "the reference"
        for finding in report.verdict.findings:
            finding.detail = finding.detail.replace("the golden", other)
        # Casts come and go with the dtype, and the shadow sees what inherited error hides.
        expected = ("inherited error", *("the ops changed",) * (comparison.reference is None))
        notes = [note for note in report.notes if self._shadowing is None or not note.startswith(expected)]
        report.verdict.notes[:] = [note.replace("the golden", other) for note in notes]
        report.verdict.notes += self._known.notes
        report.verdict.findings += self._known.findings
        if self._dropouts is not None and self.builder.dropouts is not None:
            report.verdict.findings += other_rates(self.builder.dropouts, self._dropouts, comparison.renaming)
        if self._shadowing is not None:
            _merge(report, shadowed := self._shadowing.conclude())
            if comparison.reference is None:  # else ops need not have partners, and results decide
                report.verdict.unverified = _not_compared(shadowed.verdict.unverified, report.verdict)
        whose = "" if comparison.reference is None else "the reference on "
        sides = f"{comparison.target} against {whose}{comparison.baseline}"
        return replace(report, baseline=comparison.baseline.device, sides=sides, environment={})


def _merge(report: Report, shadowed: Report) -> None:
    """Where both blame an op, the shadow's finding has the tighter limit."""
    verdict = report.verdict
    own = shadowed.verdict.findings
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


def _not_compared(unverified: list[Unverified], verdict: Verdict) -> list[Unverified]:
    """Leave out the ops that were compared with those of the other side."""
    rows = verdict.rows if unverified else []
    compared = {
        (row.op.op, row.op.phase) for row in rows if row.status in COMPARED and row.slot in row.op.outputs
    }
    return [one for one in unverified if (one.op.op, one.op.phase) not in compared]


class _Side:
    """A copy of a model, ready to run on one side."""

    def __init__(
        self, comparison: Comparison, model: Callable[..., Any], side: Side, owners: Sequence[Framework]
    ) -> None:
        """``owners`` has its framework, and then the other side's."""
        self.framework = owners[0]
        self._device = side.device
        args = comparison.args
        kwargs = comparison.kwargs
        with self.framework.on(side.device):
            if type(owners[0]) is not type(owners[1]):
                args, kwargs = nests.rebuild(
                    (list(args), dict(kwargs)), "", partial(_carried, owners[0], owners[1])
                )
            self.model, self._step = self.framework.prepare(model, args, kwargs, side, comparison.backward)

    def run(self, setup: Setup, run: Recording | _Comparing) -> Report:
        __tracebackhide__ = True
        framework = self.framework
        states = (random.getstate(), np.random.get_state())
        try:
            with framework.on(self._device), framework.seeded() as seed:
                seed(setup.context.seed)
                with OpCheck(self.model, setup, lambda _: run, framework) as check:
                    self._step_or_stumble(check, run)
        finally:
            random.setstate(states[0])
            np.random.set_state(states[1])
        return check.report

    def _step_or_stumble(self, check: OpCheck, run: Recording | _Comparing) -> None:
        """A layer of the wrong size makes a later one raise, and it is the first that the user needs."""
        __tracebackhide__ = True
        try:
            self._step(check.recorder("compare"))
        except Exception:
            check.recorder("compare").end_step()
            if not (isinstance(run, _Comparing) and run.has_fault):
                raise


def _carried(own: Framework, other: Framework, _: str, leaf: object) -> object:
    array = leaf if isinstance(leaf, np.ndarray) else other.array(leaf)
    return leaf if array is None else own.tensor(array)


def compare(comparison: Comparison, setup: Setup, baseline: Baseline) -> Report:
    __tracebackhide__ = True
    setup = replace(setup, options=replace(setup.options, summaries="host"))  # ops are redone there anyway
    model = comparison.model
    given = (comparison.args, comparison.kwargs)
    first = model if comparison.reference is None else comparison.reference
    owners = frameworks.require(model, *given), frameworks.require(first, model, *given)
    theirs = _Side(comparison, first, comparison.baseline, owners[::-1])
    port = (
        _Side(comparison, model, comparison.target, owners)
        if type(owners[0]) is not type(owners[1])
        else None
    )
    known = Verdict()
    if port:
        copies = ((side.framework, side.model) for side in (port, theirs))
        known = make_alike(*copies, renaming=comparison.renaming, backward=bool(comparison.backward))
    traces = list[Trace]()
    tensors = dict[str, Array]()

    def keep(digest: str, flat: Array) -> None:
        if digest not in tensors:
            tensors[digest] = flat.copy()

    silent = replace(setup, on_report=lambda _: None, options=replace(setup.options, kernel_dump=()))
    recording = Recording(silent, "", keep, traces.append)
    dropouts = recording.builder.dropouts = None if port or comparison.reference is None else []
    theirs.run(silent, recording)
    del theirs, recording  # the two copies need not be in memory together
    other = traces.pop()
    other.tensor = lambda summary, _: tensors.get(summary.digest)
    comparing = _Comparing(other, comparison, setup, baseline, known, dropouts)
    return (port or _Side(comparison, model, comparison.target, owners)).run(setup, comparing)
