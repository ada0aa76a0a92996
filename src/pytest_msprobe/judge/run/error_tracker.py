"""What is known so far about each value of the running trace."""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from pytest_msprobe.judge.codes import Status
from pytest_msprobe.judge.limits import drawn_as, rounding
from pytest_msprobe.judge.measure import Difference, measure
from pytest_msprobe.judge.op_traits import Trait, traits_of
from pytest_msprobe.trace.dtypes import FLOATS, canonical, eps_of
from pytest_msprobe.trace.fingerprint import MASK_BELOW, WHOLE_FLOATS
from pytest_msprobe.trace.records import Array, Op, Trace, Value

LONGEST_CHAIN = 2000


class ErrorState(Struct, frozen=True, gc=False):
    """What is known of one value's error. A value that was not measured inherits from its sources."""

    error: float = 0.0
    noise: float = 0.0  # the part of the error that no change to the program accounts for
    peak: float = 0.0
    eps: float = 0.0  # the coarsest rounding upstream
    measured: bool = False
    unpaired: bool = False  # an op with no partner lies between it and the nearest measured values
    faulty: bool = False  # it differs because of a fault that has been named
    excused: bool = False  # from the ceiling: a rule, a near tie or training accounts for a large error
    diverged: bool = False  # it differs in a way that no error figure describes: an index, a shape
    obscured: bool = False  # a near tie or an accepted change gives it an error that would hide an edit
    # Changes to the program, by their numbers in the judge's list.
    changes: frozenset[int] = frozenset()  # that make it differ
    padded: frozenset[int] = frozenset()  # that make it differ only in positions that do not count
    rewrite: int | None = None  # the latest that has changed only the rounding

    @property
    def wrong(self) -> bool:
        """Whether a fault or a change upstream is known to make it differ."""
        return self.faulty or bool(self.changes)


def merge(standings: Iterable[ErrorState]) -> ErrorState:
    """What an op's output inherits from its inputs."""
    error = noise = peak = eps = 0.0
    unpaired = faulty = excused = diverged = obscured = False
    changes = padded = frozenset[int]()
    rewrite = None
    for s in standings:
        error = max(error, s.error)
        noise = max(noise, s.noise)
        peak = max(peak, s.peak)
        eps = max(eps, s.eps)
        unpaired |= s.unpaired
        faulty |= s.faulty
        excused |= s.excused
        diverged |= s.diverged
        obscured |= s.obscured
        if s.changes or s.padded:
            changes = changes | s.changes
            padded = padded | s.padded
        if s.rewrite is not None:
            rewrite = max(rewrite or 0, s.rewrite)
    flags = unpaired, faulty, excused, diverged, obscured
    return ErrorState(error, noise, peak, eps, False, *flags, changes, padded, rewrite)


class ListOpInputs:
    """Groups the errors of a list op's inputs by their position in the lists.

    A list op such as ``_foreach_add_`` is many ops side by side, one per position.
    """

    def __init__(self, op: Op, inputs: Mapping[str, ErrorState]) -> None:
        self._lanes: dict[str, list[ErrorState]] = {}
        optimizer = "gradients.0" in inputs  # one of MindSpore's, which is recorded as one op
        if (optimizer or Trait.LIST_OP in traits_of(op.op)) and op.phase == "forward":
            for slot, standing in inputs.items():
                self._lanes.setdefault(slot.partition(".")[2], []).append(standing)

    def merged(self, slot: str) -> ErrorState | None:
        """Of the inputs behind one output. None if that is all of them."""
        lane = self._lanes.get(slot.rpartition(".")[2])
        return merge([*lane, *self._lanes.get("", ())]) if lane else None


class Dataflow:
    """A trace, and which op made each of its values."""

    def __init__(self, trace: Trace) -> None:
        self.trace = trace
        self.producer: dict[int, int] = {}

    def note(self, index: int) -> None:
        op = self.trace.ops[index]
        if op.kind == "op":
            for value in set(op.outputs.values()) - set(op.inputs.values()):
                self.producer.setdefault(value, index)

    def chain(self, value: int, known: Callable[[int], bool]) -> tuple[list[int], set[int]]:
        """The ops between a value and its nearest known ancestors, in order; and those ancestors."""
        ops: set[int] = set()
        roots = set()
        seen = {value}
        todo = [value]
        while todo and len(ops) < LONGEST_CHAIN:
            current = todo.pop()
            if known(current):
                roots.add(current)
                continue
            sources = set(self.trace.values[current].parents)
            if (index := self.producer.get(current)) is not None:
                ops.add(index)
                sources.update(self.trace.ops[index].inputs.values())
            todo.extend(sources - seen)
            seen |= sources
        return sorted(ops), roots


