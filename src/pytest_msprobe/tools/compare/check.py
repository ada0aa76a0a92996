"""Run a model on two sides, and judge one run against the other as if that were its golden."""

from __future__ import annotations

import dataclasses
import random
import shutil
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import numpy as np

from pytest_msprobe import frameworks
from pytest_msprobe.check.op_check import OpCheck, OpReceiver
from pytest_msprobe.check.setup import Setup
from pytest_msprobe.frameworks import nests
from pytest_msprobe.frameworks.cotangents import Cotangents
from pytest_msprobe.frameworks.protocol import Baseline, Framework, LazyReplay, Side
from pytest_msprobe.judge.reasons import Reason, Why
from pytest_msprobe.judge.unverified import Unverified
from pytest_msprobe.judge.verdict import COMPARED, Note, Verdict
from pytest_msprobe.report.model import Report
from pytest_msprobe.tools.compare.dropout_rates import compare_dropout_rates
from pytest_msprobe.tools.compare.port import copy_reference_state
from pytest_msprobe.tools.golden.check import JudgingReceiver, RecordingReceiver
from pytest_msprobe.tools.shadow.check import ShadowReceiver
from pytest_msprobe.trace.builder import DropoutCall
from pytest_msprobe.trace.records import Array, Trace
from pytest_msprobe.trace.renaming import Renaming

_OPS_CHANGED = (Why.OPS_ADDED, Why.OPS_REMOVED, Why.OPS_ADDED_AND_REMOVED, Why.OPS_UNPAIRED)


@dataclass(frozen=True)
class Comparison:
    """What ``msprobe.compare`` was asked to run, and on which two sides."""

    model: Callable[..., Any]
    reference: Callable[..., Any] | None  # another implementation; without one, the model runs on both sides
    args: Sequence[Any]
    kwargs: Mapping[str, Any]
    target: Side
    baseline: Side
    renaming: Renaming  # between the module paths of the model and the reference
    backward: Cotangents | None  # the gradients to send into the outputs, if there is a backward pass


