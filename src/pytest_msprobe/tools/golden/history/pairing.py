"""Line up the course of a run with that of its golden."""

from __future__ import annotations

from msgspec.structs import replace

from pytest_msprobe.trace.history import GROUPS, UPDATES, Moment, moments
from pytest_msprobe.trace.records import Op, Trace


def aligned(actual: Trace, golden: Trace) -> tuple[list[Moment], list[Moment], list[tuple[Op, bool]]]:
    """The steps of both, from the first that both have, and with this run's names for the parameters.

    The third list has the updates that one side made before that, and whether it was the golden.
    """
    ours = moments(actual)
    theirs = moments(golden)
    start = max(ours[0].step, theirs[0].step)
    early = [
        (op, side is theirs) for side in (ours, theirs) for m in side if m.step <= start for op in m.updates
    ]
    ours, theirs = ([m for m in side if m.step >= start] or side[-1:] for side in (ours, theirs))
    if len(ours) != len(theirs) and _is_idle((longer := max(ours, theirs, key=len))[-1]):
        longer.pop()
    first = (
        min(len(ours), len(theirs), 2) - 1
    )  # a course that starts late has no buffers before its first step
    parameters = _renamed(ours[0], theirs[0], "parameter")
    buffers = _renamed(ours[first], theirs[first], "buffer") if parameters else {}
    for moment in theirs if parameters else ():
        _rename(moment, parameters | buffers)
    return ours, theirs, early


def _is_idle(moment: Moment) -> bool:
    """Whether it is only what the block did after its last step."""
    return any(op.arguments.get(UPDATES) == 0 for op in moment.of("optimizer").values())


def _renamed(ours: Moment, theirs: Moment, sort: str) -> dict[str, str]:
    """The golden's tensors that this run has under another name, as after moving a layer."""
    mine, golden = (
        {name: v for name in side.of(sort) if (v := side.get(sort, name))} for side in (ours, theirs)
    )
    if mine.keys() == golden.keys():
        return {}
    if [value.shape for value in mine.values()] == [value.shape for value in golden.values()]:
        return dict(zip(golden, mine, strict=True))
    new = {name: value for name, value in mine.items() if name not in golden}
    found = {}
    for name, value in golden.items():
        alike = [key for key, other in new.items() if other.shape == value.shape]
        if name not in mine and alike:
            found[name] = next((key for key in alike if new[key].content == value.content), alike[0])
            del new[found[name]]
    return found


def _rename(moment: Moment, renamed: dict[str, str]) -> None:
    for sort in ("parameter", "buffer"):
        moment.ops[sort] = {renamed.get(name, name): op for name, op in moment.of(sort).items()}
    for number, op in enumerate(moment.updates):
        groups = {renamed.get(name, name): group for name, group in op.arguments[GROUPS].items()}
        moment.updates[number] = replace(op, arguments=op.arguments | {GROUPS: groups})
