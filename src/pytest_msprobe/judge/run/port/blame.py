"""Name the place where a port parts from its reference: the first op after the last values that agree."""

from __future__ import annotations

from pytest_msprobe.judge.reasons import Reason, Why, reason_from_sentence
from pytest_msprobe.judge.run.blame import CauseFinder, moves_only
from pytest_msprobe.judge.run.edits import CAUSE_BY_ORIGIN, Edit
from pytest_msprobe.judge.run.port import dialects
from pytest_msprobe.judge.verdict import Finding
from pytest_msprobe.trace.records import Op, Trace
from pytest_msprobe.trace.slots import is_gradient_slot

_SHOWN = 6  # ops of each side
# These arguments are left out when an op is shown, since they seldom explain a difference.
_UNINTERESTING = ("shape", "out_channel", "data_format", "alpha", "inplace", "dtype")


class PortCauseFinder(CauseFinder):
    """Finds the first op of a port after the last values that agree with the golden."""

    def trace_back(self, at: int, ours: int, theirs: int, edits: list[Edit]) -> list[Edit]:
        """Return the one thing to blame: another input, a wrong op, another sum, or else other ops."""
        in_run, in_golden = self._tracker.unmeasured_ops(ours, theirs)
        found = self._other_input(ours, theirs) or self._first_inaccurate(in_run)
        found = (
            found
            or self._other_sum(at, in_run, in_golden)
            or self._first_differing_op(at, in_run, in_golden, (ours, theirs))
        )
        return [Edit(found)]

    def _other_input(self, ours: int, theirs: int) -> Finding | None:
        """Return a finding if the two sides' first ops have taken inputs of one shape that differ.

        Other inputs without a counterpart are taken for constants.
        """
        tracker = self._tracker
        first = [next(iter(t.ops[0].inputs.values()), None) for t in (self._actual, self._golden)]
        if first[0] is None or first[1] is None or tracker.state_of(first[0]).measured:
            return None
        in_run = self._actual.values[first[0]]
        in_golden = self._golden.values[first[1]]
        alike = in_run.origin == in_golden.origin == "input" and in_run.shape == in_golden.shape
        return (
            self._edits.blame_outside_value(0, first[0], first[1])
            if alike and 0 in tracker.unmeasured_ancestry(ours)[0]
            else None
        )

    def _first_differing_op(
        self, at: int, in_run: list[int], in_golden: list[int], values: tuple[int, int]
    ) -> Finding:
        """Blame the first op after the last values that agree, and list what each side does from there."""
        tracker = self._tracker
        actual = self._actual
        golden = self._golden
        ours = _after_agreement(in_run, actual, {v for v in tracker.partner if tracker.state_of(v).measured})
        theirs = _after_agreement(in_golden, golden, tracker.measured_golden)
        if not ours and not theirs:
            return self._mixed_up(at, *values)
        if theirs and (not ours or self._port_skips_first(at, ours, theirs)):
            op = golden.ops[theirs[0]]
            code = Why.PORT_LACKS_OPS
        else:
            op = actual.ops[ours[0]]
            code = Why.PORT_HAS_OTHER_OPS
        reasons = [Reason(code, ours=_format_op_list(actual, ours), theirs=_format_op_list(golden, theirs))]
        if hint := _differing_default_hint(actual, ours) or _differing_default_hint(golden, theirs):
            reasons.append(reason_from_sentence(hint))
        return Finding.because(op, "port", *reasons, position=ours[0] if ours else at)

    def _port_skips_first(self, at: int, ours: list[int], theirs: list[int]) -> bool:
        """Return whether the port has left out the first of the golden's ops, which is then to blame."""
        modules = [dialects.torch_style_name(self._actual.ops[index].scope.module) for index in ours]
        first = self._golden.ops[theirs[0]]
        path = dialects.torch_style_name(first.scope.module)
        later = {dialects.torch_style_name(self._golden.ops[index].scope.module) for index in theirs}
        # The golden does something first, and only then enters the layer that the port begins with.
        skipped = path not in modules and modules[0] in later
        elsewhere = not any(_is_within(module, path) for module in modules)
        seen_in = dialects.torch_style_name(self._actual.ops[at].scope.module)
        return (skipped or elsewhere) and (
            first.scope.module in self._actual.modules or {*modules} == {seen_in}
        )

    def _mixed_up(self, at: int, ours: int, theirs: int) -> Finding:
        """Make the finding for two values that both have counterparts, but not in each other."""
        in_run, in_golden = (
            graph.trace.ops[graph.producer[value]].name if value in graph.producer else "no op"
            for graph, value in ((self._tracker.actual, ours), (self._tracker.golden, theirs))
        )
        reason = Reason(Why.PORT_HAS_OTHER_TENSOR, ours=in_run, theirs=in_golden)
        return Finding.because(self._actual.ops[at], "port", reason, position=at)

    def _other_sum(self, at: int, in_run: list[int], in_golden: list[int]) -> Finding | None:
        """Return a finding if one side adds a term to a gradient that agrees, and the other does not."""
        tracker = self._tracker
        ours = _gradients_into(self._actual, in_run)
        theirs = _gradients_into(self._golden, in_golden)
        for total in ours - tracker.partner.keys():
            parts = self._actual.values[total].parents
            extra = [part for part in parts if tracker.partner.get(part) not in theirs]
            if len(extra) < len(parts):
                index = _last_gradient_sender(self._actual, (extra or parts)[-1], at)
                reason = Reason(Why.PORT_ADDS_GRADIENT)
                return Finding.because(self._actual.ops[index], "port", reason, position=index)
        agreeing = {self._golden.values[tracker.partner[v]].content for v in ours if v in tracker.partner}
        for total in theirs - tracker.measured_golden:
            parts = self._golden.values[total].parents
            extra = [part for part in parts if self._golden.values[part].content not in agreeing]
            index = _last_gradient_sender(self._golden, (extra or parts)[-1], -1) if len(parts) > 1 else -1
            if index >= 0 and len(extra) < len(parts):
                reason = Reason(Why.PORT_LACKS_GRADIENT)
                return Finding.because(
                    self._golden.ops[index], "port", reason, position=in_run[0] if in_run else at
                )
        return None