class _Comparing(OpReceiver):
    """Judges the target's ops against the baseline's run.

    Inherited error widens the limits of such a comparison. So on another device or dtype, each op is also
    checked on its own inputs, by a shadow check.
    """

    replays = True

    def __init__(
        self,
        other: Trace,
        comparison: Comparison,
        setup: Setup,
        baseline: Baseline,
        found_before: Verdict,
        dropouts: list[DropoutCall] | None,
    ) -> None:
        """Prepare to judge against the trace ``other``.

        ``found_before`` has what was found before either side ran. ``dropouts`` holds the dropout calls of
        the other side, if their rates are to be compared.
        """
        self._comparison = comparison
        self._found_before = found_before
        self._dropouts = dropouts
        across = comparison.target != comparison.baseline
        self._judging = JudgingReceiver(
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
        shadow_setup = dataclasses.replace(setup, context=setup.context.with_suffix("-op"))
        shadowed = across and setup.options.level != "module"
        self._shadowing = ShadowReceiver(self.builder, shadow_setup, baseline) if shadowed else None
        own = self._shadowing or self._judging
        self.hidden = own.hidden
        self.inspection = own.inspection

    def receive(self, index: int, replay: LazyReplay, arrays: Mapping[int, Array]) -> None:
        replay = replay and cache(replay)  # One copy of its inputs serves both.
        self._judging.receive(index, replay, arrays)
        if self._shadowing is not None:
            self._shadowing.receive(index, replay, arrays)

    @property
    def has_fault(self) -> bool:
        return self._judging.has_fault

    def conclude(self) -> Report:
        """Return one report with all that the comparison and the shadow check have found."""
        comparison = self._comparison
        report = self._judging.conclude()
        report.name_other_side("the baseline" if comparison.reference is None else "the reference")
        report.verdict.notes[:] = [
            note for note in report.verdict.notes if not self._goes_without_saying(note)
        ]
        report.verdict.notes += self._found_before.notes
        report.verdict.findings += self._found_before.findings
        if self._dropouts is not None and self.builder.dropouts is not None:
            report.verdict.findings += compare_dropout_rates(
                self.builder.dropouts, self._dropouts, comparison.renaming
            )
        if self._shadowing is not None:
            shadowed = self._shadowing.conclude()
            _merge_shadow_report(report, shadowed)
            if (
                comparison.reference is None
            ):  # With a reference, ops need no partners, and the results decide.
                report.verdict.unverified = _not_compared(shadowed.verdict.unverified, report.verdict)
        whose = "" if comparison.reference is None else "the reference on "
        sides = f"{comparison.target} against {whose}{comparison.baseline}"
        return dataclasses.replace(report, baseline=comparison.baseline.device, sides=sides, environment={})

    def _goes_without_saying(self, note: Note) -> bool:
        """Return whether a note is only to be expected on another device or dtype, where ops are shadowed."""
        if self._shadowing is None or not isinstance(note, Reason):
            return False
        if note.code is Why.WIDE_LIMITS:  # The shadow check sees what inherited error hides.
            return True
        return note.code in _OPS_CHANGED and self._comparison.reference is None  # Casts come with the dtype.


def _merge_shadow_report(report: Report, shadowed: Report) -> None:
    """Add the shadow check's findings. Where both blame an op, its limit is the tighter one."""
    verdict = report.verdict
    own = shadowed.verdict.findings
    blamed = {finding.op.op for finding in own}
    others = [f for f in verdict.findings if f.op.op not in blamed or f.cause not in ("kernel", "non-finite")]
    if own:  # A wrong kernel explains a drift.
        others = [f for f in others if f.cause != "drift"]
    verdict.findings[:] = sorted([*own, *others], key=lambda finding: finding.position)
    if own and verdict.findings[0] is own[0]:
        # Keep the shadow's repro. The other goes to its report, and so is deleted below.
        report.repro_or_reason, shadowed.repro_or_reason = shadowed.repro_or_reason, report.repro_or_reason
    if shadowed.repro is not None:
        shutil.rmtree(shadowed.repro, ignore_errors=True)
    failed = {(finding.op.name, finding.slot) for finding in own}
    for row in verdict.rows:
        if (row.op.name, row.slot) in failed:
            row.status = "failed"
    verdict.coverage = shadowed.verdict.coverage


def _not_compared(unverified: list[Unverified], verdict: Verdict) -> list[Unverified]:
    """Leave out the ops that were compared with those of the other side."""
    rows = verdict.rows if unverified else []
    compared = {
        (row.op.op, row.op.phase) for row in rows if row.status in COMPARED and row.slot in row.op.outputs
    }
    return [one for one in unverified if (one.op.op, one.op.phase) not in compared]


class _PreparedModel:
    """A copy of a model, ready to run on one side."""

    def __init__(
        self,
        comparison: Comparison,
        model: Callable[..., Any],
        side: Side,
        framework: Framework,
        other: Framework,
    ) -> None:
        """Copy the model and its arguments to ``side``. ``other`` is the other side's framework."""
        self.framework = framework
        self._device = side.device
        args = comparison.args
        kwargs = comparison.kwargs
        with self.framework.on(side.device):
            if type(framework) is not type(other):
                args, kwargs = nests.map_leaves(
                    (list(args), dict(kwargs)), "", partial(_to_own_framework, framework, other)
                )
            self.model, self._step = self.framework.prepare(model, args, kwargs, side, comparison.backward)

    def run(self, setup: Setup, run: RecordingReceiver | _Comparing) -> Report:
        """Run the model under a check with the test's seed, and restore the generators afterwards."""
        __tracebackhide__ = True
        framework = self.framework
        states = (random.getstate(), np.random.get_state())
        try:
            with framework.on(self._device), framework.seeded() as seed:
                seed(setup.context.seed)
                with OpCheck(self.model, setup, lambda _: run, framework) as check:
                    self._run_step(check, run)
        finally:
            random.setstate(states[0])
            np.random.set_state(states[1])
        return check.report

    def _run_step(self, check: OpCheck, run: RecordingReceiver | _Comparing) -> None:
        """Run the step, and drop its exception if a fault came before it.

        A layer of the wrong size makes a later one raise, and it is the first that the user needs to hear of.
        """
        __tracebackhide__ = True
        try:
            self._step(check.recorder("compare"))
        except Exception:
            check.recorder("compare").end_step()
            if not (isinstance(run, _Comparing) and run.has_fault):
                raise


def _to_own_framework(own: Framework, other: Framework, _: str, leaf: object) -> object:
    """Convert an argument that is an array, or a tensor of the other framework. Others stay."""
    array = leaf if isinstance(leaf, np.ndarray) else other.array(leaf)
    return leaf if array is None else own.tensor(array)


def compare(comparison: Comparison, setup: Setup, baseline: Baseline) -> Report:
    """Record the baseline's run in memory, and then judge the target's run against it."""
    __tracebackhide__ = True
    setup = dataclasses.replace(
        setup, options=dataclasses.replace(setup.options, summaries="host")
    )  # Ops are redone there anyway.
    model = comparison.model
    given = (comparison.args, comparison.kwargs)
    baseline_model = model if comparison.reference is None else comparison.reference
    our_framework = frameworks.require_framework_for(model, *given)
    their_framework = frameworks.require_framework_for(baseline_model, model, *given)
    theirs = _PreparedModel(comparison, baseline_model, comparison.baseline, their_framework, our_framework)
    prepare_target = partial(
        _PreparedModel, comparison, model, comparison.target, our_framework, their_framework
    )
    # A port is prepared at once, since its weights must be made like the reference's before either runs.
    port = prepare_target() if type(our_framework) is not type(their_framework) else None
    found_before = Verdict()
    if port:
        copies = ((side.framework, side.model) for side in (port, theirs))
        found_before = copy_reference_state(
            *copies, renaming=comparison.renaming, backward=bool(comparison.backward)
        )
    traces = list[Trace]()
    tensors = dict[str, Array]()

    def store_tensor_copy(digest: str, flat: Array) -> None:
        if digest not in tensors:
            tensors[digest] = flat.copy()

    silent = dataclasses.replace(
        setup, on_report=lambda _: None, options=dataclasses.replace(setup.options, kernel_dump=())
    )
    recording = RecordingReceiver(silent, "", store_tensor_copy, traces.append)
    dropouts: list[DropoutCall] | None = None if port or comparison.reference is None else []
    recording.builder.dropouts = dropouts
    theirs.run(silent, recording)
    del theirs, recording  # The two copies need not be in memory together.
    other = traces.pop()
    other.tensor = lambda summary, _: tensors.get(summary.digest)
    comparing = _Comparing(other, comparison, setup, baseline, found_before, dropouts)
    return (port or prepare_target()).run(setup, comparing)
