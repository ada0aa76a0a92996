"""The words and the repro of a failed stability check."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar, cast

from pytest_msprobe.check.reproduce import Reproducer
from pytest_msprobe.frameworks.protocol import Baseline, CapturedCall
from pytest_msprobe.judge.rules import as_toml
from pytest_msprobe.judge.verdict import Finding
from pytest_msprobe.report.model import Report
from pytest_msprobe.repro import expect
from pytest_msprobe.repro.case import Case
from pytest_msprobe.tools.stable.cancellation import CancellationRuling
from pytest_msprobe.tools.stable.precision import RangeRuling

T = TypeVar("T")

_REPEAT_ASSERTION = [
    "for _ in range(50):",
    "    np.testing.assert_array_equal(numbers(run()), got, 'the same inputs gave another result')",
]
# For each kind of instability: the headline after the op's name, and the advice.
_WORDS = {
    "repeat": (
        "gives another result each time, from the same inputs",
        "If the framework has a deterministic kernel for it, deterministic=True selects that.",
    ),
    "cancels": (
        "is unstable: it subtracts nearly equal numbers that were rounded",
        "Rewrite the formula or widen the dtype. For a variance, subtract first: ((x - mean) ** 2).mean().",
    ),
    "range": (
        "is unstable: it leaves the range of its dtype",
        "Scale its inputs down before the op, or compute it in a wider dtype.",
    ),
    "precision": (
        "is unstable: it loses more precision than its inputs account for",
        "Look inside it for a sum that is kept in a narrow dtype, or a difference of nearly equal numbers.",
    ),
}


@dataclass(frozen=True)
class _RepeatableCall:
    """Wraps a call so that its repro defines a function ``run``, which can be called many times."""

    call: CapturedCall

    def run_unwatched(self, work: Callable[[], T]) -> T:
        return self.call.run_unwatched(work)

    def case(self, slot: str, root: Path, baseline: Baseline | None = None) -> Case:
        case = self.call.case(slot, root)
        lines = [*case.body, f"return {case.result}"]
        return dataclasses.replace(
            case, body=["", "def run():", *(f"    {line}" for line in lines), ""], result="run()"
        )


class StableReproducer(Reproducer):
    """Writes the repro of an unstable op. For a nondeterministic one, it runs the op many times."""

    def _write_repro(self, finding: Finding) -> str:
        call: Any = finding.recorded_call
        if call and finding.cause == "nondeterministic":
            call = _RepeatableCall(cast(CapturedCall, call))
        return super()._write_repro(dataclasses.replace(finding, cause="kernel", recorded_call=call))

    def _expectation(self, finding: Finding, case: Case) -> expect.Expectation:
        if isinstance(cast(object, finding.recorded_call), _RepeatableCall):
            return _REPEAT_ASSERTION, {}
        lines, data = super()._expectation(finding, case)
        if _kind_of_instability(finding) == "cancels":
            lines = ["want = numbers(data['want'])  # had its terms been computed in float64", *lines[1:]]
        return lines, data

    def _add_variants(self, finding: Finding, call: CapturedCall, case: Case) -> None:
        """Add no smaller cases. Their search judges as a shadow check, and instability needs these values."""


def _kind_of_instability(finding: Finding) -> str:
    """Return the finding's key in ``_WORDS``."""
    if finding.cause == "nondeterministic":
        return "repeat"
    if isinstance(finding.ruling, CancellationRuling):
        return "cancels"
    if isinstance(finding.ruling, RangeRuling):
        return "range"
    return "precision"


def add_headlines_and_advice(report: Report) -> Report:
    """Give each finding the headline for its kind of instability, and the report the first one's advice."""
    findings = report.verdict.findings
    for finding in findings:
        headline, _ = _WORDS[_kind_of_instability(finding)]
        finding.headline = f"{finding.op.op} ({finding.op.phase}) {headline}"
    if findings:
        _, advice = _WORDS[_kind_of_instability(findings[0])]
        op = findings[0].op
        rule = as_toml({"op": op.op, "module": op.scope.module, "phase": op.phase}, "ignore = true")
        lines = [advice, "To accept this, add to pyproject.toml:", *(f"  {line}" for line in rule)]
        report.advice = "\n".join(lines)
    return report
