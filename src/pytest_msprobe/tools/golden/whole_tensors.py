"""Collect each step's whole parameters and gradients: from a golden's ops, and from the ranks' shards."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from msgspec import structs

from pytest_msprobe.judge.op_traits import Trait, traits_of
from pytest_msprobe.trace.records import Op, Trace, Value
from pytest_msprobe.trace.shards import Role, ShardSummary
from pytest_msprobe.trace.slots import argument_slot, is_written_slot

Copies = dict[
    tuple[int, ...], ShardSummary
]  # each whole copy of one tensor, by the ranks that hold its shards


class TensorKey(NamedTuple):
    """Identifies a parameter's initial value, its gradient in one step, or its value after that step."""

    step: int
    role: Role
    name: str  # of the parameter


def from_golden(golden: Trace) -> dict[TensorKey, Value]:
    """Return the parameters and gradients of a single process's golden.

    A gradient is taken as the optimizer saw it: after any clipping, and before any zeroing.
    """
    collector = _Collector(golden)
    parameters = set(collector.names.values())
    parameters -= {value.name for value in golden.values if value.origin == "buffer"}
    for op in golden.ops:
        for slot, index in op.outputs.items():
            collector.add_output(op, slot, index)
    return {
        key: value
        for key, value in collector.found.items()
        if key.name in parameters and value.summary and value.summary.sketch is not None
    }


class _Collector:
    """Follows parameters and gradients through a golden's ops, each write to which makes a new value."""

    def __init__(self, golden: Trace) -> None:
        self._values = golden.values
        self.found: dict[TensorKey, Value] = {}
        self.names: dict[int, str] = {}  # by value index, the parameter of which it is a version
        self._gradient_keys: dict[int, TensorKey] = {}  # the same for the versions of gradients
        self._latest: dict[str, int] = {}  # by parameter, the index in its last state record
        self._updated: set[tuple[int, str]] = set()  # each step and parameter that has been written to
        for index, value in enumerate(golden.values):
            if value.name and value.origin != "buffer":
                self.names[index] = value.name
                if value.origin == "parameter":
                    self.found.setdefault(TensorKey(golden.first_step, "initial", value.name), value)

    def add_output(self, op: Op, slot: str, index: int) -> None:
        """Take one output of an op, if it is a new version of a parameter or of a gradient."""
        step = op.scope.step
        name = op.name.partition("#")[0]
        overwritten = op.inputs.get(argument_slot(slot)) if is_written_slot(slot) else None
        gradient = None
        if overwritten is not None and Trait.ZEROES not in traits_of(op.op):
            gradient = self._gradient_keys.get(overwritten)
        if op.kind == "gradient":
            gradient = TensorKey(step, "gradient", name.removesuffix(".reduced").removesuffix(".grad"))
        elif op.kind == "state" and not name.endswith(".grad.final"):
            if self._latest.get(name) != index:
                self.found[TensorKey(step, "parameter", name)] = self._values[index]
                self._latest[name] = index
        elif overwritten in self.names:
            self.names[index] = self.names[overwritten]
            self._updated.add((step, self.names[overwritten]))
        # What happens to a gradient after its parameter's update has had no effect on that.
        if gradient is not None and gradient.step == step and (step, gradient.name) not in self._updated:
            self.found[gradient] = self._values[index]
            self._gradient_keys[index] = gradient


def from_shards(shards_by_rank: Mapping[int, Sequence[ShardSummary]]) -> dict[TensorKey, Copies]:
    """Add up the ranks' shards to whole copies of each tensor. A copy that lacks a shard is left out."""
    groups: dict[TensorKey, dict[tuple[int, ...], list[ShardSummary]]] = defaultdict(
        lambda: defaultdict(list)
    )
    for rank, shards in shards_by_rank.items():
        for shard in shards:
            groups[TensorKey(shard.step, shard.role, shard.name)][shard.sharers or (rank,)].append(shard)
    return {
        key: {ranks: _add_up(shards) for ranks, shards in copies.items() if len(shards) == len(ranks)}
        for key, copies in groups.items()
    }


def _add_up(shards: list[ShardSummary]) -> ShardSummary:
    return structs.replace(
        shards[0],
        sketch=np.sum([shard.sketch for shard in shards], axis=0).tolist(),
        nonfinite=sum(shard.nonfinite for shard in shards),
    )
