"""The verdict on two checkpoints: a row for each tensor, and the faults with the gravest first."""

from __future__ import annotations

import math
from collections.abc import Callable

from pytest_msprobe.judge.codes import Cause, Status
from pytest_msprobe.judge.error_map import error_map
from pytest_msprobe.judge.findings import Findings
from pytest_msprobe.judge.rules import Rule, RuleBook
from pytest_msprobe.judge.verdict import Finding, Row, Verdict
from pytest_msprobe.tools.checkpoints import names
from pytest_msprobe.tools.checkpoints.contents import Checkpoint, Tensor, concatenate, first_rows, reshaped
from pytest_msprobe.tools.checkpoints.values import TensorComparison, coarser, weigh
from pytest_msprobe.trace.dtypes import FLOATS
from pytest_msprobe.trace.fingerprint import flatten
from pytest_msprobe.trace.records import Op, Scope, Value

_CAUSES = ("non-finite", "parallelism", "structure", "parameters")  # the gravest first
_HEADS = ("lm_head.weight", "output_layer.weight")
_EMBEDDINGS = ("embed", "wte", "shared")
_LISTED = 3


class CheckpointJudge:
    """Compares two checkpoints tensor by tensor. Each tensor that differs is a fault of its own."""

    def __init__(self, target: Checkpoint, bench: Checkpoint, rules: RuleBook) -> None:
        self._target = target
        self._bench = bench
        self._rules = rules
        self._pairs = names.pair_names(target, bench)
        self._findings = Findings()
        self._remarks: dict[str, list[str]] = {}  # the tensors that each is made of
        self._evidence: dict[int, tuple[Tensor, Tensor, str]] = {}  # by a finding's position
        self._layouts = {id(side): _layouts(side) for side in (target, bench)}

    def run(self, advance: Callable[[int], None]) -> Verdict:
        """``advance`` is told of each tensor of either side."""
        ours = set(self._pairs)
        theirs = set(self._pairs.values())
        for name in self._target.tensors:
            if name in ours:
                self._pair(name, self._pairs[name])
            else:
                self._alone(name, self._target, self._bench, ours)
            advance(1 + (name in ours))
        for name in self._bench.tensors:
            if name not in theirs:
                self._alone(name, self._bench, self._target, theirs)
                advance(1)
        self._rank_findings()
        self._findings.notes += dict.fromkeys([*self._notes(), *self._target.notes, *self._bench.notes])
        return self._findings.verdict

    def _pair(self, name: str, other: str) -> None:
        ours = self._target.tensors[name]
        theirs = self._bench.tensors[other]
        op = _op(name, ours)
        rule = self._rule(op, _op(other, theirs), coarser(ours, theirs))
        if self._set_aside(op, ours, rule):
            return
        if ours.layout != theirs.layout:
            self._skip(op, ours, "optimizer state that is divided in another way")
            return
        if name != other:
            self._remark("paired under another name", f"{name} with {other}")
        if _both_split(ours, theirs):
            ours = _by_rank(ours)
            theirs = _by_rank(theirs)
        if not (self._copies_agree(op, ours, rule) and self._copies_agree(op, theirs, rule)):
            return
        ours, theirs = self._fitted(name, ours, theirs)
        if ours.shape != theirs.shape or _kind(ours) != _kind(theirs):
            self._findings.rows.append(Row(op, "", ours.form, status="failed"))
            self._other_form(op, ours, theirs)
        else:
            self._compare(op, ours, theirs, rule)

    def _rule(self, op: Op, other: Op, dtype: str) -> Rule | None:
        """A rule may use either side's name."""
        found = filter(None, (self._rules.for_op(one, dtype) for one in (op, other)))
        return max(found, key=self._rules.rules.index, default=None)

    def _compare(self, op: Op, ours: Tensor, theirs: Tensor, rule: Rule | None) -> None:
        found = weigh(ours, theirs, rule)
        self._add_row(op, found)
        if found.difference.mismatch == "dtype":
            self._other_form(op, ours, theirs)
        elif not found.ruling.passed:
            holes = found.difference.mismatch == "non-finite"
            detail = (
                f"it has {_holes(found.value)}, and the bench has {_holes(found.golden)}" if holes else ""
            )
            what = "differs in NaN or infinity" if holes else "has other values"
            self._fault(op, "non-finite" if holes else "parameters", what, detail, found)
            self._evidence[len(self._findings.rows)] = ours, theirs, "the bench"
        elif ours.dtype != theirs.dtype:
            self._remark(f"{ours.dtype} where the bench has {theirs.dtype}", op.name)
        elif not found.difference.identical:
            self._remark("not equal, but within the limit", op.name)
        summary = found.value.summary
        if found.ruling.passed and summary and summary.nonfinite and summary.nonfinite.nan:
            self._remark("NaN in the same places on both sides", op.name)

    def _other_form(self, op: Op, ours: Tensor, theirs: Tensor) -> None:
        what = "dtype" if ours.shape == theirs.shape else "shape"
        detail = f"{ours.form.describe()}, where the bench has {theirs.form.describe()}"
        self._fault(op, "structure", f"has another {what}", detail).value = ours.form

    def _copies_agree(self, op: Op, tensor: Tensor, rule: Rule | None) -> bool:
        for copy in tensor.copies:
            found = weigh(copy, tensor, rule) if copy.form == tensor.form else None
            if found and found.ruling.passed:
                continue
            op = _op(op.name, copy)
            if found:
                self._add_row(op, found)
                self._evidence[len(self._findings.rows)] = copy, tensor, "the first copy"
            else:
                self._findings.rows.append(Row(op, "", copy.form, status="failed"))
            doubt = "; or the layer is split in a way that is not known here" * tensor.may_be_split
            detail = f"it is not as in {tensor.file}{doubt}"
            self._fault(op, "parallelism", "has copies that disagree within one checkpoint", detail, found)
            return False
        return True

    def _fitted(self, name: str, ours: Tensor, theirs: Tensor) -> tuple[Tensor, Tensor]:
        """Without the differences in shape that are only a framework's habit."""
        if (rows := _words(ours, theirs)) is not None and rows < max(ours.shape[0], theirs.shape[0]):
            self._remark(f"padding of the vocabulary, from row {rows:,} on, is not compared", name)
            return first_rows(ours, rows), first_rows(theirs, rows)
        squeezed = [[size for size in side.shape if size != 1] for side in (ours, theirs)]
        if self._target.mindspore != self._bench.mindspore and squeezed[0] == squeezed[1]:
            return ours, reshaped(theirs, ours.shape)  # as in Conv1d
        return ours, theirs

    def _alone(self, name: str, side: Checkpoint, other: Checkpoint, paired: set[str]) -> None:
        tensor = side.tensors[name]
        op = _op(name, tensor)
        if self._set_aside(op, tensor, self._rules.for_op(op, tensor.dtype)):
            return
        if names.is_training_state(name) and tensor.layout not in (layouts := self._layouts[id(other)]):
            why = "is divided in another way" if layouts else f"only {side.shown} has"
            self._skip(op, tensor, f"optimizer state that {why}")
        elif names.is_training_state(name) and side.mindspore != other.mindspore:
            self._skip(op, tensor, "optimizer state, which the frameworks keep in different ways")
        elif other.mindspore and name.endswith("num_batches_tracked"):
            self._skip(op, tensor, "counters that MindSpore does not keep")
        elif twin := _twin(name, side, paired):
            self._skip(op, tensor, f"tied to {twin}, and not repeated in {other.shown}")
        else:
            self._findings.rows.append(
                Row(op, "", tensor.form, status="failed" if side is self._target else "missing")
            )
            what = f"is only in {side.shown}" if side is self._target else f"is missing from {other.shown}"
            self._fault(op, "structure", what, f"{other.shown} has no such tensor").value = tensor.form

    def _set_aside(self, op: Op, tensor: Tensor, rule: Rule | None) -> bool:
        if rule and rule.ignores:
            self._findings.rows.append(Row(op, "", tensor.form, status="ignored"))
            self._remark(f"ignored by {rule.source}", op.name)
        elif names.is_generator_state(op.name) and tensor.dtype not in FLOATS:
            self._skip(op, tensor, "the state of random generators")
        elif "_extra_state" in op.name and (self._target.megatron or self._bench.megatron):
            self._skip(op, tensor, "Transformer Engine's _extra_state")
        else:
            return False
        return True

    def _skip(self, op: Op, tensor: Tensor, why: str) -> None:
        self._findings.rows.append(Row(op, "", tensor.form, status="not compared"))
        self._remark(f"not compared: {why}", op.name)

    def _remark(self, text: str, name: str) -> None:
        self._remarks.setdefault(text, []).append(name)

    def _add_row(self, op: Op, found: TensorComparison) -> None:
        status: Status = "passed" if found.ruling.passed else "failed"
        self._findings.rows.append(
            Row(op, "", found.value, status=status, difference=found.difference, ruling=found.ruling)
        )

    def _fault(
        self, op: Op, cause: Cause, what: str, detail: str, found: TensorComparison | None = None
    ) -> Finding:
        """Of the latest row."""
        finding = Finding(op, cause, detail, position=len(self._findings.rows), headline=f"{op.name} {what}")
        if found:
            finding.value = found.value
            finding.ruling = found.ruling
        self._findings.blame(finding)
        return finding

    def _rank_findings(self) -> None:
        def gravity(finding: Finding) -> tuple[bool, int, float]:
            difference = self._findings.rows[finding.position - 1].difference
            error = difference.error if difference else math.inf
            return names.is_training_state(finding.op.name), _CAUSES.index(finding.cause), -error

        self._findings.faults.sort(key=gravity)
        for finding in self._findings.faults[:1]:
            if evidence := self._evidence.get(finding.position):
                ours, theirs, against = evidence
                finding.error_map = error_map(
                    flatten(ours.read()), flatten(theirs.read()), ours.shape, against
                )

    def _notes(self) -> list[str]:
        remarks = dict(self._remarks)
        ours = self._target.numbers
        theirs = self._bench.numbers
        shared = [key for key in ours if key in theirs and not names.is_generator_state(key)]
        # Only numbers: the text in a checkpoint can hold paths and keys.
        if changed := [
            f"{k} {ours[k]} against {theirs[k]}" for k in shared if str(ours[k]) != str(theirs[k])
        ]:
            remarks["numbers outside tensors differ, which is no fault"] = changed
        return [f"{text} ({_some(listed)})" for text, listed in remarks.items()]


