"""Decide which of a monitor's samples are faults, and word the findings."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence

from msgspec import structs

from pytest_msprobe.judge.codes import Cause, Status
from pytest_msprobe.judge.findings import Findings
from pytest_msprobe.judge.rules import RuleBook
from pytest_msprobe.judge.verdict import Finding, Row, Verdict
from pytest_msprobe.tools.monitor.jumps import Jump, JumpDetector
from pytest_msprobe.tools.monitor.samples import Place, TensorSample
from pytest_msprobe.tools.monitor.stalls import Stall
from pytest_msprobe.trace.records import Op, Scope, Value

DEFAULT_HUGE = 1e12  # far above a scaled loss or raw data, while its square still fits float32
DEFAULT_JUMP = 4.0  # a healthy tensor may double or treble when the data or the learning rate changes
SUSPECT_OPTIMIZER = "suspect the optimizer's kernels, and test them under msprobe.shadow(model)"

_BLOW_UP_CAUSES = ("non-finite", "huge", "jump")
_BACKWARD_KINDS = ("activation_gradient", "micro_gradient", "gradient", "collective")
# How many skipped steps in a row are a fault. A loss scaler halves its scale at each, so at the start it may
# need 16 to come down from 65536 to 1. Later it needs only a few, after it has tried a larger scale.
_SKIPS_AT_START = 24
_SKIPS_LATER = 8
_OP_KINDS = {"micro_gradient": "gradient", "gradient": "gradient", "weight": "state", "moment": "state"}
_DESCRIPTIONS = {
    "activation": "the output of {}",
    "activation_gradient": "the gradient that {} sends back",
    "micro_gradient": "the gradient of {}",
    "gradient": "the gradient of {}",
}


def _as_op(sample: TensorSample, place: Place | None = None) -> Op:
    """Describe a sample's place as an op, which is what rules and reports work with."""
    place = place or sample.place
    inside = sample.kind.startswith("activation") and place.op != "loss"
    kind = "module" if inside else _OP_KINDS.get(sample.kind, "save")
    scope = Scope(place.module, 0 if inside else -1, sample.step)
    return Op(place.name, place.op, scope, kind, place.phase, place.location)  # type: ignore[arg-type]


def _describe_tensor(sample: TensorSample) -> str:
    """Return the words for a tensor with which a headline begins."""
    place = sample.place
    if not sample.kind.startswith("activation"):
        return _DESCRIPTIONS.get(sample.kind, "{}").format(sample.name)
    owner = "the loss" if place.op == "loss" else place.module or "the model"
    if place.name.endswith("input"):
        return f"the input of {owner}"
    if sample.kind == "activation" and place.name != sample.name:
        return f"what {owner} computes before it calls {sample.name.rpartition('.')[0]}"
    return _DESCRIPTIONS[sample.kind].format(owner)


