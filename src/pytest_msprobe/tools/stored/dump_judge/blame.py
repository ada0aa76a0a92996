"""Name the entry at fault. A tensor is traced back by its statistics, which a new shape leaves alone."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from functools import cached_property
from itertools import chain
from typing import Any

from msgspec.structs import replace

from pytest_msprobe.judge import op_traits
from pytest_msprobe.judge.codes import Cause
from pytest_msprobe.judge.measure import Difference
from pytest_msprobe.judge.op_traits import Trait, traits_of
from pytest_msprobe.judge.run.stored_results import numbers_of
from pytest_msprobe.judge.verdict import Finding
from pytest_msprobe.tools.stored.dump_judge.measure import DumpMeasurer
from pytest_msprobe.tools.stored.dump_judge.pairing import EntryPairing
from pytest_msprobe.trace.dtypes import FLOATS
from pytest_msprobe.trace.records import Op, Trace, Value

_FURTHEST = 64  # unpaired ops on the way back


class DumpCauseFinder:
    """Finds the entry of a dump that a difference comes from, and the cause."""

    def __init__(
        self,
        actual: Trace,
        golden: Trace,
        order: EntryPairing,
        measured: Callable[[int], bool],
        *,
        loose: bool,
        has_ops: bool,
    ) -> None:
        self._actual = actual
        self._golden = golden
        self._order = order
        self._measured = measured
        self._loose = loose
        self._has_ops = has_ops

    @cached_property
    def _weights(self) -> set[Hashable]:
        values = self._actual.values
        calls = (op for op in self._actual.ops if op.kind == "module")
        return {numbers_of(values[v]) for op in calls for s, v in op.inputs.items() if s.startswith("param")}

    @cached_property
    def _makers(self) -> dict[Hashable, list[int]]:
        return _makers(self._actual)

    @cached_property
    def _golden_makers(self) -> dict[Hashable, list[int]]:
        return _makers(self._golden)

    def is_weight(self, slot: str, value: Value) -> bool:
        if value.name or slot.startswith("input.parameters.") or numbers_of(value) in self._weights:
            return True
        figures = value.summary.statistics if value.summary else None
        # At level L1 a weight is any tensor with a gradient that a layer's op takes and no op has made.
        later = (
            slot.startswith("input.") and slot[6:] not in ("0", "input") and not slot.startswith("input.grad")
        )
        unmade = later and not self._weights and figures is not None and bool(figures.requires_grad)
        return unmade and len(value.shape) != 3 and numbers_of(value) not in self._makers

    def of_call(
        self, index: int, old: Op, slot: str, value: Value, golden: Value, difference: Difference
    ) -> Finding:
        """Its inputs agree, and this result does not."""
        op = self._actual.ops[index]
        cause: Cause = "kernel"
        detail = ""
        call = op if op.forward is None else self._actual.ops[op.forward]
        changes = self._changes(op, old)
        if changes:
            cause = "arguments"
            detail = "the call is not the one in the golden"
        elif op.collective:
            cause = "communication"
            detail = "what this rank put in agrees with the golden"
        elif difference.mismatch == "non-finite":
            cause = "non-finite" if value.summary and value.summary.nonfinite else cause
        elif op_traits.is_random(call.op) or _drops(call):
            cause = "randomness"
            detail = "it draws random numbers; seed both runs alike, or turn dropout off"
        elif difference.mismatch == "bits" and (rough := DumpMeasurer.by_statistics(value, golden)):
            detail = f"its statistics are {rough.error:.1e} off"
            if not rough.error:
                detail = "its statistics agree, so elements have changed places or last bits"
        elif difference.rough:
            makers = (self._makers.get(numbers_of(self._actual.values[v]), ()) for v in op.inputs.values())
            last = max((maker for found in makers for maker in found if maker < index), default=None)
            if last is not None:
                detail = f"or else {self._actual.ops[last].name} misplaced elements, unseen by statistics"
        return Finding(
            op, cause, detail, position=index, value=value, slot=slot, changes=changes, golden=golden
        )

    def _changes(self, op: Op, old: Op) -> dict[str, tuple[Any, Any]]:
        if op.phase == "backward":
            return {}
        keys = op.arguments.keys() & old.arguments.keys()
        if self._loose:  # an axis may be a number for one tool, and a list for the other
            keys = {key for key in keys if type(op.arguments[key]) is type(old.arguments[key])}
        else:
            keys = op.arguments.keys() | old.arguments.keys()
        pairs = {key: (_argument(old, key), _argument(op, key)) for key in sorted(keys)}
        if not self._loose:
            pairs |= {
                key: (_argument(old, key), _argument(op, key)) for key in op.inputs.keys() ^ old.inputs.keys()
            }
        else:  # one tool may know by position what the other knows by name
            floats = [
                {k: v for k, v in side.arguments.items() if type(v) is float and k not in keys}
                for side in (old, op)
            ]
            gone, new = (
                {k: v for k, v in a.items() if v not in b.values()} for a, b in (floats, floats[::-1])
            )
            if len(gone) == len(new) == 1:
                pairs[next(iter(new))] = next(iter(gone.values())), next(iter(new.values()))
        return {key: pair for key, pair in pairs.items() if pair[0] != pair[1] and "<object>" not in pair}

    def of_value(self, index: int, slot: str, ours: int, theirs: int, *, weight: bool) -> Finding:
        """For a value that is wrong when it is first seen."""
        seen_at = self._actual.ops[index]
        value = self._actual.values[ours]
        golden = self._golden.values[theirs]
        found = None if weight else self._unpaired_maker(index, value, golden)
        if found is None and seen_at.phase == "backward" and not weight:
            found = self._backward_maker(index, slot)
        if found is None:
            found = self._unrecorded(index, slot, weight)
        if found.op.name != seen_at.name:
            found.detail += f"; seen at {seen_at.name}"
        found.value = value
        found.golden = golden
        found.slot = slot
        return found

    def _unrecorded(self, index: int, slot: str, weight: bool) -> Finding:
        op = self._actual.ops[index]
        if weight:
            return Finding(op, "parameters", "a weight already differs before this runs", position=index)
        if slot.startswith("input.") or op.kind == "save":
            before = (o for o in reversed(self._actual.ops[:index]) if o.outputs)
            last = next((f"; the entry before is {o.name}" for o in before), "")
            what = "it differs" if op.kind == "save" else "an input already differs"
            return Finding(
                op, "inputs", f"{what}, and no entry shows where it was made{last}", position=index
            )
        if changes := self._changes(op, self._golden.ops[self._order.partner[index]]):
            return Finding(
                op, "arguments", "the call is not the one in the golden", position=index, changes=changes
            )
        inside = (
            "an op that msprobe does not record" if self._has_ops else "one of its ops; level mix tells which"
        )
        kind = self._actual.modules.get(op.scope.module, op.op)
        return Finding(
            replace(op, op=kind) if op.kind == "gradient" else op, "kernel", inside, position=index
        )

    def _unpaired_maker(self, index: int, value: Value, golden: Value) -> Finding | None:
        ours = self._chain(self._actual, self._makers, self._order.partner, index, value)
        if ours and self._actual.ops[ours[-1]].phase == "backward":
            op = self._actual.ops[ours[-1]]
            return Finding(
                op, "kernel", "the dump has only the last autograd node of each call", position=ours[-1]
            )
        gold = self._chain(
            self._golden, self._golden_makers, self._order.owner, self._order.partner[index], golden
        )
        working = [i for i in ours if Trait.OPTIONAL_IN_DUMPS not in traits_of(self._actual.ops[i].op)]
        lacking = [
            op
            for i in gold
            if Trait.OPTIONAL_IN_DUMPS not in traits_of((op := self._golden.ops[i]).op)
            and op.phase == "forward"
        ]
        if not self._has_ops or not (working or lacking):
            return None
        if not working:
            return Finding(
                lacking[0], "structure", "the golden has this op and this run does not", position=index
            )
        op = self._actual.ops[working[0]]
        if lacking:
            return Finding(
                op, "structure", f"the golden has {lacking[0].op} in its place", position=working[0]
            )
        if self._order.key(op, ours=True) in self._order.sorts[1] or not self._loose:
            return Finding(op, "structure", "this op is not in the golden", position=working[0])
        names = ", ".join(dict.fromkeys(self._actual.ops[i].op for i in working))
        return Finding(
            op,
            "kernel",
            f"the golden does not record {names}, from which a wrong value comes",
            position=working[0],
        )

    def _chain(
        self, trace: Trace, makers: dict[Hashable, list[int]], partners: list[int], before: int, value: Value
    ) -> list[int]:
        """The ops that led to a value and were not compared, in order."""
        found: set[int] = set()
        todo = [(value, before)]
        while todo and len(found) < _FURTHEST:
            value, before = todo.pop()
            todo += [(trace.values[parent], before) for parent in value.parents[-2:]]
            maker = next((i for i in reversed(makers.get(numbers_of(value), ())) if i < before), None)
            if maker is None or maker in found:
                continue
            op = trace.ops[maker]
            unseen = (
                op.phase == "backward"
                and trace is self._actual
                and not all(map(self._measured, op.outputs.values()))
            )
            if partners[maker] < 0 or unseen:
                found.add(maker)
                if op.phase == "forward" or Trait.OPTIONAL_IN_DUMPS in traits_of(op.op):
                    todo += [(trace.values[source], maker) for source in op.inputs.values()]
        backward = [
            i
            for i in found
            if trace.ops[i].phase == "backward" and Trait.OPTIONAL_IN_DUMPS not in traits_of(trace.ops[i].op)
        ]
        return sorted(backward or found)

    def _backward_maker(self, index: int, slot: str) -> Finding | None:
        """A wrong gradient comes from the backward pass of an op that took the tensor that it belongs to."""
        ops = self._actual.ops
        values = self._actual.values
        seen_at = self._actual.ops[index]
        earlier = [i for i in range(index - 1, -1, -1) if ops[i].phase == "backward" and ops[i].kind == "op"]
        earlier = [
            i
            for i in earlier
            if ops[i].scope.step == seen_at.scope.step and Trait.OPTIONAL_IN_DUMPS not in traits_of(ops[i].op)
        ]
        call = None if seen_at.forward is None else ops[seen_at.forward]
        given = slot.startswith("input.")
        owners = (
            {numbers_of(values[v]) for v in (call.outputs if given else call.inputs).values()} if call else ()
        )

        def took_it(op: Op) -> bool:
            if seen_at.kind == "gradient":
                return op.scope.module == seen_at.scope.module
            taken = () if op.forward is None else ops[op.forward].inputs.values()
            return any(numbers_of(values[v]) in owners for v in taken if values[v].dtype in FLOATS)

        inside = (
            i
            for i in earlier[:1]
            if given or f"{ops[i].scope.module}.".startswith(f"{seen_at.scope.module}.")
        )
        maker = next(chain((i for i in earlier if took_it(ops[i])), inside), None)
        if maker is None or not self._has_ops:
            return None
        return Finding(
            ops[maker], "kernel", "the dump has only the last autograd node of each call", position=maker
        )


def _makers(trace: Trace) -> dict[Hashable, list[int]]:
    found: dict[Hashable, list[int]] = {}
    for index, op in enumerate(trace.ops):
        for value in op.outputs.values() if op.kind == "op" else ():
            found.setdefault(numbers_of(trace.values[value]), []).append(index)
    return found


def _argument(op: Op, key: str) -> Any:
    return "<tensor>" if key in op.inputs else op.arguments.get(key, ...)


def _drops(op: Op) -> bool:
    return bool(op.generator or op.arguments.get("dropout_p") or op.arguments.get("keep_prob", 1) != 1)