def _layouts(side: Checkpoint) -> set[str]:
    """Those of its optimizer's state. A count of steps or epochs alone is none."""
    state = (tensor for name, tensor in side.tensors.items() if names.is_training_state(name))
    return {tensor.layout for tensor in state if math.prod(tensor.shape) > 1}


def _op(name: str, tensor: Tensor) -> Op:
    return Op(name, name, Scope(name.rpartition(".")[0]), "state", location=tensor.file)


def _some(listed: list[str]) -> str:
    shown = listed[: 1 if len(listed) > _LISTED else _LISTED]
    return ", ".join(shown) + f" and {len(listed) - len(shown):,} more" * (len(shown) < len(listed))


def _kind(tensor: Tensor) -> tuple[bool, bool]:
    return tensor.dtype in FLOATS, tensor.dtype.startswith("complex")


def _holes(value: Value) -> str:
    counts = value.summary.nonfinite[:3] if value.summary and value.summary.nonfinite else ()
    found = [f"{n:,} {kind}" for n, kind in zip(counts, ("NaN", "+inf", "-inf"), strict=False) if n]
    return " and ".join(found) or "none"


def _both_split(ours: Tensor, theirs: Tensor) -> bool:
    alike = all(copy.form == side.form for side in (ours, theirs) for copy in side.copies)
    return ours.may_be_split and theirs.may_be_split and len(ours.copies) == len(theirs.copies) and alike