class Alarms:
    """Turns the tensors that a monitor sees into findings, and makes its verdict."""

    def __init__(self, rules: RuleBook, huge: float = DEFAULT_HUGE, jump: float = DEFAULT_JUMP) -> None:
        self._rules = rules
        self._huge_limit = huge
        self._jumps = JumpDetector(jump)
        self._findings = Findings()
        # The first overflow of each step and micro-batch, in scaled gradients that no optimizer has taken.
        self._overflows: dict[tuple[int, int | None], Finding] = {}
        self._has_updated = False
        self.skipped_steps = 0

    def ignores(self, sample: TensorSample, place: Place | None = None) -> bool:
        return bool(self._rules.rules) and self._rules.ignores(_as_op(sample, place), sample.dtype)

    def _make_finding(
        self, sample: TensorSample, cause: Cause, headline: str, detail: str, place: Place | None = None
    ) -> Finding:
        value = Value(sample.dtype, sample.shape)
        finding = Finding(
            _as_op(sample, place), cause, detail, position=sample.position, value=value, slot=sample.name
        )
        finding.headline = f"{headline} at step {sample.step}"
        finding.micro_batch = sample.micro_batch
        return finding

    def _keep_earliest_finding(self, finding: Finding) -> None:
        """Keep the earliest blow-up of each cause, and the earliest other fault of each parameter."""
        tensor = "" if finding.cause in _BLOW_UP_CAUSES else finding.op.name
        self._findings.blame_earliest(finding, key=(finding.cause, tensor))

    def check_values(self, sample: TensorSample, *, skippable: bool = False) -> None:
        """Raise an alarm if the tensor has NaN, infinity or a huge element.

        ``skippable`` says that a loss scaler may throw this gradient away, so that the alarm has to wait.
        """
        stats = sample.stats
        nonfinite = stats.nans if sample.kind == "collective" else not stats.finite
        huge = stats.peak > self._huge_limit and sample.kind != "collective"
        if not (nonfinite or huge) or self.ignores(sample):
            return
        name = f"{sample.name}.grad" if "gradient" in sample.kind else sample.name
        tensor = f"{name} {Value(sample.dtype, sample.shape).describe()}"
        if nonfinite:
            counts = (f"{n} {what}" for n, what in ((stats.nans, "NaN"), (stats.infinities, "inf")) if n)
            headline = "has the first NaN or infinity"
            detail = f"{tensor} has {' and '.join(counts)}"
        else:
            headline = "is the first to be huge"
            detail = f"{tensor} reaches {stats.peak:.1e}, and the limit is {self._huge_limit:.1e}"
        finding = self._make_finding(
            sample, "non-finite" if nonfinite else "huge", f"{_describe_tensor(sample)} {headline}", detail
        )
        same_step = [earlier for (step, _), earlier in self._overflows.items() if step == sample.step]
        if not skippable or sample.kind not in _BACKWARD_KINDS:
            # If an optimizer takes this gradient, the step's earlier overflow was not skipped after all.
            self._keep_earliest_finding(same_step[0] if same_step and sample.kind == "gradient" else finding)
        elif not same_step or sample.kind.endswith("_gradient"):
            self._overflows.setdefault((sample.step, sample.micro_batch), finding)

    @property
    def overflowing(self) -> bool:
        """Whether gradients have overflowed since the last update."""
        return bool(self._overflows)

    def check_growth(self, samples: Sequence[TensorSample]) -> None:
        """Raise an alarm for each jump among the tensors of one whole pass or update."""
        if all(sample.stats.finite for sample in samples):
            for jump in self._jumps.judge([sample for sample in samples if not self.ignores(sample)]):
                self._blame_jump(jump)

    def _blame_jump(self, jump: Jump) -> None:
        """Raise the alarm for a jump, with the tensor's size before and after."""
        sample = jump.sample
        size = jump.sample.stats.rms
        detail = f"its root mean square is {size:.1e}, after at most {jump.usual:.1e} in the steps before"
        if jump.followers == 1:
            detail += "; 1 later tensor follows"
        elif jump.followers > 1:
            detail += f"; {jump.followers} later tensors follow"
        self._keep_earliest_finding(
            self._make_finding(
                sample, "jump", f"{_describe_tensor(sample)} jumps {size / jump.usual:,.0f}-fold", detail
            )
        )

    def note_update(self) -> None:
        """Note that an optimizer takes its gradients, which ends a series of skipped steps."""
        self._judge_skipped_steps()
        self._overflows = {}
        self._has_updated = True

    def _judge_skipped_steps(self, *, final: bool = False) -> None:
        """Raise an alarm if too many steps have overflowed since the last update. ``final`` ends the run."""
        steps = len({step for step, _ in self._overflows})
        self.skipped_steps += steps
        # Skips that the framework does not announce look like the micro-batches of a step that never ends.
        count = len(self._overflows) if final and steps == 1 else steps
        if self._has_updated:
            limit = _SKIPS_LATER
        elif final:
            limit = 1
        else:
            limit = _SKIPS_AT_START
        if count >= limit:
            first = next(iter(self._overflows.values()))
            if count > 1:
                first.detail += f"; {count} backward passes in a row led to no update"
            self._keep_earliest_finding(first)

    def blame_parameter(
        self, gradient: TensorSample, cause: Cause, headline: str, detail: str, location: str = ""
    ) -> None:
        """Raise an alarm about the parameter that has this gradient, unless a rule ignores it."""
        place = structs.replace(gradient.place, location=location or gradient.place.location)
        if cause == "stuck":
            place = structs.replace(place, name=gradient.name, op="state")
        if not self.ignores(gradient, place):
            finding = self._make_finding(gradient, cause, f"{gradient.name} {headline}", detail, place)
            finding.micro_batch = None
            self._keep_earliest_finding(finding)

    def blame_stall(self, stall: Stall, location: str) -> None:
        verb = "stops moving" if stall.moved_before else "never moves"
        how = "changed it by weight decay alone" if stall.decays else "left it as it was"
        noun = "updates" if stall.updates > 1 else "update"
        detail = f"{stall.updates} {noun} {how}; {SUSPECT_OPTIMIZER}"
        self.blame_parameter(stall.sample, "stuck", f"{verb}, though it gets a gradient", detail, location)

    def verdict(self, samples: Sequence[TensorSample]) -> Verdict:
        """End the run, and return its faults in order, with a row for each tensor."""
        self._judge_skipped_steps(final=True)
        self._findings.sort_by_position()
        self._withdraw_later_blow_ups()
        steps_with_micro_batches = {
            sample.step for sample in samples if sample.micro_batch and sample.kind == "micro_gradient"
        }
        for finding in self._findings.faults:
            if finding.op.scope.step not in steps_with_micro_batches:
                finding.micro_batch = None
        self._add_rows(samples)
        return self._findings.verdict

    def _withdraw_later_blow_ups(self) -> None:
        """Take back whatever blows up after the first fault, since that fault may have caused it."""
        findings = self._findings.faults
        later = [finding for finding in findings[1:] if finding.cause in _BLOW_UP_CAUSES]
        self._findings.withdraw(later)
        for finding in later:
            if finding.cause == "non-finite":
                findings[0].detail += f"; NaN or infinity follows at step {finding.op.scope.step}"

    def _add_rows(self, samples: Sequence[TensorSample]) -> None:
        """Add one row for each tensor. It shows the faulty sample if there is one, and else the last."""
        faulty = {finding.position: finding for finding in self._findings.faults}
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
            op = fault.op if fault else _as_op(sample)
            value = Value(sample.dtype, sample.shape)
            self._findings.rows.append(Row(op, sample.kind, value, status=status, calls=counts[key]))
