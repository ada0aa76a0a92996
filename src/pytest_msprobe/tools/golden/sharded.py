"""Judge the parameters and gradients of a run on many ranks against the golden of a single process.

The two runs have no ops in common, so no error is traced: each gradient is held to the ceiling of its dtype.
docs/internals/tolerances-training.md lists the limits. The factors below are margins that were chosen for the
case that each comment gives. tests/tools/golden/test_sharded.py holds those cases.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple, get_args

import numpy as np

from pytest_msprobe.errors import MsprobeError
from pytest_msprobe.judge import limits
from pytest_msprobe.judge.codes import Cause, Status
from pytest_msprobe.judge.findings import Findings, rule_on_summaries
from pytest_msprobe.judge.limits import Ruling
from pytest_msprobe.judge.measure import Difference
from pytest_msprobe.judge.rules import RuleBook
from pytest_msprobe.judge.verdict import Finding, Row, Verdict
from pytest_msprobe.tools.golden import whole_tensors
from pytest_msprobe.tools.golden.whole_tensors import Copies, TensorKey
from pytest_msprobe.trace.dtypes import EPS32, eps_of
from pytest_msprobe.trace.fingerprint import estimate_norm
from pytest_msprobe.trace.history import norm_of, sketch_of, summary_of
from pytest_msprobe.trace.records import Op, Scope, Trace, Value
from pytest_msprobe.trace.shards import Role, ShardSummary

# A gradient that should be zero, as that of a bias before a normalisation, is what rounding leaves when large
# terms cancel. Its elements may be this many epsilons of those of the step's largest gradient.
GRADIENT_NOISE_EPSILONS = 64
# A gradient that is within this many times that noise is mostly noise, and so is Adam's update from it.
_MOSTLY_NOISE = 4
# Adam turns a gradient's noise into full steps, so a parameter may be off by this share of its path so far.
_PATH_SHARE = 0.25
# A gradient that is the golden's times a factor fails if that is further than this from 1. A half type's
# ceiling would pass a mean in place of a sum over two ranks, but rounding hardly scales a whole tensor.
_MOST_SCALING = 0.1
# The factor explains a gradient's error if it leaves less than this share, which is a half type's rounding.
_UNEXPLAINED_SHARE = 1 / 3
# Under DTensor each replica may compute its own gradient with several ops, and not get it from one
# all-reduce. Replicas may then differ by this many times the rounding of one op.
_OWN_REPLICA_ROUNDINGS = 4
# Another rank's copy counts as wrong too if it has this share of the worst one's error. Then no single rank
# is named, even if only the worst has crossed the limit.
_ALSO_WRONG_SHARE = 1 / 4
# A factor within this relative distance of a whole number is taken for a number of ranks, in a hint.
_WHOLE_FACTOR_MARGIN = 0.02


class _Failure(NamedTuple):
    """A failed ruling, and what the report says about it."""

    ruling: Ruling
    detail: str


class WholeTensorJudge:
    """Judges the ranks' reassembled parameters and gradients against a single process's golden."""

    def __init__(
        self, golden: Trace, shards_by_rank: Mapping[int, Sequence[ShardSummary]], rules: RuleBook
    ) -> None:
        self._expected = whole_tensors.from_golden(golden)
        self._actual = whole_tensors.from_shards(shards_by_rank)
        if not all(self._actual.values()):
            raise MsprobeError(
                "With the golden of a single process, ranks= must name every rank that has a shard."
            )
        self._rules = rules
        self._steps_skipped = bool(golden.options.get("steps"))
        self._is_sharded = any(shard.sharers for shards in shards_by_rank.values() for shard in shards)
        self._backward_eps = max(
            (limits.eps_behind(op, golden) for op in golden.ops if op.forward is not None), default=0.0
        )
        # By module, the location of its first op.
        self._locations = {op.scope.module: op.location for op in reversed(golden.ops) if op.scope.module}
        self._largest_gradient_rms: dict[int, float] = defaultdict(float)  # by step
        for key, value in self._expected.items():
            if key.role == "gradient":
                rms = norm_of(value) / math.sqrt(value.size or 1)
                self._largest_gradient_rms[key.step] = max(self._largest_gradient_rms[key.step], rms)
        self._last_values: dict[str, Value] = {}  # each parameter's latest value in the golden
        self._path_lengths: dict[str, float] = defaultdict(float)  # the sum of the norms of its updates
        self._has_noise_gradient: set[str] = set()
        self._findings = Findings()
        self.rank: int | None = None  # the rank that has the first fault, unless several have it

    def judge(self) -> Verdict:
        """Judge every tensor that either side has, step by step."""
        for position, key in enumerate(self._keys_in_order()):
            golden = self._expected.get(key)
            if golden is None and key.role == "parameter":  # The golden's step has not changed it.
                golden = self._last_values.get(key.name)
            copies = self._actual.get(key)
            if golden is not None and copies:
                self._compare(key, golden, copies, position)
            else:
                self._judge_one_sided(key, golden, copies, position)
        return self._findings.verdict

    def _keys_in_order(self) -> list[TensorKey]:
        """Return the tensors to judge, by step and then by role."""
        keys = [
            key
            for key in {**self._expected, **self._actual}
            if key.role != "initial" or not self._steps_skipped
        ]
        return sorted(keys, key=lambda key: (key.step, get_args(Role).index(key.role)))

    def _op_for(self, key: TensorKey) -> Op:
        """Make the op that stands for a tensor in the report, and in the user's rules."""
        scope = Scope(key.name.rpartition(".")[0], step=key.step)
        location = self._locations.get(scope.module, "")
        if key.role == "gradient":
            return Op(f"{key.name}.grad", "grad", scope, kind="gradient", phase="backward", location=location)
        return Op(key.name, "state", scope, kind="state", location=location)

    def _judge_one_sided(
        self, key: TensorKey, golden: Value | None, copies: Copies | None, position: int
    ) -> None:
        """Judge a tensor that only one side has. A gradient of zeros counts as none."""
        if key.role == "initial":
            # The ranks meet a model that was not passed to the check only when it runs.
            if golden:
                self._last_values[key.name] = golden
        elif golden:
            self._blame_unless_downstream(
                Finding(self._op_for(key), "structure", "this run has none", position=position)
            )
        elif key.role == "gradient" and copies and any(any(copy.sketch) for copy in copies.values()):
            self._blame_unless_downstream(
                Finding(self._op_for(key), "structure", "the golden has none", position=position)
            )

    def _compare(self, key: TensorKey, golden: Value, copies: Copies, position: int) -> None:
        """Judge the copy that is furthest from the golden: add its row, and a finding if it is at fault."""
        op = self._op_for(key)
        allowed, reason = self._advance_limit(key, golden)
        scale = norm_of(golden) or 1.0
        differences = {ranks: _estimate_difference(copy, golden, scale) for ranks, copy in copies.items()}
        worst_ranks = max(differences, key=lambda ranks: differences[ranks].error)
        difference = differences[worst_ranks]
        worst = copies[worst_ranks]
        ruling = Ruling(
            passed=difference.distance <= allowed, error=difference.error, limit=allowed / scale, rule=reason
        )
        status: Status = "passed"
        detail = ""
        rule = self._rules.for_op(op, golden.dtype)
        if rule and rule.ignores:
            status = "ignored"
        elif rule:
            ruling = rule_on_summaries(rule, difference, golden)
        elif not difference.mismatch:
            failure = self._check_replicas(key, golden, copies) or self._check_scaling(key, golden, worst)
            if failure:
                ruling, detail = failure
            elif not ruling.passed and key.role == "parameter" and key.name in self._has_noise_gradient:
                status = "not compared"
        value = Value(worst.dtype, worst.shape)
        if status == "passed" and not ruling.passed:
            cause, detail = _cause_and_detail(key.role, golden, worst, detail)
            finding = Finding(op, cause, detail, position=position, value=value, ruling=ruling, golden=golden)
            also_wrong = min(allowed, _ALSO_WRONG_SHARE * difference.distance)
            are_all_wrong = all(other.distance > also_wrong for other in differences.values())
            is_one_rank = len(worst_ranks) == 1 and not are_all_wrong
            status = self._blame_unless_downstream(finding, worst_ranks[0] if is_one_rank else None)
        self._findings.rows.append(
            Row(op, key.role, value, status=status, difference=difference, ruling=ruling)
        )

    def _advance_limit(self, key: TensorKey, golden: Value) -> tuple[float, str]:
        """Return the allowed absolute L2 error and its reason, and note the tensor for later limits."""
        ceiling = limits.output_drift_ceiling(self._eps(golden))
        size = norm_of(golden)
        if key.role == "gradient":
            noise = self._gradient_noise(key.step, golden)
            if size <= _MOSTLY_NOISE * noise:
                self._has_noise_gradient.add(key.name)
            return ceiling * size + noise, "the ceiling for gradients of differing runs"
        before = self._last_values.get(key.name)
        self._last_values[key.name] = golden
        rounding = limits.for_inputs(golden.dtype) * size
        if key.role == "initial":
            return rounding, "the rounding of inputs and weights"
        if before is None or self._steps_skipped:
            return ceiling * size, "the ceiling for parameters of differing runs"
        self._path_lengths[key.name] += estimate_norm(sketch_of(golden) - sketch_of(before))
        return rounding + _PATH_SHARE * self._path_lengths[key.name], "a quarter of its updates so far"

    def _eps(self, golden: Value) -> float:
        """Return the coarsest machine epsilon behind a tensor: its own, or that of the backward pass."""
        return max(self._backward_eps, eps_of(golden.dtype))

    def _gradient_noise(self, step: int, golden: Value) -> float:
        """Return the norm that rounding alone can give a gradient of this size."""
        eps = min(self._eps(golden), EPS32)
        return GRADIENT_NOISE_EPSILONS * eps * self._largest_gradient_rms[step] * math.sqrt(golden.size)

    def _check_replicas(self, key: TensorKey, golden: Value, copies: Copies) -> _Failure | None:
        """Fail a tensor whose copies differ from each other. An all-reduce gives each the same bits."""
        first, *others = (np.array(copy.sketch) for copy in copies.values())
        distance = max((estimate_norm(other - first) for other in others), default=0.0)
        size = estimate_norm(first) or 1.0
        allowed = limits.rounding_error_limit(self._eps(golden)) * size
        if self._is_sharded and key.role == "gradient":
            allowed = _OWN_REPLICA_ROUNDINGS * allowed + self._gradient_noise(key.step, golden)
        elif self._is_sharded and key.role == "parameter":
            allowed = _OWN_REPLICA_ROUNDINGS * allowed + _PATH_SHARE * self._path_lengths[key.name]
        if distance <= allowed:
            return None
        ruling = Ruling(
            passed=False, error=distance / size, limit=allowed / size, rule="rounding, between replicas"
        )
        return _Failure(ruling, "the ranks' copies differ from each other, as they do without an all-reduce")

    def _check_scaling(self, key: TensorKey, golden: Value, copy: ShardSummary) -> _Failure | None:
        """Fail a gradient that is a multiple of the golden's. That shows even where rounding is as large."""
        if key.role != "gradient":
            return None
        ours = np.array(copy.sketch)
        theirs = sketch_of(golden)
        factor = float(ours @ theirs / (theirs @ theirs or 1.0))
        distance = estimate_norm(ours - theirs)
        is_scaled = factor > 0 and abs(factor - 1) > _MOST_SCALING
        is_explained = estimate_norm(ours - factor * theirs) < _UNEXPLAINED_SHARE * distance
        if not (is_scaled and is_explained) or distance <= self._gradient_noise(key.step, golden):
            return None
        detail = f"it is {factor:.3g} times the golden"
        ratio = max(factor, 1 / factor)
        if round(ratio) >= 2 and abs(ratio / round(ratio) - 1) < _WHOLE_FACTOR_MARGIN:
            mistake = "a sum in place of a mean" if factor > 1 else "a mean in place of a sum"
            detail += f", as with {mistake}"
        reason = "the most that rounding scales a gradient"
        return _Failure(Ruling(passed=False, error=abs(factor - 1), limit=_MOST_SCALING, rule=reason), detail)

    def _blame_unless_downstream(self, finding: Finding, rank: int | None = None) -> Status:
        """Record a fault if it is of the first one's kind and step. Otherwise it is downstream."""
        if not self._findings.faults:
            self.rank = rank
        return self._findings.blame_if_like_first(finding, lambda f: (f.op.kind, f.op.scope.step))


def _cause_and_detail(role: Role, golden: Value, copy: ShardSummary, known_detail: str) -> tuple[Cause, str]:
    """Return the cause and the detail of a finding."""
    if copy.shape != golden.shape:
        return "structure", "only a DTensor says where its piece lies in the whole"
    if role == "initial":
        return "parameters", "it differs before the first step"
    if copy.nonfinite:
        return "parallelism", "it holds NaN or infinity; record a golden on the ranks to find the op"
    return "parallelism", known_detail or "the ranks agree with each other, but not with the single process"


def _estimate_difference(copy: ShardSummary, golden: Value, scale: float) -> Difference:
    """Estimate how far one whole copy is from the golden's tensor."""
    if copy.shape != golden.shape:
        return Difference(math.inf, math.inf, scale, mismatch="shape")
    if bool(copy.nonfinite) != bool(summary_of(golden).nonfinite):
        return Difference(math.inf, math.inf, scale, mismatch="non-finite")
    distance = estimate_norm(np.array(copy.sketch) - sketch_of(golden))
    return Difference(distance / scale, distance, scale, identical=not distance)
