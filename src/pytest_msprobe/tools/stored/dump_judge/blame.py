"""Name the entry at fault. A tensor is traced back by its statistics, which a new shape leaves alone."""

from __future__ import annotations

from collections.abc import Container, Hashable
from functools import cached_property
from typing import Any

from msgspec import structs

from pytest_msprobe.judge import op_traits
from pytest_msprobe.judge.codes import Cause
from pytest_msprobe.judge.verdict import Finding, Row
from pytest_msprobe.tools.stored.dump_judge.measure import statistics_difference, statistics_of
from pytest_msprobe.tools.stored.dump_judge.pairing import EntryPairing, is_optional
from pytest_msprobe.tools.stored.stored_results import content_key
from pytest_msprobe.trace.dtypes import FLOATS
from pytest_msprobe.trace.records import Op, Trace, Value

_MOST_TRACED_OPS = 64  # how many uncompared ops a value is traced back through
_OTHER_ARGUMENTS = "the call is not the one in the golden"
_PARTLY_RECORDED = "the dump has only the last autograd node of each call"

Producers = dict[Hashable, list[int]]  # by ``content_key`` a value, the ops that give those numbers


class DumpCauseFinder:
    """Finds the entry of a dump that a difference comes from, and the cause."""

    def __init__(
        self,
        actual: Trace,
        golden: Trace,
        pairing: EntryPairing,
        judged: Container[int],
        *,
        cross_tool: bool,
        has_ops: bool,
    ) -> None:
        """``judged`` holds the indexes of the run's values that have been judged, and grows meanwhile."""
        self._actual = actual
        self._golden = golden
        self._pairing = pairing
        self._judged = judged
        self._cross_tool = cross_tool
        self._has_ops = has_ops

    @cached_property
    def _module_parameters(self) -> set[Hashable]:
        return {
            content_key(self._actual.values[value])
            for op in self._actual.ops
            if op.kind == "module"
            for slot, value in op.inputs.items()
            if slot.startswith("param")
        }

    @cached_property
    def _producers(self) -> Producers:
        return _find_producers(self._actual)

    @cached_property
    def _golden_producers(self) -> Producers:
        return _find_producers(self._golden)

    def is_weight(self, slot: str, value: Value) -> bool:
        """Whether the input in this slot is a parameter of the model."""
        if (
            value.name
            or slot.startswith("input.parameters.")
            or content_key(value) in self._module_parameters
        ):
            return True
        if self._module_parameters or not slot.startswith("input."):
            return False
        # Level L1 lists no parameters. There a weight is a later argument that needs a gradient, and that no
        # op has made. One with three dimensions is more likely a batch of sequences.
        argument = slot.removeprefix("input.")
        if argument in ("0", "input") or argument.startswith("grad") or len(value.shape) == 3:
            return False
        statistics = statistics_of(value)
        return bool(statistics and statistics.requires_grad) and content_key(value) not in self._producers

    def blame_call(self, index: int, row: Row, golden: Value) -> Finding:
        """Return the finding for an op whose inputs agree, and whose output in ``row`` does not."""
        changes = self._changed_arguments(index)
        cause: Cause
        if changes:
            cause = "arguments"
            detail = _OTHER_ARGUMENTS
        else:
            cause, detail = self._cause_of_output(index, row, golden)
        return Finding(
            row.op,
            cause,
            detail,
            position=index,
            value=row.value,
            slot=row.slot,
            changes=changes,
            golden=golden,
            input_error=row.input_error,
        )

    def _cause_of_output(self, index: int, row: Row, golden: Value) -> tuple[Cause, str]:
        """Return the cause and the detail for a wrong output of a call with the golden's arguments."""
        op = row.op
        difference = row.difference
        assert difference is not None
        if op.collective:
            return "communication", "what this rank put in agrees with the golden"
        if difference.mismatch == "non-finite":
            is_ours = row.value.summary and row.value.summary.nonfinite
            return ("non-finite" if is_ours else "kernel"), ""
        if _draws_random_numbers(op if op.forward is None else self._actual.ops[op.forward]):
            return "randomness", "it draws random numbers; seed both runs alike, or turn dropout off"
        if difference.mismatch == "bits" and (by_statistics := statistics_difference(row.value, golden)):
            if by_statistics.error:
                return "kernel", f"its statistics are {by_statistics.error:.1e} off"
            return "kernel", "its statistics agree, so elements have changed places or last bits"
        if difference.rough:
            producers = [
                producer
                for value in op.inputs.values()
                for producer in self._producers.get(content_key(self._actual.values[value]), ())
                if producer < index
            ]
            if producers:
                latest = self._actual.ops[max(producers)]
                return "kernel", f"or else {latest.name} misplaced elements, unseen by statistics"
        return "kernel", ""

    def _changed_arguments(self, index: int) -> dict[str, tuple[Any, Any]]:
        """Return the arguments in which an entry differs from its partner: the golden's, then the run's."""
        op = self._actual.ops[index]
        partner = self._golden.ops[self._pairing.partners[index]]
        if op.phase == "backward":
            return {}
        if self._cross_tool:
            pairs = _arguments_across_tools(op, partner)
        else:
            keys = sorted(op.arguments.keys() | partner.arguments.keys())
            keys += op.inputs.keys() ^ partner.inputs.keys()
            pairs = {key: (_argument_for_report(partner, key), _argument_for_report(op, key)) for key in keys}
        return {key: pair for key, pair in pairs.items() if pair[0] != pair[1] and "<object>" not in pair}

    def blame_value(self, index: int, slot: str, ours: int, theirs: int, *, is_weight: bool) -> Finding:
        """Return the finding for a value that is already wrong when the entry at ``index`` first lists it."""
        seen_at = self._actual.ops[index]
        value = self._actual.values[ours]
        golden = self._golden.values[theirs]
        if is_weight:
            finding = Finding(
                seen_at, "parameters", "a weight already differs before this runs", position=index
            )
        else:
            finding = (
                self._blame_uncompared_producer(index, value, golden)
                or self._blame_backward_op(index, slot)
                or self._blame_unrecorded_op(index, slot)
            )
        if finding.op.name != seen_at.name:
            finding.detail += f"; seen at {seen_at.name}"
        finding.value = value
        finding.golden = golden
        finding.slot = slot
        return finding

    def _blame_unrecorded_op(self, index: int, slot: str) -> Finding:
        """Blame the entry that lists a wrong value, since the dump does not show what made it."""
        op = self._actual.ops[index]
        if slot.startswith("input.") or op.kind == "save":
            what = "it differs" if op.kind == "save" else "an input already differs"
            detail = f"{what}, and no entry shows where it was made"
            previous = next((entry for entry in reversed(self._actual.ops[:index]) if entry.outputs), None)
            if previous is not None:
                detail += f"; the entry before is {previous.name}"
            return Finding(op, "inputs", detail, position=index)
        if changes := self._changed_arguments(index):
            return Finding(op, "arguments", _OTHER_ARGUMENTS, position=index, changes=changes)
        if op.kind == "gradient":  # it is reported under the class of its module
            op = structs.replace(op, op=self._actual.modules.get(op.scope.module, op.op))
        if self._has_ops:
            return Finding(op, "kernel", "an op that msprobe does not record", position=index)
        return Finding(op, "kernel", "one of its ops; level mix tells which", position=index)

    def _blame_uncompared_producer(self, index: int, value: Value, golden: Value) -> Finding | None:
        """Blame an op of either side that led to a wrong value and was not compared, if there is one."""
        ops = self._actual.ops
        pairing = self._pairing
        ours = self._trace_back(self._actual, self._producers, pairing.partners, index, value)
        if ours and ops[ours[-1]].phase == "backward":
            return Finding(ops[ours[-1]], "kernel", _PARTLY_RECORDED, position=ours[-1])
        if not self._has_ops:
            return None
        theirs = self._trace_back(
            self._golden, self._golden_producers, pairing.golden_partners, pairing.partners[index], golden
        )
        added = [position for position in ours if not is_optional(ops[position])]
        golden_ops = (self._golden.ops[position] for position in theirs)
        removed = [op for op in golden_ops if op.phase == "forward" and not is_optional(op)]
        if not added:
            if not removed:
                return None
            return Finding(
                removed[0], "structure", "the golden has this op and this run does not", position=index
            )
        op = ops[added[0]]
        if removed:
            return Finding(op, "structure", f"the golden has {removed[0].op} in its place", position=added[0])
        if pairing.golden_has_any_like(op) or not self._cross_tool:
            return Finding(op, "structure", "this op is not in the golden", position=added[0])
        names = ", ".join(dict.fromkeys(ops[position].op for position in added))
        detail = f"the golden does not record {names}, from which a wrong value comes"
        return Finding(op, "kernel", detail, position=added[0])

    def _trace_back(
        self, trace: Trace, producers: Producers, partners: list[int], before: int, value: Value
    ) -> list[int]:
        """Return the ops that led to a value and were not compared, in order.

        If backward ops that compute something are among them, only those are returned.
        """
        found: set[int] = set()
        todo = [(value, before)]
        while todo and len(found) < _MOST_TRACED_OPS:
            value, before = todo.pop()
            todo += [(trace.values[parent], before) for parent in value.parents[-2:]]
            producer = next((i for i in reversed(producers.get(content_key(value), ())) if i < before), None)
            if producer is None or producer in found:
                continue
            op = trace.ops[producer]
            partly_compared = (
                op.phase == "backward"
                and trace is self._actual
                and not all(output in self._judged for output in op.outputs.values())
            )
            if partners[producer] < 0 or partly_compared:
                found.add(producer)
                if op.phase == "forward" or is_optional(op):
                    todo += [(trace.values[source], producer) for source in op.inputs.values()]
        backward = [i for i in found if trace.ops[i].phase == "backward" and not is_optional(trace.ops[i])]
        return sorted(backward or found)

    def _blame_backward_op(self, index: int, slot: str) -> Finding | None:
        """Blame a wrong gradient on the backward pass of an op that took the tensor which it belongs to.

        Failing that, the latest backward op is blamed, if the gradient can have come from it.
        """
        ops = self._actual.ops
        seen_at = ops[index]
        if seen_at.phase != "backward" or not self._has_ops:
            return None
        latest_first = self._backward_ops_before(index)
        is_input = slot.startswith("input.")
        owners = self._owners_of_gradient(seen_at, incoming=is_input)

        def took_owner(op: Op) -> bool:
            if seen_at.kind == "gradient":
                return op.scope.module == seen_at.scope.module
            if op.forward is None:
                return False
            taken = (self._actual.values[value] for value in ops[op.forward].inputs.values())
            return any(value.dtype in FLOATS and content_key(value) in owners for value in taken)

        culprit = next((position for position in latest_first if took_owner(ops[position])), None)
        if culprit is None and latest_first:
            is_inside = f"{ops[latest_first[0]].scope.module}.".startswith(f"{seen_at.scope.module}.")
            if is_input or is_inside:
                culprit = latest_first[0]
        if culprit is None:
            return None
        return Finding(ops[culprit], "kernel", _PARTLY_RECORDED, position=culprit)

    def _backward_ops_before(self, index: int) -> list[int]:
        """Return the positions of the backward ops before this entry in its step, the latest first."""
        ops = self._actual.ops
        step = ops[index].scope.step
        return [
            position
            for position in reversed(range(index))
            if ops[position].phase == "backward"
            and ops[position].kind == "op"
            and ops[position].scope.step == step
            and not is_optional(ops[position])
        ]

    def _owners_of_gradient(self, backward: Op, *, incoming: bool) -> set[Hashable]:
        """Return the content keys of the tensors that a gradient of this backward entry may belong to.

        An incoming gradient belongs to an output of the forward call, and an outgoing one to an input.
        """
        if backward.forward is None:
            return set()
        call = self._actual.ops[backward.forward]
        slots = call.outputs if incoming else call.inputs
        return {content_key(self._actual.values[value]) for value in slots.values()}


