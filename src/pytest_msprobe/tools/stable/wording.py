"""The words and the repro of a failed stability check."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TypeVar, cast

from pytest_msprobe.check.reproduce import Reproducer
from pytest_msprobe.frameworks.protocol import Baseline, CapturedCall
from pytest_msprobe.judge.rules import as_toml
from pytest_msprobe.judge.verdict import Finding
from pytest_msprobe.report.model import Report
from pytest_msprobe.repro import expect
from pytest_msprobe.repro.case import Case
from pytest_msprobe.tools.stable.cancellation import CANCELS
from pytest_msprobe.tools.stable.precision import RANGE

T = TypeVar("T")

_REPEATS = [
    "for _ in range(50):",
    "    np.testing.assert_array_equal(numbers(run()), got, 'the same inputs gave another result')",
]
# The rest of the headline, and the way out.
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
class _Repeatable:
    """A call whose source code is a function, to be run many times."""

    call: CapturedCall

    def run_unwatched(self, work: Callable[[], T]) -> T:
        return self.call.run_unwatched(work)

    def case(self, slot: str, root: Path, baseline: Baseline | None = None) -> Case:
        case = self.call.case(slot, root)
        lines = [*case.body, f"return {case.result}"]
        return replace(case, body=["", "def run():", *(f"    {line}" for line in lines), ""], result="run()")


class StableReproducer(Reproducer):
    def _write_repro(self, finding: Finding) -> str:
        witness: Any = finding.witness
        if witness and finding.cause == "nondeterministic":
            witness = _Repeatable(cast(CapturedCall, witness))
        return super()._write_repro(replace(finding, cause="kernel", witness=witness))

    def _expectation(self, finding: Finding, case: Case) -> expect.Expectation:
        if isinstance(cast(object, finding.witness), _Repeatable):
            return _REPEATS, {}
        lines, data = super()._expectation(finding, case)
        if _kind(finding) == "cancels":
            lines = ["want = numbers(data['want'])  # had its terms been computed in float64", *lines[1:]]
        return lines, data

    def _add_variants(self, finding: Finding, call: CapturedCall, case: Case) -> None:
        """The search for them judges as a shadow check does, and instability goes with the very values."""


def _kind(finding: Finding) -> str:
    if finding.cause == "nondeterministic":
        return "repeat"
    if finding.detail.startswith(CANCELS):
        return "cancels"
    return "range" if finding.ruling and finding.ruling.rule == RANGE else "precision"


def explain(report: Report) -> Report:
    findings = report.verdict.findings
    for finding in findings:
        finding.headline = f"{finding.op.op} ({finding.op.phase}) {_WORDS[_kind(finding)][0]}"
    if findings:
        op = findings[0].op
        rule = as_toml({"op": op.op, "module": op.scope.module, "phase": op.phase}, "ignore = true")
        report.advice = "\n".join(
            [
                _WORDS[_kind(findings[0])][1],
                "To accept this, add to pyproject.toml:",
                *(f"  {line}" for line in rule),
            ]
        )
    return report