def _last_gradient_sender(trace: Trace, gradient: int, default: int) -> int:
    """Return the last op that has sent this gradient. It may only have passed it on, as a sum does."""
    senders = (n for n, op in enumerate(trace.ops) if op.kind == "op" and gradient in op.outputs.values())
    return max(senders, default=default)


def _gradients_into(trace: Trace, indexes: list[int]) -> set[int]:
    """Return the gradients that these ops take."""
    inputs = (item for index in indexes for item in trace.ops[index].inputs.items())
    return {value for slot, value in inputs if is_gradient_slot(slot)}


def _is_within(path: str, outer: str) -> bool:
    return not outer or path == outer or path.startswith(f"{outer}.")


def _after_agreement(indexes: list[int], trace: Trace, agreed: set[int]) -> list[int]:
    """Return those of the ops that follow from ``agreed`` values.

    That leaves out the ops that only build constants such as masks, or that reshape on the way in.
    """
    reached = set[int]()
    kept = []
    computed = {
        v
        for i in indexes
        for v in trace.ops[i].inputs.values()
        if trace.values[v].origin not in CAUSE_BY_ORIGIN
    }
    starts = (computed & agreed) or agreed
    for index in indexes:
        op = trace.ops[index]
        if any(
            v in starts or v in reached or not reached.isdisjoint(trace.values[v].parents)
            for v in op.inputs.values()
        ):
            kept.append(index)
            reached.update(op.outputs.values())
    kept = kept or indexes
    working = [index for index in kept if not moves_only(trace.ops[index], trace)]
    first_scope = trace.ops[kept[0]].scope if kept else None
    if working and trace.ops[working[0]].scope == first_scope:
        return kept[kept.index(working[0]) :]
    return kept


def _with_arguments(op: Op) -> str:
    shown = [
        f"{key}={value!r}" if not key.isdigit() else repr(value)
        for key, value in op.arguments.items()
        if key not in _UNINTERESTING and value is not None and (key, value) != ("mode", 1)
    ]
    return f"{op.op}({', '.join(shown)})" if shown and op.phase == "forward" else op.op


def _format_op_list(trace: Trace, indexes: list[int]) -> str:
    """List the first few of these ops. Only the first is shown with its arguments."""
    if not indexes:
        return "nothing"
    names = [_with_arguments(trace.ops[indexes[0]]), *(trace.ops[index].op for index in indexes[1:_SHOWN])]
    if len(indexes) > _SHOWN:
        names.append("...")
    return ", ".join(names)


def _differing_default_hint(trace: Trace, indexes: list[int]) -> str:
    """Return a hint if the first of these ops is MindSpore's, and has a default unlike torch's."""
    if not indexes or dialects.framework_of(trace) != "mindspore":
        return ""
    op = trace.ops[indexes[0]]
    return dialects.hint_for_default(op, trace) if op.phase == "forward" else ""
