"""Judge the results that have found no counterpart by the end of the run, and those that no record holds."""

from __future__ import annotations

from collections import defaultdict, deque
from collections.abc import Iterator
from functools import cached_property
from itertools import chain, islice
from pathlib import Path

from pytest_msprobe.errors import first_few
from pytest_msprobe.trace.dtypes import FLOATS
from pytest_msprobe.trace.ends import (
    End,
    final_results,
    is_cache,
    is_step_of_method,
    loose_ends,
    results,
    taken_up,
    tested_ends,
)
from pytest_msprobe.trace.records import VERSION, Op, Trace, Value
from pytest_msprobe.verdict.align import WINDOW
from pytest_msprobe.verdict.judge import Judge
from pytest_msprobe.verdict.ledger import Graph
from pytest_msprobe.verdict.result import Finding
from pytest_msprobe.verdict.rules import result_name


class _Unmatched:
    """The run's values that are still free to be matched with one of the golden's."""

    def __init__(self, judge: Judge, ends: list[End]) -> None:
        self._judge, self.left = judge, dict.fromkeys(ends)
        self._by_shape: dict[tuple[int, ...], deque[End]] = defaultdict(deque)
        self._by_content: dict[object, list[End]] = defaultdict(list)
        for end in ends:
            self._by_shape[judge.actual.values[end.value].shape].append(end)
            self._by_content[judge.actual.values[end.value].content].append(end)

    def alike(self, theirs: int) -> list[End]:
        """The next few of the same shape."""
        ends = self._by_shape[self._judge.golden.values[theirs].shape]
        while ends and ends[0] not in self.left:
            ends.popleft()
        return list(islice((end for end in ends if end in self.left), WINDOW))

    def agreeing(self, theirs: int) -> End | None:
        same = self._by_content.get(self._judge.golden.values[theirs].content or (), [])
        while same and same[0] not in self.left:
            same.pop(0)
        near = (end for end in self.alike(theirs) if self._judge.agreement.pairs(end.value, theirs))
        return next(chain(same, near), None)

    def take(self, end: End, theirs: int) -> None:
        self.left.pop(end, None)
        self._judge.results.observe(end.op, end.slot, end.value, theirs)


