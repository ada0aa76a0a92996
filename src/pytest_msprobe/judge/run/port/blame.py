"""Name the place where a port parts from its reference: the first op after the last values that agree."""

from __future__ import annotations

from pytest_msprobe.judge.run.blame import CauseFinder, moves_only
from pytest_msprobe.judge.run.edits import CAUSE_OF, Edit
from pytest_msprobe.judge.run.port import dialects
from pytest_msprobe.judge.verdict import Finding
from pytest_msprobe.trace.records import Op, Trace
from pytest_msprobe.trace.slots import is_gradient_slot

_SHOWN = 6  # ops of each side
_DULL = ("shape", "out_channel", "data_format", "alpha", "inplace", "dtype")


class PortCauseFinder(CauseFinder):
    """Finds the first op of a port after the last values that agree with the golden."""

    def trace_back(self, at: int, ours: int, theirs: int, edits: list[Edit]) -> list[Edit]:
        mine, gold = self._tracker.stretches(ours, theirs)
        found = self._other_input(ours, theirs) or self._first_inaccurate(mine)
        found = found or self._other_sum(at, mine, gold) or self._parting(at, mine, gold, (ours, theirs))
        return [Edit(found)]

    def _other_input(self, ours: int, theirs: int) -> Finding | None:
        """Each side's first op has taken a tensor of one shape, and they differ. Other ones are constants."""
        tracker = self._tracker
        first = [next(iter(t.ops[0].inputs.values()), None) for t in (self._actual, self._golden)]
        if first[0] is None or first[1] is None or tracker.standing(first[0]).measured:
            return None
        mine = self._actual.values[first[0]]
        gold = self._golden.values[first[1]]
        alike = mine.origin == gold.origin == "input" and mine.shape == gold.shape
        return (
            self._edits.outside(0, first[0], first[1])
            if alike and 0 in tracker.unmeasured_ancestry(ours)[0]
            else None
        )

    def _parting(self, at: int, mine: list[int], gold: list[int], values: tuple[int, int]) -> Finding:
        tracker = self._tracker
        actual = self._actual
        golden = self._golden
        ours = _after_agreement(mine, actual, {v for v in tracker.partner if tracker.standing(v).measured})
        theirs = _after_agreement(gold, golden, tracker.measured_golden)
        if not ours and not theirs:
            return self._mixed_up(at, *values)
        modules = [dialects.common(actual.ops[index].scope.module) for index in ours]
        port = _listed(actual, ours)
        original = _listed(golden, theirs)
        hint = _hint((actual, ours), (golden, theirs))
        if theirs:
            lacking = golden.ops[theirs[0]]
            path = dialects.common(lacking.scope.module)
            later = {dialects.common(golden.ops[n].scope.module) for n in theirs}
            # The golden does something first, and only then enters the layer that the port begins with.
            skipped = bool(modules) and path not in modules and modules[0] in later
            elsewhere = not any(_within(module, path) for module in modules)
            seen_in = dialects.common(actual.ops[at].scope.module)
            if not ours or (
                (skipped or elsewhere) and (lacking.scope.module in actual.modules or {*modules} == {seen_in})
            ):
                detail = f"from here the golden has {original}, and the port {port}"
                return Finding(lacking, "port", detail + hint, position=ours[0] if ours else at)
        detail = f"from the same values, the port has {port} and the golden {original}"
        return Finding(actual.ops[ours[0]], "port", detail + hint, position=ours[0])

    def _mixed_up(self, at: int, ours: int, theirs: int) -> Finding:
        """Both values have counterparts, but not in each other."""
        mine, gold = (
            graph.trace.ops[graph.producer[value]].name if value in graph.producer else "no op"
            for graph, value in ((self._tracker.actual, ours), (self._tracker.golden, theirs))
        )
        detail = f"it is the result of {mine} in the port, and another tensor, from {gold}, in the golden"
        return Finding(self._actual.ops[at], "port", detail, position=at)

    def _other_sum(self, at: int, mine: list[int], gold: list[int]) -> Finding | None:
        """One side goes on with a gradient that agrees, and the other first adds something to it."""
        tracker = self._tracker
        ours = _gradients_into(self._actual, mine)
        theirs = _gradients_into(self._golden, gold)
        for total in ours - tracker.partner.keys():
            parts = self._actual.values[total].parents
            extra = [part for part in parts if tracker.partner.get(part) not in theirs]
            if len(extra) < len(parts):
                index = _sender(self._actual, (extra or parts)[-1], at)
                detail = (
                    "it adds a gradient that the golden does not have, as if a stop_gradient were missing"
                )
                return Finding(self._actual.ops[index], "port", detail, position=index)
        agreeing = {self._golden.values[tracker.partner[v]].content for v in ours if v in tracker.partner}
        for total in theirs - tracker.measured_golden:
            parts = self._golden.values[total].parents
            extra = [part for part in parts if self._golden.values[part].content not in agreeing]
            index = _sender(self._golden, (extra or parts)[-1], -1) if len(parts) > 1 else -1
            if index >= 0 and len(extra) < len(parts):
                detail = "in the golden it adds a gradient that the port does not have"
                return Finding(self._golden.ops[index], "port", detail, position=mine[0] if mine else at)
        return None


