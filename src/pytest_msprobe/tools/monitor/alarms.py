"""The findings of a monitor, and their words."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence

from msgspec.structs import replace

from pytest_msprobe.judge.codes import Cause, Status
from pytest_msprobe.judge.findings import Findings
from pytest_msprobe.judge.rules import RuleBook
from pytest_msprobe.judge.verdict import Finding, Row, Verdict
from pytest_msprobe.tools.monitor.jumps import Jump, Jumps
from pytest_msprobe.tools.monitor.samples import Place, TensorSample
from pytest_msprobe.tools.monitor.stalls import Stall
from pytest_msprobe.trace.records import Op, Scope, Value

SUSPECT = "suspect the optimizer's kernels, and test them under msprobe.shadow(model)"

_BLOW_UPS = ("non-finite", "huge", "jump")
_BACKWARD = ("activation_gradient", "micro_gradient", "gradient", "collective")
_FIRST_SKIPS = 24  # a scaler needs some to find its scale
_LATER_SKIPS = 8
_OBSERVED = {"micro_gradient": "gradient", "gradient": "gradient", "weight": "state", "moment": "state"}
_SUBJECTS = {
    "activation": "the output of {}",
    "activation_gradient": "the gradient that {} sends back",
    "micro_gradient": "the gradient of {}",
    "gradient": "the gradient of {}",
}


def _op(sample: TensorSample, place: Place | None = None) -> Op:
    place = place or sample.place
    inside = sample.kind.startswith("activation") and place.op != "loss"
    kind = "module" if inside else _OBSERVED.get(sample.kind, "save")
    scope = Scope(place.module, 0 if inside else -1, sample.step)
    return Op(place.name, place.op, scope, kind, place.phase, place.location)  # type: ignore[arg-type]


def _subject(sample: TensorSample) -> str:
    place = sample.place
    if not sample.kind.startswith("activation"):
        return _SUBJECTS.get(sample.kind, "{}").format(sample.name)
    owner = "the loss" if place.op == "loss" else place.module or "the model"
    if place.name.endswith("input"):
        return f"the input of {owner}"
    if sample.kind == "activation" and place.name != sample.name:
        return f"what {owner} computes before it calls {sample.name.rpartition('.')[0]}"
    return _SUBJECTS[sample.kind].format(owner)


class Alarms:
    """Turns the tensors that a monitor sees into findings, and makes its verdict."""

    def __init__(self, rules: RuleBook, huge: float, jump: float) -> None:
        self._rules = rules
        self._huge = huge
        self._jumps = Jumps(jump)
        self._findings = Findings()
        # In scaled gradients that no optimizer has taken yet: the first of each step and micro-batch.
        self._overflows: dict[tuple[int, int | None], Finding] = {}
        self._updated = False
        self.skipped = 0

    def ignores(self, sample: TensorSample, place: Place | None = None) -> bool:
        return bool(self._rules.rules) and self._rules.ignores(_op(sample, place), sample.dtype)

    def _finding(
        self, sample: TensorSample, cause: Cause, headline: str, detail: str, place: Place | None = None
    ) -> Finding:
        value = Value(sample.dtype, sample.shape)
        finding = Finding(
            _op(sample, place), cause, detail, position=sample.position, value=value, slot=sample.name
        )
        finding.headline = f"{headline} at step {sample.step}"
        finding.micro_batch = sample.micro_batch
        return finding

    def _add(self, finding: Finding) -> None:
        """Keep the earliest blow-up of each cause, and the earliest other fault of each parameter."""
        tensor = "" if finding.cause in _BLOW_UPS else finding.op.name
        self._findings.blame_earliest(finding, key=(finding.cause, tensor))

    def see(self, sample: TensorSample, *, skippable: bool = False) -> None:
        """``skippable`` says that a loss scaler may throw this gradient away."""
        figures = sample.figures
        broken = figures.nans if sample.kind == "collective" else not figures.finite
        huge = figures.peak > self._huge and sample.kind != "collective"
        if not (broken or huge) or self.ignores(sample):
            return
        name = f"{sample.name}.grad" if "gradient" in sample.kind else sample.name
        tensor = f"{name} {Value(sample.dtype, sample.shape).describe()}"
        if broken:
            counts = (f"{n} {what}" for n, what in ((figures.nans, "NaN"), (figures.infinities, "inf")) if n)
            headline = "has the first NaN or infinity"
            detail = f"{tensor} has {' and '.join(counts)}"
        else:
            headline = "is the first to be huge"
            detail = f"{tensor} reaches {figures.peak:.1e}, and the limit is {self._huge:.1e}"
        finding = self._finding(
            sample, "non-finite" if broken else "huge", f"{_subject(sample)} {headline}", detail
        )
        same_step = [earlier for (step, _), earlier in self._overflows.items() if step == sample.step]
        if not skippable or sample.kind not in _BACKWARD:
            # If an optimizer takes it, the overflow that led to it was not skipped after all.
            self._add(same_step[0] if same_step and sample.kind == "gradient" else finding)
        elif not same_step or sample.kind.endswith("_gradient"):
            self._overflows.setdefault((sample.step, sample.micro_batch), finding)

    @property
    def overflowing(self) -> bool:
        return bool(self._overflows)

    def passed(self, samples: Sequence[TensorSample]) -> None:
        """The tensors of one whole pass or update."""
        if all(sample.figures.finite for sample in samples):
            for jump in self._jumps.judge([sample for sample in samples if not self.ignores(sample)]):
                self._jumped(jump)

    def _jumped(self, jump: Jump) -> None:
        sample = jump.sample
        size = jump.sample.figures.rms
        detail = f"its root mean square is {size:.1e}, after at most {jump.usual:.1e} in the steps before"
        detail += f"; {jump.others} later tensor{'s follow' if jump.others > 1 else ' follows'}" * bool(
            jump.others
        )
        self._add(
            self._finding(sample, "jump", f"{_subject(sample)} jumps {size / jump.usual:,.0f}-fold", detail)
        )

    def updated(self) -> None:
        self._close_overflow()
        self._overflows = {}
        self._updated = True

    def _close_overflow(self, *, final: bool = False) -> None:
        """Where skips are unannounced, they look like micro-batches of a step that never ends."""
        steps = len({step for step, _ in self._overflows})
        count = len(self._overflows) if final and steps == 1 else steps
        self.skipped += steps
        if count >= (_LATER_SKIPS if self._updated else 1 if final else _FIRST_SKIPS):
            first = next(iter(self._overflows.values()))
            first.detail += f"; {count} backward passes in a row led to no update" * (count > 1)
            self._add(first)

    def of_parameter(
        self, gradient: TensorSample, cause: Cause, headline: str, detail: str, location: str = ""
    ) -> None:
        place = replace(gradient.place, location=location or gradient.place.location)
        if cause == "stuck":
            place = replace(place, name=gradient.name, op="state")
        if not self.ignores(gradient, place):
            finding = self._finding(gradient, cause, f"{gradient.name} {headline}", detail, place)
            finding.micro_batch = None
            self._add(finding)

    def stalled(self, stall: Stall, location: str) -> None:
        verb = "stops moving" if stall.moved_before else "never moves"
        how = "changed it by weight decay alone" if stall.decays else "left it as it was"
        detail = f"{stall.updates} update{'s' * (stall.updates > 1)} {how}; {SUSPECT}"
        self.of_parameter(stall.sample, "stuck", f"{verb}, though it gets a gradient", detail, location)

    def verdict(self, samples: Sequence[TensorSample]) -> Verdict:
        self._close_overflow(final=True)
        self._findings.sort_by_position()
        findings = self._findings.faults
        # Whatever blows up after a fault may be its doing.
        later = [finding for finding in findings[1:] if finding.cause in _BLOW_UPS]
        self._findings.withdraw(later)
        for finding in later:
            if finding.cause == "non-finite":
                findings[0].detail += f"; NaN or infinity follows at step {finding.op.scope.step}"
        several = {
            sample.step for sample in samples if sample.micro_batch and sample.kind == "micro_gradient"
        }
        for finding in findings:
            finding.micro_batch = finding.micro_batch if finding.op.scope.step in several else None
        faulty = {finding.position: finding for finding in findings}
        counts = Counter((sample.kind, sample.name) for sample in samples)
        shown = {(sample.kind, sample.name): sample for sample in samples}
        shown |= {(sample.kind, sample.name): sample for sample in samples if sample.position in faulty}
        for key, sample in shown.items():
            fault = faulty.get(sample.position)
            status: Status = "passed"
            if fault:
                status = "failed"
            elif self.ignores(sample):
                status = "ignored"
            op = fault.op if fault else _op(sample)
            value = Value(sample.dtype, sample.shape)
            self._findings.rows.append(Row(op, sample.kind, value, status=status, calls=counts[key]))
        return self._findings.verdict