class Leftovers:
    def __init__(self, judge: Judge, root: Path | None) -> None:
        self._judge, self._root, self.notes = judge, root, list[str]()
        self._actual, self._golden, self._ledger = judge.actual, judge.golden, judge.ledger
        self._is_old = judge.golden.version < VERSION
        self._has_model = any(op.kind == "output" for op in judge.golden.ops)

    def judge(self) -> None:
        judge, met = self._judge, set(self._judge.met.values())
        ours = _Unmatched(judge, [end for end in results(self._actual) if end[:2] not in judge.met])
        lost, ends = [], loose_ends(self._golden)
        for end in results(self._golden):
            op, value = self._golden.ops[end.op], self._golden.values[end.value]
            if judge.results.is_waived(op, end.slot, value):
                continue
            is_part = op.kind == "output" and op.scope.module and not op.name.endswith(self._methods)
            if is_part and end.op not in self._results_of_both:
                ends += [end] * (end.value not in self._used)  # a part of a model, called by itself
            elif end[:2] not in met and not (end.op in self._steps and self._may_vary(end)):
                if (match := ours.agreeing(end.value)) and self._actual.ops[match.op].kind == op.kind:
                    ours.take(match, end.value)
                else:
                    lost.append(end)
        if not judge.rewritten:  # a compared function has returned all that counts
            self._compare_loose_ends(ends, ours)
        added = [end for end in ours.left if not is_step_of_method(self._actual.ops[end.op])]
        if self._ledger.forked:  # after a near tie, other modules may be called, and more or less often
            lost, added = [end for end in lost if end.op in judge.aligner.taken], []
        self._judge_lost(lost)
        self._judge_added(added, ends)

    def _unchanged_gradient(self, record: Op, trace: Trace) -> int | None:
        """For the record of a gradient that only one side changed later: the other side's, as it arrived."""
        if not record.name.partition("#")[0].endswith(".grad.final"):
            return None
        key = record.name.partition(".final")[0], record.scope.step
        return self._gradients[trace is self._golden].get(key)

    @cached_property
    def _gradients(self) -> list[dict[tuple[str, int], int]]:
        """The last gradient of each leaf and step, in the run and in the golden."""
        return [
            {
                (op.name.partition("#")[0], op.scope.step): op.outputs["grad"]
                for op in trace.ops
                if op.kind == "gradient" and "grad" in op.outputs
            }
            for trace in (self._actual, self._golden)
        ]

    @cached_property
    def _results_of_both(self) -> set[int]:
        pairs = self._judge.aligner.partner.items()
        return {theirs for ours, theirs in pairs if self._actual.ops[ours].kind == "output"}

    @cached_property
    def _steps(self) -> set[int]:
        """The golden's records of the calls that a method of the model has made."""
        pairs = self._judge.aligner.partner.items()
        paired = {theirs for ours, theirs in pairs if is_step_of_method(self._actual.ops[ours])}
        return paired | {index for index, op in enumerate(self._golden.ops) if is_step_of_method(op)}

    def _may_vary(self, end: End) -> bool:
        """A method need not ask the model for what it does not use. It may make fewer calls, too."""
        return end.op in self._judge.aligner.taken or not self._is_old

    @cached_property
    def _methods(self) -> tuple[str, ...]:
        names = (op for op in self._golden.ops if op.kind == "output")
        return tuple({op.name for op in names if not op.name.startswith(f"{op.scope.module}.output")})

    @cached_property
    def _used(self) -> set[int]:
        return taken_up(self._golden)

    def _fail(self, finding: Finding) -> None:
        if not self._judge.verdict.findings:
            self._judge.changes.report(finding)

    def _judge_lost(self, lost: list[End]) -> None:
        noted = []
        for end in lost:
            op, value = self._golden.ops[end.op], self._golden.values[end.value]
            hidden = any(part.startswith("_") for part in f"{op.name}.{end.slot}".split("."))
            if (
                (op.kind == "output" and is_cache(end.slot) and self._is_still_computed(end.value))
                or (hidden and (op.kind == "output" or op.op == "attribute"))
                or (op.op == "written" and value.size == 1 and self._is_still_computed(end.value))
                or _is_inner_gradient(self._ledger.golden, end)
            ):
                noted.append(result_name(op, end.slot))
            elif (
                mine := self._unchanged_gradient(op, self._actual)
            ) is None or not self._judge.agreement.pairs(mine, end.value):
                self._missing(end)
        if noted:
            self.notes.append(f"only the golden has {first_few(list(dict.fromkeys(noted)))}")

    def _is_still_computed(self, theirs: int) -> bool:
        summary = self._golden.values[theirs].summary
        return summary is not None and summary.digest in self._computed

    @cached_property
    def _computed(self) -> set[str]:
        values = [*self._actual.values, *(self._golden.values[v] for v in self._ledger.counterpart)]
        return {value.summary.digest for value in values if value.summary}

    def _missing(self, end: End) -> None:
        """Blame what is missing on the first op on the way to it that this run lacks."""
        ops, ledger, op = self._golden.ops, self._ledger, self._golden.ops[end.op]
        stretch, roots = ledger.golden.chain(end.value, ledger.measured_golden.__contains__)
        for root in sorted(roots & ledger.counterpart.keys()):
            self._judge.changes.confirm(ledger.standing(ledger.counterpart[root]).changes)
        name = op.name if op.kind == "op" else result_name(op, end.slot)
        first = next((i for i in stretch if i not in self._judge.aligner.taken), (stretch or [end.op])[-1])
        detail = f"this run lacks {name}, which came from this op in the golden"
        if first == end.op:
            detail = f"the golden has {name} and this run does not"
        finding = Finding(ops[first], "structure", detail, len(self._actual.ops))
        finding.lost = op.op if op.kind in ("op", "save") else name
        self._fail(finding)

    def _judge_added(self, added: list[End], ends: list[End]) -> None:
        """A new output does no harm. A new gradient, state or saved value cannot pass uncompared."""
        ledger, noted = self._ledger, []
        unrecorded = [end for end in ends if end.value not in ledger.measured_golden]
        for end in added:
            op, value = self._actual.ops[end.op], self._actual.values[end.value]
            if self._judge.results.is_waived(op, end.slot, value) or _is_inner_gradient(ledger.actual, end):
                continue
            is_new = op.kind == "output" or op.op in ("attribute", "written")
            if self._is_old and is_new:
                self._compare_unrecorded(end, unrecorded)
            elif op.kind == "output" or op.op == "attribute" or (op.op == "written" and value.size == 1):
                noted.append(result_name(op, end.slot))
            elif (theirs := self._unchanged_gradient(op, self._golden)) is not None:
                self._judge.results.observe(end.op, end.slot, end.value, theirs)
            elif op.kind == "gradient" and self._golden.version < 4 and not self._golden_has_leaf(op.name):
                noted.append(op.name)
            else:
                stretch = ledger.unmeasured_ancestry(end.value)[0]
                first = next((i for i in stretch if i not in self._judge.aligner.partner), end.op)
                self._fail(
                    Finding(self._actual.ops[first], "structure", f"the golden has no {op.name}", first)
                )
        if noted:
            self.notes.append(f"only this run has {first_few(list(dict.fromkeys(noted)))}")

    def _golden_has_leaf(self, gradient: str) -> bool:
        """At the kernel level, older goldens lack the gradient of a tensor that no kernel was given."""
        if self._golden.options.get("level") != "kernel":
            return True
        return any(value.name == gradient.rpartition(".grad")[0] for value in self._golden.values)

    def _compare_unrecorded(self, end: End, unrecorded: list[End]) -> None:
        """An older golden has no record of this result, but may hold it as the output of an op."""
        ledger, op, value = self._ledger, self._actual.ops[end.op], self._actual.values[end.value]
        if any(part.startswith("_") for part in f"{op.name}.{end.slot}".split(".")):
            return
        theirs, maker = ledger.partner.get(end.value), ledger.actual.producer.get(end.value)
        if theirs is None and maker is not None:
            theirs = self._likely_holder(self._actual.ops[maker], value, unrecorded)
        if theirs is not None:
            self._judge.results.observe(end.op, end.slot, end.value, theirs)

    def _likely_holder(self, maker: Op, value: Value, unrecorded: list[End]) -> int | None:
        """The golden's last value of this form: unused in the same module, or made from an output."""
        golden = self._golden
        if any(other.content == value.content for other in golden.values):
            return None
        if maker.scope.call >= 0:
            candidates = [end.value for end in unrecorded if golden.ops[end.op].scope == maker.scope]
        else:
            made = (v for op in golden.ops if op.op == maker.op for v in op.outputs.values())
            candidates = [v for v in made if v in self._from_model]
        alike = [v for v in candidates if golden.values[v].describe() == value.describe()]
        return alike[-1] if alike and alike[-1] not in self._ledger.measured_golden else None

    @cached_property
    def _from_model(self) -> set[int]:
        """The golden's values that are computed from what a model has returned."""
        found: set[int] = set()
        for op in self._golden.ops:
            if op.kind == "output" or (op.kind == "op" and not found.isdisjoint(op.inputs.values())):
                found.update(op.outputs.values())
        return found

    def _compare_loose_ends(self, ends: list[End], outputs: _Unmatched) -> None:
        """What the block computes and nothing in it consumes: a loss, or a function's result."""
        judge, ledger = self._judge, self._ledger
        held = {op.scope for op in self._golden.ops if op.held}
        ours = [e for e in loose_ends(self._actual) if not e.inner or self._actual.ops[e.op].scope in held]
        tested = _Unmatched(
            judge, [e for e in tested_ends(self._actual) if not ledger.standing(e.value).measured]
        )
        spare = _Unmatched(judge, [end for end in ours if not ledger.standing(end.value).measured])
        only_tested = dict.fromkeys(tested_ends(self._golden))
        for end, required in self._ends_to_compare([*ends, *only_tested]):
            if (mine := ledger.counterpart.get(end.value)) is not None:
                if ledger.standing(mine).changes or end.value not in ledger.measured_golden:
                    index = ledger.actual.producer.get(mine, len(self._actual.ops) - 1)
                    judge.results.observe(index, end.slot, mine, end.value)
            elif ledger.forked:
                continue
            elif match := spare.agreeing(end.value) or self._same_content(end):
                spare.take(match, end.value)
            elif match := outputs.agreeing(end.value):
                outputs.take(match, end.value)
            elif end in only_tested:  # a softmax before an argmax may come and go
                for pool in (tested, spare) if required else ():
                    if match := pool.agreeing(end.value) or next(iter(pool.alike(end.value)), None):
                        pool.take(match, end.value)
                        break
            elif self._is_dispensable(end):
                continue
            elif match := self._likeliest_replacement(end, spare, required):
                spare.take(match, end.value)
            elif required:
                self._missing(end)
        finals = final_results(self._golden) | {end.value for end in ends if not end.inner}
        for end in list(spare.left) if not ledger.forked else ():
            if not end.inner and not self._is_bookkeeping(self._actual, end):
                self._compare_extension(end, finals)

    def _is_dispensable(self, end: End) -> bool:
        """Whether it is an assertion's truth value, or comes with an output that is still computed."""
        value, op = self._golden.values[end.value], self._golden.ops[end.op]
        if value.dtype == "bool" and value.size == 1 and self._golden.ops[end.op].inputs:
            return True
        others = (self._golden.values[v] for v in op.outputs.values() if v != end.value)
        return any(other.dtype != value.dtype and other.content in self._unpaired_outputs for other in others)

    def _ends_to_compare(self, ends: list[End]) -> Iterator[tuple[End, bool]]:
        """Those to compare, and whether losing one is a fault."""
        for end in ends:
            op, value = self._golden.ops[end.op], self._golden.values[end.value]
            if op.kind == "op" and self._judge.results.is_waived(op, end.slot, value):
                continue
            if end.inner:  # an older golden has no record of a write to a tensor from outside
                written = (
                    op.inputs.get(end.slot.removeprefix("after.")) if end.slot.startswith("after.") else None
                )
                outside = written is not None and self._golden.values[written].origin == "input"
                if self._is_old and outside and value.dtype in FLOATS and value.size > 1:
                    yield end, True
            elif not self._is_bookkeeping(self._golden, end):
                yield end, True
            elif end.value in self._from_model:
                is_loss = value.dtype in FLOATS and not end.slot.startswith("after.")
                if is_loss or value.size > 1:
                    yield end, False

    def _is_bookkeeping(self, trace: Trace, end: End) -> bool:
        """Whether a library that drives the model has made it, as generate() and trainers do."""
        op = trace.ops[end.op]
        if not self._has_model or op.kind != "op":
            return False
        file = op.location.rpartition(":")[0]
        package, _, rest = file.partition("/")
        if package in self._golden.environment or (self._is_old and file in self._files_of_methods):
            return True
        return bool(rest) and self._root is not None and not (self._root / package).exists()

    @cached_property
    def _files_of_methods(self) -> set[str]:
        return {op.location.rpartition(":")[0] for op in self._actual.ops if op.method}

    @cached_property
    def _unpaired_outputs(self) -> dict[object, End]:
        found: dict[object, End] = {}
        for index, op in enumerate(self._actual.ops):
            if op.kind == "op" and index not in self._judge.aligner.partner:
                for slot, value in op.outputs.items():
                    found.setdefault(self._actual.values[value].content, End(index, slot, value, False))
        return found

    def _same_content(self, end: End) -> End | None:
        """What ends in the golden may be a step on the way now, as a fused optimizer's counter is."""
        return self._unpaired_outputs.get(self._golden.values[end.value].content or ())

    def _likeliest_replacement(self, end: End, spare: _Unmatched, required: bool) -> End | None:
        """The likeliest value to have taken its place. If it is not required, it must be of the same op."""
        name, alike = self._golden.ops[end.op].op, spare.alike(end.value)
        namesakes = [mine for mine in alike if self._actual.ops[mine.op].op == name]
        if not required:
            return next(iter(namesakes), None)
        if end.inner:
            return None
        own = [mine for mine in islice(spare.left, WINDOW) if not self._is_bookkeeping(self._actual, mine)]
        reshaped = [mine for mine in own if self._actual.ops[mine.op].op == name]
        return next(chain(namesakes, alike, reshaped, own), None)

    def _compare_extension(self, end: End, finals: set[int]) -> None:
        """New ops on top of what was a final result change it, unless they only reduce or test it."""
        ledger, new = self._ledger, self._actual.values[end.value]
        for root in sorted(ledger.unmeasured_ancestry(end.value)[1]):
            old = self._actual.values[root]
            alike = new.size == old.size and (new.dtype in FLOATS) == (old.dtype in FLOATS)
            if old.size == 1 and ledger.trained and not any(op.forward == end.op for op in self._actual.ops):
                continue  # a loss that is also logged
            if alike and ledger.partner[root] in finals:
                self._judge.results.observe(end.op, end.slot, end.value, ledger.partner[root])
                return


def _is_inner_gradient(graph: Graph, end: End) -> bool:
    """Whether it is the gradient of a leaf that the model has made for itself, as checkpointing needs one."""
    trace, record = graph.trace, graph.trace.ops[end.op]
    if record.kind != "gradient" or record.scope.module or not record.name.rpartition(".grad")[0]:
        return False
    parts = {end.value, *trace.values[end.value].parents}
    for op in reversed(trace.ops[: end.op]):
        for slot, value in op.outputs.items() if op.kind == "op" and op.phase == "backward" else ():
            if value in parts and (leaf := op.inputs.get(slot.removeprefix("grad."))) is not None:
                maker = graph.producer.get(leaf)
                return maker is not None and trace.ops[maker].scope.call >= 0
    return False
