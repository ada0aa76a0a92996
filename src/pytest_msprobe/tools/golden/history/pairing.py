"""Line up the steps and the parameters of a run's history with those of its golden."""

from __future__ import annotations

from typing import NamedTuple

from msgspec import structs

from pytest_msprobe.trace.history import GROUPS, UPDATES, StepRecord, step_records
from pytest_msprobe.trace.records import Op, Trace, Value


class EarlyUpdate(NamedTuple):
    """An update that one run made before the other's history begins."""

    op: Op
    in_golden: bool


def align_first_steps(
    actual: Trace, golden: Trace
) -> tuple[list[StepRecord], list[StepRecord], list[EarlyUpdate]]:
    """Return both histories' steps from the first that both have, and the updates that came before it.

    The golden's parameters and buffers get the names that they have in this run.
    """
    ours = step_records(actual)
    theirs = step_records(golden)
    start = max(ours[0].step, theirs[0].step)
    early = [EarlyUpdate(op, in_golden=False) for op in _updates_until(ours, start)]
    early += [EarlyUpdate(op, in_golden=True) for op in _updates_until(theirs, start)]
    ours = _steps_from(ours, start)
    theirs = _steps_from(theirs, start)
    longer = max(ours, theirs, key=len)
    if len(ours) != len(theirs) and _is_after_last_step(longer[-1]):
        longer.pop()
    new_names = _find_new_names(ours[0], theirs[0], "parameter")
    if new_names:
        # A history that starts late has no buffers before its first step, so that step's are used.
        first = 1 if min(len(ours), len(theirs)) > 1 else 0
        new_names |= _find_new_names(ours[first], theirs[first], "buffer")
        for record in theirs:
            _rename_state_in_record(record, new_names)
    return ours, theirs, early


def _updates_until(records: list[StepRecord], step: int) -> list[Op]:
    return [op for record in records if record.step <= step for op in record.updates]


def _steps_from(records: list[StepRecord], step: int) -> list[StepRecord]:
    """Return the records from this step on, or the last one if the history ends before it."""
    return [record for record in records if record.step >= step] or records[-1:]


def _is_after_last_step(record: StepRecord) -> bool:
    """Whether a record is no real step, but only what the block did after its last one."""
    return any(op.arguments.get(UPDATES) == 0 for op in record.of("optimizer").values())


def _values_by_name(record: StepRecord, category: str) -> dict[str, Value]:
    return {name: value for name in record.of(category) if (value := record.get(category, name))}


def _find_new_names(ours: StepRecord, theirs: StepRecord, category: str) -> dict[str, str]:
    """Map the golden's names to this run's, for tensors that were renamed, as by moving a layer.

    If all shapes agree in order, tensors are paired by position. Otherwise each takes a new one of its
    shape, and one with the same bits if there is any.
    """
    actual = _values_by_name(ours, category)
    golden = _values_by_name(theirs, category)
    if actual.keys() == golden.keys():
        return {}
    if [value.shape for value in actual.values()] == [value.shape for value in golden.values()]:
        return dict(zip(golden, actual, strict=True))
    unpaired = {name: value for name, value in actual.items() if name not in golden}
    new_names = {}
    for name, value in golden.items():
        same_shape = [key for key, other in unpaired.items() if other.shape == value.shape]
        if name not in actual and same_shape:
            same_bits = [key for key in same_shape if unpaired[key].content == value.content]
            new_names[name] = (same_bits or same_shape)[0]
            del unpaired[new_names[name]]
    return new_names


def _rename_state_in_record(record: StepRecord, new_names: dict[str, str]) -> None:
    for category in ("parameter", "buffer"):
        record.ops[category] = {new_names.get(name, name): op for name, op in record.of(category).items()}
    for number, op in enumerate(record.updates):
        groups = {new_names.get(name, name): group for name, group in op.arguments[GROUPS].items()}
        record.updates[number] = structs.replace(op, arguments=op.arguments | {GROUPS: groups})