class ErrorTracker:
    """Tracks which values are paired with the golden's, how they differ, and the error of each."""

    def __init__(self, actual: Trace, golden: Trace, any_dtype: bool) -> None:
        self.any_dtype = any_dtype  # the two runs are meant to differ in their floating-point types
        # Of a value that has no summary on one side.
        by_form = golden.options.get("store") == "structure"
        self.unmeasured_status: Status = "passed" if by_form else "not compared"
        self.stored = False  # the run is over, so no op can be run again
        self.actual = Dataflow(actual)
        self.golden = Dataflow(golden)
        for index in range(len(golden.ops)):
            self.golden.note(index)
        self.arrays: Mapping[int, Array] = {}  # the tensors of the op being judged
        self.partner: dict[int, int] = {}
        self.paired: set[tuple[int, int]] = set()
        self.counterpart: dict[int, int] = {}  # the run's value by the golden's
        self.measured_golden: set[int] = set()
        self.worst = 0.0  # the largest healthy error in the forward pass
        self.worst_small = 0.0  # the same among tensors small enough to be read as Python numbers
        self.recent: deque[float] = deque(maxlen=16)  # the latest healthy errors in the forward pass
        self.coarsest = 0.0
        self.forked = False  # a near tie fell the other way, so control flow may differ from here
        self.reshaped = False  # and shapes differ too, so arguments may
        self.ruled = False  # a rule has let an error pass that the automatic limits would not
        self.trained = False  # gradients may have fed errors back into the weights
        self._standings: dict[int, ErrorState] = {}
        self._differences: dict[tuple[int, int], Difference] = {}

    def elements(self, ours: int, theirs: int) -> tuple[Array | None, Array | None]:
        value = self.actual.trace.values[ours]
        array = self.arrays.get(ours, self.actual.trace.elements(value))
        return array, None if array is None else self.golden.trace.elements(self.golden.trace.values[theirs])

    def comparable(self, ours: Value, theirs: Value) -> tuple[Value, Value]:
        if self.any_dtype and ours.dtype in FLOATS and theirs.dtype in FLOATS:
            coarser = max(ours.dtype, theirs.dtype, key=eps_of)
            return replace(ours, dtype=coarser), replace(theirs, dtype=coarser)
        return ours, theirs

    def difference(self, ours: int, theirs: int) -> Difference | None:
        if (ours, theirs) not in self._differences:
            values = self.comparable(self.actual.trace.values[ours], self.golden.trace.values[theirs])
            found = measure(*values)
            if found is None:
                return None
            if not found.identical and not found.mismatch:
                arrays = self.elements(ours, theirs)
                found = found if arrays[1] is None else measure(*values, *arrays) or found
            if self.any_dtype and found.mask_error:  # each dtype has its own lowest number to mask with
                found = replace(found, error=found.distance / found.scale, mask_error=0.0, peak=0.0)
            self._differences[ours, theirs] = found
        return self._differences[ours, theirs]

    def error(self, ours: int, theirs: int) -> float:
        difference = self.difference(ours, theirs)
        return difference.error if difference else 0.0

    def standing(self, index: int) -> ErrorState:
        if index not in self._standings:
            # Parents come first, and without recursion: a buffer may have been written a million times.
            values = self.actual.trace.values
            todo = [index]
            while todo:
                if missing := [p for p in values[todo[-1]].parents if p not in self._standings]:
                    todo.extend(missing)
                else:
                    current = todo.pop()
                    self._standings[current] = self._derive(current)
        return self._standings[index]

    def unmeasured_ancestry(self, index: int) -> tuple[list[int], set[int]]:
        return self.actual.chain(index, lambda value: self.standing(value).measured)

    def unmeasured_golden_ops(self, index: int) -> list[int]:
        return self.golden.chain(index, self.measured_golden.__contains__)[0]

    def stretches(self, ours: int, theirs: int) -> tuple[list[int], list[int]]:
        """The ops of the run and of the golden between two values and the last that were measured."""
        return self.unmeasured_ancestry(ours)[0], self.unmeasured_golden_ops(theirs)

    def _derive(self, index: int) -> ErrorState:
        values = self.actual.trace.values
        value = values[index]
        merged = merge(self._standings[parent] for parent in value.parents)
        error = self.summed_error(index, lambda parent: self._standings[parent].error)
        noise = error
        if merged.changes:
            noise = self.summed_error(index, lambda parent: self._standings[parent].noise)
        return replace(merged, error=error, noise=noise, eps=max(merged.eps, eps_of(value.dtype)))

    def summed_error(self, index: int, error_of: Callable[[int], float]) -> float:
        """Absolute errors add up, however much the parts cancel."""
        values = self.actual.trace.values
        value = values[index]
        total = 0.0
        for parent in value.parents:
            summary = values[parent].summary
            total += (error_of(parent) + eps_of(value.dtype) / 4) * (summary.norm if summary else 0.0)
        worst = max(map(error_of, value.parents), default=0.0)
        own = value.summary.norm if value.summary else 0.0
        return max(total / own, worst) if own and not math.isnan(total) else worst

    def inherit(self, op: Op, *, paired: bool) -> None:
        """For outputs with nothing to be measured against."""
        inputs = {slot: self.standing(value) for slot, value in op.inputs.items()}
        everything = merge(inputs.values())
        lanes = ListOpInputs(op, inputs)
        for slot, index in op.outputs.items():
            if index in self._standings:
                continue
            inherited = lanes.merged(slot) or everything
            eps = max(inherited.eps, eps_of(self.actual.trace.values[index].dtype))
            self._standings[index] = replace(inherited, eps=eps, unpaired=inherited.unpaired or not paired)

    def condemn(self, index: int) -> None:
        """It is wrong, whatever it measures."""
        self._standings[index] = replace(self.standing(index), faulty=True)

    def mark(self, index: int, change: int) -> None:
        """It differs because of this change, which travels with what is computed from it."""
        standing = self.standing(index)
        self._standings[index] = replace(standing, changes=standing.changes | {change})

    def stands_for_another(self, ours: int, theirs: int) -> bool:
        """Whether a value whose own error proves nothing is paired with one that is unlike ``theirs``."""
        partner = self.partner.get(ours, theirs)
        values = self.golden.trace.values
        if partner == theirs or not self.standing(ours).obscured:
            return False
        difference = measure(values[partner], values[theirs])
        return difference is not None and difference.error > rounding(eps_of(values[theirs].dtype))

    def link(self, ours: int, theirs: int) -> None:
        """Note that two values stand in the same place, whether or not they agree."""
        self.partner[ours] = theirs
        self.counterpart[theirs] = ours

    def settle(
        self, ours: int, theirs: int, flags: ErrorState, phase: str = "", counted: Difference | None = None
    ) -> None:
        """Pair two values, and make their difference, or that of their counted part, what ops inherit."""
        self.link(ours, theirs)
        self.paired.add((ours, theirs))
        difference = self.difference(ours, theirs)
        value = self.actual.trace.values[ours]
        if difference is None:
            return
        self.measured_golden.add(theirs)
        eps = max(flags.eps, eps_of(value.dtype))
        self.coarsest = max(self.coarsest, eps)
        if difference.identical:
            self._standings[ours] = ErrorState(eps=eps, measured=True)
            return
        difference = counted or difference
        eps = max(eps, eps_of(drawn_as(value, self.golden.trace.values[theirs])))
        discrete = value.dtype not in FLOATS and not difference.identical
        diverged = not flags.wrong and (discrete or difference.error > 1e30)
        self.forked |= diverged
        self.reshaped |= diverged and difference.mismatch == "shape" and phase == "forward"
        error = 0.0 if diverged else difference.error
        self._standings[ours] = replace(
            flags,
            error=error,
            noise=flags.noise if flags.wrong else error,
            peak=difference.peak,
            eps=eps,
            measured=True,
            unpaired=False,
            # Training feeds every flipped tie back into the weights, and no ceiling holds after that.
            excused=flags.excused or diverged or phase == "backward",
            diverged=diverged,
            obscured=flags.obscured or diverged,
        )
        if flags.wrong:
            return
        if value.size <= WHOLE_FLOATS:
            self.worst_small = max(self.worst_small, error)
        if phase == "forward":
            self.worst = max(self.worst, error)
            self.recent.append(error)

    def changes(self, op: Op, golden: Op) -> tuple[dict[str, tuple[Any, Any]], float]:
        """The arguments that changed, as (old, new); and the error of those computed from tensors."""
        changes: dict[str, tuple[Any, Any]] = {}
        drift = 0.0
        if op.arguments != golden.arguments:
            for key in {**golden.arguments, **op.arguments}:
                old = golden.arguments.get(key, ...)
                new = op.arguments.get(key, ...)
                if old != new and not (self.any_dtype and _follows_dtype(old) and _follows_dtype(new)):
                    gap = _computed_gap(old, new)
                    if gap <= min(16 * max(self.worst_small, 1e-7), 0.05):
                        drift = max(drift, gap)
                    else:
                        changes[key] = old, new
        if op.autocast != golden.autocast and not self.any_dtype:
            changes["autocast"] = golden.autocast, op.autocast
        return changes, drift


def _follows_dtype(argument: object) -> bool:
    if isinstance(argument, float):
        return argument <= MASK_BELOW
    return isinstance(argument, str) and canonical(argument.strip("<>")) in FLOATS


def _computed_gap(old: object, new: object) -> float:
    """A float with many digits came from ``item()`` and inherits its error; nobody types one."""
    if (
        isinstance(old, float)
        and isinstance(new, float)
        and old
        and any(float(f"{x:.4g}") != x for x in (old, new))
    ):
        return abs(new - old) / abs(old)
    return math.inf
