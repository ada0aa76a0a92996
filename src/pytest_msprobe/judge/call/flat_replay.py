"""A recorded call that the judge can run again, with flat float64 arrays going in and out."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import cached_property
from typing import Any, Protocol, TypeVar

import numpy as np

from pytest_msprobe.judge.call.distance import SHORT_TAIL, TAIL, wide
from pytest_msprobe.judge.call.judge import CallJudge
from pytest_msprobe.judge.call.replay import Arrays, CannotReplay, Opaque, ReplayableCall, Way
from pytest_msprobe.judge.rules import RuleBook
from pytest_msprobe.trace.dtypes import FLOATS
from pytest_msprobe.trace.records import Array, Op, Trace
from pytest_msprobe.trace.slots import written_slot

T = TypeVar("T")


class RecordedCall(Protocol):
    """A call with its tensors. Arrays are flat float64, in logical order, and keyed by slot."""

    def inputs(self) -> Arrays:
        """As they were before the call. From now on it keeps copies of them."""

    def outputs(self) -> Arrays: ...

    def run_unwatched(self, work: Callable[[], T]) -> T:
        """Run out of sight of every recorder, and without a trace in the test's own state."""


class FlatReplay:
    """Reruns one recorded call for the judge of a run, with all arrays flat and in float64.

    ``on_baseline`` gives the same call as a ``ReplayableCall``, or raises CannotReplay.
    """

    def __init__(self, call: RecordedCall, on_baseline: Callable[[], ReplayableCall]) -> None:
        self.call = call
        self._on_baseline = on_baseline
        self.inputs = call.inputs
        self.outputs = call.outputs

    @cached_property
    def _subject(self) -> ReplayableCall:
        return self._on_baseline()

    def is_opaque(self) -> bool:
        """Whether it cannot be run again until the user gives it a reference."""
        try:
            self._on_baseline()
        except CannotReplay as reason:
            return isinstance(reason, Opaque)
        return False

    def attempt(self, work: Callable[[], T]) -> T | None:
        """Do something with the call, aside. None if the call cannot be done again in that way."""

        def guarded() -> T | None:
            try:
                with np.errstate(all="ignore"):
                    return work()
            except CannotReplay:
                return None

        return self.call.run_unwatched(guarded)

    def examination(self, op: Op, trace: Trace) -> CallJudge:
        """The check of the call on its own inputs. Make it and use it within ``attempt``."""
        has_hashes = trace.options.get("summaries") != "device"
        tail = SHORT_TAIL if trace.options.get("store") == "tensor" else TAIL
        return CallJudge(
            op, trace.values, self._on_baseline(), RuleBook((), ""), as_recorded=has_hashes, tail=tail
        )

    def rerun(
        self, way: Way, inputs: Arrays | None = None, arguments: Mapping[str, Any] | None = None, op: str = ""
    ) -> Arrays | None:
        """Run it with some inputs or arguments replaced, or run ``op`` in its place."""
        return self.attempt(lambda: self._rerun(way, inputs or {}, arguments or {}, op))

    def _rerun(self, way: Way, inputs: Arrays, arguments: Mapping[str, Any], op: str) -> Arrays:
        subject = self._subject.altered(arguments, op) if arguments or op else self._subject
        forms = self._subject.arguments()
        given = {}
        # The copies go in too, since later ops may have overwritten the tensors themselves.
        for slot, flat in {**self.inputs(), **inputs}.items():
            if slot in forms and (slot in inputs or forms[slot].dtype.name in FLOATS):
                given[slot] = _shaped(flat, forms[slot])
        found = dict(subject.redo(way, given))
        for slot in self._subject.undeclared_writes():  # an argument that this run left alone
            if slot in forms:
                found.setdefault(written_slot(slot), given.get(slot, forms[slot]))
        return {slot: wide(array) for slot, array in found.items()}


def _shaped(flat: Array, like: Array) -> Array:
    paired = flat.view(np.complex128) if like.dtype.kind == "c" else flat
    if paired.size != like.size:
        raise CannotReplay("it cannot be given a tensor of another size")
    return paired.reshape(like.shape)
