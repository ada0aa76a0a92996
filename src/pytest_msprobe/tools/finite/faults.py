"""Word what a finite check has found, and write its repro while the tensors are at hand."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import NamedTuple

from msgspec import structs

from pytest_msprobe.check.context import Context
from pytest_msprobe.check.reproduce import attempt_repro, describe_repro, repro_fails
from pytest_msprobe.frameworks.isolation import run_in_worker
from pytest_msprobe.frameworks.protocol import Baseline, CapturedCall, LazyReplay, as_flat_replay
from pytest_msprobe.judge.rules import as_toml
from pytest_msprobe.judge.verdict import Finding
from pytest_msprobe.report.model import Repro
from pytest_msprobe.repro import expect
from pytest_msprobe.repro.write import load_test, write_call, write_repro
from pytest_msprobe.tools.finite.detector import HALF_MAX, NonFiniteOrigin
from pytest_msprobe.tools.finite.diagnosis import diagnose
from pytest_msprobe.trace.records import COMPILED, Op, Value

FOLLOWS = 1 << 48  # added to the position of what another rank has sent, which never comes first
_ALONE = "this call cannot be run on its own"
_NO_REPRO = {  # why not, and what to do
    "given": (
        "the op itself is not at fault",
        "Look at where the value is made or loaded, or watch that too.",
    ),
    "summed": ("autograd adds gradients up without an op", "Use a wider dtype here, or scale the loss down."),
    "received": ("it takes several ranks", "If some ranks are not watched, watch them too."),
}


class Born(NamedTuple):
    position: int
    op: Op
    birth: NonFiniteOrigin
    inputs: Sequence[Value]
    call: CapturedCall | None


@dataclass(frozen=True)
class Raised:
    op: Op
    error: Exception
    offer: LazyReplay
    slots: Sequence[str]


@dataclass
class Fault:
    finding: Finding
    reproduction: Repro | str
    reasons: list[str] = field(default_factory=list)

    def advice(self) -> str:
        op = self.finding.op
        if self.finding.cause == "exception":
            return "\n".join(self.reasons)
        rule = as_toml({"op": op.op, "module": op.scope.module, "phase": op.phase}, "ignore = true")
        lines = ["If it is meant, add to pyproject.toml:", *(f"  {line}" for line in rule)]
        return "\n".join([*self.reasons, *lines])


def _reproduction(context: Context, fails: Callable[[], bool]) -> Repro | str:
    return attempt_repro(context.repro, fails) or describe_repro(context)


def of_birth(born: Born, context: Context) -> Fault:
    index, op, birth, inputs, call = born
    position = index + FOLLOWS * (birth.way == "received")
    bare = structs.replace(op, inputs={}, outputs={})
    finding = Finding(bare, "non-finite", birth.detail, position, birth.value, birth.slot)
    if birth.way == "summed":
        subject = op.name if op.kind != "op" else f"the gradient that reaches {op.op}"
        finding.headline = f"{subject} is the first to hold NaN or infinity"
    elif birth.way == "given" and op.kind != "op":
        finding.headline = f"{op.name} is the first to hold NaN"
    if birth.way in _NO_REPRO:
        return Fault(finding, _NO_REPRO[birth.way][0], [_NO_REPRO[birth.way][1]])
    if birth.way == "clamped":
        finding.headline = f"{op.op} ({op.phase}) is the first to overflow"
    reason, remedy = diagnose(op, birth, inputs, as_flat_replay(call, Baseline()))
    if op.op == COMPILED:  # its node is looked for once the check is over
        finding.witness = call
    finding.detail += f" in {birth.slot} {birth.value.describe()}; {reason}"

    def fails() -> bool:
        assert call is not None
        expectation = expect.finite(masks=birth.masks, clamp=HALF_MAX if birth.way == "clamped" else None)
        file = write_repro(context.repro, op, call.case(birth.slot, context.root), expectation)
        return repro_fails(file, op, call)

    return Fault(finding, _reproduction(context, fails) if call else _ALONE, [remedy] * bool(remedy))


def _gist(error: Exception) -> tuple[type, str]:
    return type(error), re.sub(r"\d+", "", str(error).strip())[:40]


def _raises(repro: Path, gist: tuple[type, str]) -> bool:
    test = load_test(repro)
    try:
        test()
    except Exception as error:
        if _gist(error) != gist:
            raise
        return True
    return False


def of_error(raised: Raised, context: Context) -> Fault:
    """The exception's own text stays out of the report: it may hold a path or a user's data."""
    op = structs.replace(raised.op, inputs={}, outputs={})
    kind = type(raised.error).__name__
    finding = Finding(op, "exception", kind, 0, headline=f"{op.op} ({op.phase}) raises {kind}")
    call = raised.offer and raised.offer()

    def raises(slot: str) -> bool:
        assert call is not None
        file = write_call(context.repro, op, call.case(slot, context.root))
        return run_in_worker(
            partial(call.run_unwatched, partial(_raises, file, _gist(raised.error))), op.device
        )

    reproduction = _reproduction(context, lambda: any(map(raises, raised.slots))) if call else _ALONE
    if isinstance(reproduction, str):
        return Fault(finding, reproduction, ["The exception's own text says more."])
    return Fault(finding, reproduction, ["The repro makes the same call, and raises the same exception."])