def _find_producers(trace: Trace) -> Producers:
    producers: Producers = {}
    for index, op in enumerate(trace.ops):
        if op.kind == "op":
            for value in op.outputs.values():
                producers.setdefault(content_key(trace.values[value]), []).append(index)
    return producers


def _arguments_across_tools(op: Op, partner: Op) -> dict[str, tuple[Any, Any]]:
    """Pair the arguments that two tools spell alike: the golden's, then the run's."""
    # An axis may be a number for one tool, and a list for the other.
    shared = sorted(
        key
        for key in op.arguments.keys() & partner.arguments.keys()
        if type(op.arguments[key]) is type(partner.arguments[key])
    )
    pairs = {key: (_argument_for_report(partner, key), _argument_for_report(op, key)) for key in shared}
    # One tool may know by position what the other knows by name. A single other float is taken to be that.
    ours, theirs = (
        {key: number for key, number in side.arguments.items() if type(number) is float and key not in shared}
        for side in (op, partner)
    )
    only_ours = [key for key, number in ours.items() if number not in theirs.values()]
    only_theirs = [key for key, number in theirs.items() if number not in ours.values()]
    if len(only_ours) == len(only_theirs) == 1:
        pairs[only_ours[0]] = theirs[only_theirs[0]], ours[only_ours[0]]
    return pairs


def _argument_for_report(op: Op, key: str) -> Any:
    """Return an argument as a report shows it. One that was not given is the ellipsis."""
    return "<tensor>" if key in op.inputs else op.arguments.get(key, ...)


def _draws_random_numbers(op: Op) -> bool:
    has_dropout = op.arguments.get("dropout_p") or op.arguments.get("keep_prob", 1) != 1
    return bool(op_traits.is_random(op.op) or op.generator or has_dropout)
