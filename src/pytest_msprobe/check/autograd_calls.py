"""Check the calls that autograd makes on its own, each on its own inputs."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable

from msgspec.structs import replace

from pytest_msprobe.check.trial import Attempt, Trial
from pytest_msprobe.frameworks.autograd_calls import HiddenCall
from pytest_msprobe.frameworks.protocol import Baseline
from pytest_msprobe.judge.call.replay import NotRedone, Outcome
from pytest_msprobe.judge.limits import Ruling
from pytest_msprobe.judge.rules import Rule, RuleBook
from pytest_msprobe.judge.run.blame import WRONG_SUM
from pytest_msprobe.judge.verdict import Finding, Row, Verdict
from pytest_msprobe.trace.builder import Builder
from pytest_msprobe.trace.records import Op, Trace

_WAIT = 2  # ops: the one that sent the last term of a sum, and the one that takes it


class HiddenChecks:
    """Hands the first fault of each kernel to ``on_fault``. Its tensors are valid only during that call."""

    def __init__(
        self,
        builder: Builder,
        rules: RuleBook,
        baseline: Baseline,
        on_fault: Callable[[Finding], None],
        is_wanted: Callable[[], bool] = lambda: True,
    ) -> None:
        self._builder = builder
        self._rules = rules
        self._baseline = baseline
        self._on_fault = on_fault
        self.is_wanted = is_wanted
        self._faults: dict[str, Finding] = {}  # by kernel
        self._rows: list[Row] = []
        self._postponed: deque[tuple[int, Callable[[], None]]] = deque()  # each after the op at that index
        self._worst: dict[str, Outcome] = {}  # among the kernels of each backward op that is under way
        self._accounted: dict[str, Outcome] = {}

    def postpone(self, work: Callable[[], None]) -> None:
        self._postponed.append((self._builder.latest, work))

    def catch_up(self, *, wanted: bool) -> None:
        """Call it before each op is judged. A wrong sum may be why the run has just left its golden."""
        while self._postponed and (wanted or self._postponed[0][0] < self._builder.latest - _WAIT):
            work = self._postponed.popleft()[1]
            if wanted:
                work()

    def check(self, hidden: HiddenCall) -> None:
        owner = hidden.owner
        scope = replace(owner.scope, step=self._builder.step)
        op = Op(f"{owner.name}.backward", owner.op, scope, "op", "backward", owner.location)
        op.kernel = hidden.kernel
        op.device = owner.device
        try:
            attempt = self._attempt(op, hidden)
        except NotRedone as reason:
            self._remember(hidden, Outcome(None, f"of its kernel {hidden.op}: {reason}"))
            return
        if attempt.weak:
            self._remember(hidden, Outcome(None, f"its kernel {hidden.op} can only vouch for itself"))
        for slot, outcome in attempt.outcomes.items():
            if outcome.failed:
                self._blame(op, hidden, attempt, slot)
            elif outcome.ruling is not None:
                self._remember(hidden, outcome)

    def _attempt(self, op: Op, hidden: HiddenCall) -> Attempt:
        trace = Trace()
        own = replace(
            op,
            op=hidden.op,
            inputs={slot: trace.add(value) for slot, value in hidden.inputs.items()},
            outputs={slot: trace.add(value) for slot, value in hidden.outputs.items()},
        )
        rules = self._rules
        if hidden.kernel:  # a rule for the op holds for its kernels
            found = (rules.for_op(op, value.dtype) for value in hidden.outputs.values())
            if rule := next(filter(None, found), None):
                rules = RuleBook([Rule(rule.source, {}, rule.limits)], "")
        return hidden.call.aside(Trial(own, trace, hidden.call, self._baseline, rules).as_it_ran)

    def _remember(self, hidden: HiddenCall, outcome: Outcome) -> None:
        if hidden.kernel:
            known = self._worst.get(hidden.owner.name, outcome)
            self._worst[hidden.owner.name] = max(known, outcome, key=lambda o: (o.ruling is None, o.error))

    def _blame(self, op: Op, hidden: HiddenCall, attempt: Attempt, slot: str) -> None:
        if known := self._faults.get(hidden.kernel):
            known.count += 1
            return
        outcome = attempt.outcomes[slot]
        value = attempt.values[slot]
        finding = Finding(
            op, outcome.cause, outcome.detail, self._builder.latest, value, slot, outcome.ruling
        )
        finding.outcome = outcome
        finding.witness = attempt.call
        finding.is_wrong = True
        if not hidden.kernel:
            finding.detail = "; ".join(filter(None, (WRONG_SUM, outcome.detail)))
            finding.headline = f"add gives a wrong sum of gradients after {op.op} (backward)"
        self._faults[hidden.kernel] = finding
        self._rows.append(Row(op, slot, value, "failed", None, outcome.ruling))
        self._on_fault(finding)

    def account_for(self, owner: Op, gap: str) -> None:
        worst = self._worst.pop(owner.name, Outcome(Ruling(True, 0.0, 0.0, "the checks of its kernels")))
        self._accounted = {f"{owner.name}.backward": Outcome(None, gap) if gap else worst}

    def outcome_of(self, op: Op) -> Outcome | None:
        """What the kernels of a backward op came to, if it has just been checked by them."""
        accounted = self._accounted
        self._accounted = {}
        return next((outcome for name, outcome in accounted.items() if op.name.startswith(name)), None)

    def amend(self, verdict: Verdict) -> None:
        """Add the rows of the faults, and drop what a golden has inferred about the same sums."""
        own = self._faults.values()
        if not own:
            return
        verdict.rows.extend(self._rows)
        if "" in self._faults:
            verdict.findings[:] = [
                finding
                for finding in verdict.findings
                if finding.is_wrong
                or finding.detail != WRONG_SUM
                or finding.position < self._faults[""].position
            ]