def _sender(trace: Trace, gradient: int, default: int) -> int:
    """It need not have made the gradient: a sum passes on the one that it gets."""
    senders = (n for n, op in enumerate(trace.ops) if op.kind == "op" and gradient in op.outputs.values())
    return max(senders, default=default)


def _gradients_into(trace: Trace, stretch: list[int]) -> set[int]:
    inputs = (item for index in stretch for item in trace.ops[index].inputs.items())
    return {value for slot, value in inputs if is_gradient_slot(slot)}


def _within(path: str, outer: str) -> bool:
    return not outer or path == outer or path.startswith(f"{outer}.")


def _after_agreement(stretch: list[int], trace: Trace, agreed: set[int]) -> list[int]:
    """Without the ops that only build constants such as masks, or that reshape on the way in."""
    reached = set[int]()
    kept = []
    computed = {
        v for i in stretch for v in trace.ops[i].inputs.values() if trace.values[v].origin not in CAUSE_OF
    }
    starts = computed & agreed or agreed
    for index in stretch:
        op = trace.ops[index]
        if any(
            v in starts or v in reached or not reached.isdisjoint(trace.values[v].parents)
            for v in op.inputs.values()
        ):
            kept.append(index)
            reached.update(op.outputs.values())
    kept = kept or stretch
    working = [index for index in kept if not moves_only(trace.ops[index], trace)]
    home = trace.ops[kept[0]].scope if kept else None
    return kept[kept.index(working[0]) :] if working and trace.ops[working[0]].scope == home else kept


def _spelled(op: Op) -> str:
    shown = [
        f"{key}={value!r}" if not key.isdigit() else repr(value)
        for key, value in op.arguments.items()
        if key not in _DULL and value is not None and (key, value) != ("mode", 1)
    ]
    return f"{op.op}({', '.join(shown)})" if shown and op.phase == "forward" else op.op


def _listed(trace: Trace, stretch: list[int]) -> str:
    """Only the first has its arguments."""
    names = [trace.ops[index].op for index in stretch[1:_SHOWN]]
    return (
        ", ".join([_spelled(trace.ops[stretch[0]]), *names]) + ", ..." * (len(stretch) > _SHOWN)
        if stretch
        else "nothing"
    )


def _hint(*sides: tuple[Trace, list[int]]) -> str:
    """A default of MindSpore's that may be behind it."""
    for trace, stretch in sides:
        op = trace.ops[stretch[0]] if stretch else None
        if op is None or op.phase != "forward" or dialects.framework_of(trace) != "mindspore":
            continue
        if hint := dialects.hint_for_default(op, trace):
            return f"; {hint}"
    return ""
