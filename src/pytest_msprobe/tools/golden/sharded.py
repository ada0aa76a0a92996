"""Judge the parameters and gradients of a run on many ranks against the golden of a single process.

The two runs have no ops in common, so no error is traced: each tensor is held to the ceiling of its dtype.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import get_args

import numpy as np
from msgspec.structs import replace

from pytest_msprobe.errors import MsprobeError
from pytest_msprobe.judge import limits
from pytest_msprobe.judge.codes import Cause, Status
from pytest_msprobe.judge.findings import Findings, rule_on_summaries
from pytest_msprobe.judge.limits import Ruling
from pytest_msprobe.judge.measure import Difference
from pytest_msprobe.judge.op_traits import Trait, traits_of
from pytest_msprobe.judge.rules import RuleBook
from pytest_msprobe.judge.verdict import Finding, Row, Verdict
from pytest_msprobe.trace.dtypes import EPS32, eps_of
from pytest_msprobe.trace.fingerprint import spread
from pytest_msprobe.trace.records import Array, Op, Scope, Trace, Value
from pytest_msprobe.trace.shards import Piece, Role, total_sketch
from pytest_msprobe.trace.slots import argument_slot, is_written_slot

Key = tuple[int, Role, str]  # with the step and the parameter's name
Copies = dict[tuple[int, ...], Piece]  # each whole copy, by the ranks that share it

UPDATE = 0.25  # Adam turns a gradient's noise into a step, so a parameter may be off by this much of its path
FACTOR = 0.1
NOISE = 64  # a gradient is noise up to this many epsilons of the largest one's elements


def expected(golden: Trace) -> dict[Key, Value]:
    """A gradient is taken as the optimizer saw it: after any clipping, and before any zeroing."""
    found: dict[Key, Value] = {}
    values = golden.values
    names = {
        index: value.name for index, value in enumerate(values) if value.name and value.origin != "buffer"
    }
    parameters = set(names.values())
    gradients: dict[int, Key] = {}
    latest: dict[str, int] = {}
    updated: set[tuple[int, str]] = set()
    for index, name in names.items():
        if values[index].origin == "parameter":
            found.setdefault((golden.first_step, "initial", name), values[index])
    for op in golden.ops:
        step, name = op.scope.step, op.name.partition("#")[0]
        for slot, index in op.outputs.items():
            old = op.inputs.get(argument_slot(slot)) if is_written_slot(slot) else None
            key = gradients.get(old) if old is not None and Trait.ZEROES not in traits_of(op.op) else None
            if op.kind == "gradient":
                name = name.removesuffix(".reduced").removesuffix(".grad")
                key = step, "gradient", name
            elif op.kind == "state" and not name.endswith(".grad.final"):
                if latest.get(name) != index:
                    found[step, "parameter", name] = values[index]
                    latest[name] = index
            elif old in names:
                names[index] = names[old]
                updated.add((step, names[old]))
            if key is not None and key[0] == step and (step, key[2]) not in updated:
                found[key] = values[index]
                gradients[index] = key
    buffers = {value.name for value in values if value.origin == "buffer"}
    return {
        key: value
        for key, value in found.items()
        if key[2] in parameters - buffers and value.summary and value.summary.sketch is not None
    }


def _assemble(pieces: Mapping[int, Sequence[Piece]]) -> dict[Key, Copies]:
    parts: dict[Key, dict[tuple[int, ...], list[Piece]]] = defaultdict(lambda: defaultdict(list))
    for rank, own in pieces.items():
        for piece in own:
            parts[piece.step, piece.role, piece.name][piece.sharers or (rank,)].append(piece)
    return {
        key: {
            ranks: replace(
                some[0],
                sketch=np.sum([piece.sketch for piece in some], axis=0).tolist(),
                nonfinite=sum(piece.nonfinite for piece in some),
            )
            for ranks, some in copies.items()
            if len(some) == len(ranks)
        }
        for key, copies in parts.items()
    }


class WholeTensorJudge:
    """Judges the ranks' reassembled parameters and gradients against a single process's golden."""

    def __init__(self, golden: Trace, pieces: Mapping[int, Sequence[Piece]], rules: RuleBook) -> None:
        self._expected = expected(golden)
        self._actual = _assemble(pieces)
        self._rules = rules
        self._steps_skipped = bool(golden.options.get("steps"))
        self._split = any(piece.sharers for own in pieces.values() for piece in own)
        if not all(self._actual.values()):
            raise MsprobeError(
                "With the golden of a single process, ranks= must name every rank that has a shard."
            )
        self._eps = max(
            (limits.eps_behind(op, golden) for op in golden.ops if op.forward is not None), default=0.0
        )
        self._locations = {op.scope.module: op.location for op in reversed(golden.ops) if op.scope.module}
        self._largest: dict[int, float] = defaultdict(
            float
        )  # the typical element of a step's largest gradient
        for (step, role, _), value in self._expected.items():
            if role == "gradient":
                self._largest[step] = max(self._largest[step], _norm(value) / math.sqrt(value.size or 1))
        self._before: dict[str, Value] = {}
        self._path: dict[str, float] = defaultdict(float)
        self._noisy: set[str] = set()
        self._findings = Findings()
        self.rank: int | None = None  # of the first finding, unless every rank has it

    def judge(self) -> Verdict:
        for position, key in enumerate(self._keys()):
            step, role, name = key
            golden = self._expected.get(key) or (self._before.get(name) if role == "parameter" else None)
            scope = Scope(name.rpartition(".")[0], step=step)
            op = Op(name, "state", scope, "state", location=self._locations.get(scope.module, ""))
            if role == "gradient":
                op = replace(op, name=f"{name}.grad", op="grad", kind="gradient", phase="backward")
            copies = self._actual.get(key)
            if golden is not None and copies:
                self._compare(key, op, golden, copies, position)
            elif role == "initial":  # a model that was not given is met only when it runs
                self._before |= {name: golden} if golden else {}
            elif role == "gradient" or copies is None:
                lacking = "this run has none" if golden else "the golden has none"
                if golden or any(any(piece.sketch) for piece in (copies or {}).values()):
                    self._blame(Finding(op, "structure", lacking, position=position), None)
        return self._findings.verdict

    def _keys(self) -> Iterator[Key]:
        order = {key: position for position, key in enumerate({**self._expected, **self._actual})}
        keys = sorted(order, key=lambda key: (key[0], get_args(Role).index(key[1]), order[key]))
        return (key for key in keys if key[1] != "initial" or not self._steps_skipped)

    def _allowance(self, key: Key, golden: Value) -> tuple[float, str]:
        """As a distance."""
        step, role, name = key
        eps = max(self._eps, eps_of(golden.dtype))
        size = _norm(golden)
        if role == "gradient":
            if size <= 4 * (noise := self._noise(step, golden)):
                self._noisy.add(name)
            return limits.ceiling(eps) * size + noise, "the ceiling for gradients of differing runs"
        before = self._before.get(name)
        self._before[name] = golden
        rounding = limits.external(golden.dtype) * size
        if role == "initial":
            return rounding, "the rounding of inputs and weights"
        if before is None or self._steps_skipped:
            return limits.ceiling(eps) * size, "the ceiling for parameters of differing runs"
        self._path[name] += spread(_sketch(golden) - _sketch(before))
        return rounding + UPDATE * self._path[name], "a quarter of its updates so far"

    def _compare(self, key: Key, op: Op, golden: Value, copies: Copies, position: int) -> None:
        allowed, why = self._allowance(key, golden)
        scale = _norm(golden) or 1.0
        rule = self._rules.for_op(op, golden.dtype)
        differences = {ranks: _difference(piece, golden, scale) for ranks, piece in copies.items()}
        ranks = max(differences, key=lambda some: differences[some].error)
        difference = differences[ranks]
        piece = copies[ranks]
        ruling = Ruling(
            passed=difference.distance <= allowed, error=difference.error, limit=allowed / scale, rule=why
        )
        status: Status = "passed"
        detail = ""
        if rule and rule.ignores:
            status = "ignored"
        elif rule:
            ruling = rule_on_summaries(rule, difference, golden)
        elif not difference.mismatch:
            ruling, detail = (
                self._apart(key, golden, copies) or self._scaled(key, golden, piece) or (ruling, "")
            )
            if not ruling.passed and not detail and key[1] == "parameter" and key[2] in self._noisy:
                status = "not compared"
        value = Value(piece.dtype, piece.shape)
        if status == "passed" and not ruling.passed:
            wrong = sum(
                other.distance > min(allowed, difference.distance / 4) for other in differences.values()
            )
            cause, detail = _explain(key[1], golden, piece, detail)
            finding = Finding(op, cause, detail, position=position, value=value, ruling=ruling, golden=golden)
            alone = len(ranks) == 1 and wrong < len(copies)
            status = self._blame(finding, ranks[0] if alone else None)
        self._findings.rows.append(
            Row(op, key[1], value, status=status, difference=difference, ruling=ruling)
        )

    def _noise(self, step: int, golden: Value) -> float:
        eps = min(max(self._eps, eps_of(golden.dtype)), EPS32)
        return NOISE * eps * self._largest[step] * math.sqrt(golden.size)

    def _apart(self, key: Key, golden: Value, copies: Copies) -> tuple[Ruling, str] | None:
        """An all-reduce gives every replica the same bits. Under DTensor each may compute its own."""
        first, *others = (np.array(piece.sketch) for piece in copies.values())
        distance = max((spread(other - first) for other in others), default=0.0)
        size = spread(first) or 1.0
        limit = limits.rounding(max(self._eps, eps_of(golden.dtype))) * size
        if self._split and key[1] != "initial":
            limit = 4 * limit + (
                self._noise(key[0], golden) if key[1] == "gradient" else UPDATE * self._path[key[2]]
            )
        if distance <= limit:
            return None
        detail = "the ranks' copies differ from each other, as they do without an all-reduce"
        return Ruling(
            passed=False, error=distance / size, limit=limit / size, rule="rounding, between replicas"
        ), detail

    def _scaled(self, key: Key, golden: Value, piece: Piece) -> tuple[Ruling, str] | None:
        """A factor stands out from rounding even where that is as large, as in the half types."""
        ours = np.array(piece.sketch)
        theirs = _sketch(golden)
        factor = float(ours @ theirs / (theirs @ theirs or 1.0))
        distance = spread(ours - theirs)
        plain = factor > 0 and abs(factor - 1) > FACTOR and spread(ours - factor * theirs) < distance / 3
        if key[1] != "gradient" or not plain or distance <= self._noise(key[0], golden):
            return None
        times = max(factor, 1 / factor)
        swapped = "a sum in place of a mean" if factor > 1 else "a mean in place of a sum"
        hint = f", as with {swapped}" if times > 1.5 and abs(times / round(times) - 1) < 0.02 else ""
        ruling = Ruling(
            passed=False, error=abs(factor - 1), limit=FACTOR, rule="the most that rounding scales a gradient"
        )
        return ruling, f"it is {factor:.3g} times the golden{hint}"

    def _blame(self, finding: Finding, rank: int | None) -> Status:
        """Record a fault if it is of the first one's kind and step. Otherwise it is downstream."""
        if not self._findings.faults:
            self.rank = rank
        return self._findings.blame_if_like_first(finding, lambda f: (f.op.kind, f.op.scope.step))


def _explain(role: Role, golden: Value, piece: Piece, known: str) -> tuple[Cause, str]:
    if piece.shape != golden.shape:
        return "structure", "only a DTensor says where its piece lies in the whole"
    if role == "initial":
        return "parameters", "it differs before the first step"
    if piece.nonfinite:
        return "parallelism", "it holds NaN or infinity; record a golden on the ranks to find the op"
    return "parallelism", known or "the ranks agree with each other, but not with the single process"


def _sketch(value: Value) -> Array:
    assert value.summary is not None
    return total_sketch(value.summary)


def _norm(value: Value) -> float:
    assert value.summary is not None
    return math.hypot(value.summary.norm, value.summary.masked.norm if value.summary.masked else 0.0)


def _difference(piece: Piece, golden: Value, scale: float) -> Difference:
    assert golden.summary is not None
    if piece.shape != golden.shape:
        return Difference(math.inf, math.inf, scale, mismatch="shape")
    if bool(piece.nonfinite) != bool(golden.summary.nonfinite):
        return Difference(math.inf, math.inf, scale, mismatch="non-finite")
    distance = spread(np.array(piece.sketch) - _sketch(golden))
    return Difference(distance / scale, distance, scale, identical=not distance)