def _by_rank(tensor: Tensor) -> Tensor:
    """However it is split, the same ranks must hold the same."""
    return concatenate([reshaped(part, (1, *tensor.shape)) for part in (tensor, *tensor.copies)], 0)


def _words(ours: Tensor, theirs: Tensor) -> int | None:
    """The rows to compare, if padding explains the others."""
    if not (ours.vocabulary_rows or theirs.vocabulary_rows) or not (ours.shape and theirs.shape):
        return None
    if ours.shape[1:] != theirs.shape[1:]:
        return None
    if ours.vocabulary_rows and theirs.vocabulary_rows:
        rows = min(ours.vocabulary_rows[1], theirs.vocabulary_rows[1])
        return rows if rows >= max(ours.vocabulary_rows[0], theirs.vocabulary_rows[0]) else None
    padded, plain = (ours, theirs) if ours.vocabulary_rows else (theirs, ours)
    return (
        plain.shape[0]
        if padded.vocabulary_rows and padded.vocabulary_rows[0] <= plain.shape[0] <= padded.shape[0]
        else None
    )


def _twin(name: str, side: Checkpoint, paired: set[str]) -> str:
    """A tensor that is compared, and that this one is tied to. Only torch's own files record ties."""
    tensor = side.tensors[name]
    is_head = name.endswith(_HEADS)
    if tensor.memory is None and not is_head:
        return ""
    for other, candidate in side.tensors.items():
        if other not in paired or candidate.shape != tensor.shape:
            continue
        if tensor.memory is not None and candidate.memory == tensor.memory:
            return other
        could_be = is_head and candidate.dtype == tensor.dtype and any(word in other for word in _EMBEDDINGS)
        if could_be and all(weigh(t, candidate, None).difference.identical for t in (tensor, *tensor.copies)):
            return other
    return ""
