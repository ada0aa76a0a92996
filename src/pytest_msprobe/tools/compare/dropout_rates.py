"""Compare the dropout rates of a rewrite and its reference, which both run with dropout off."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence

from pytest_msprobe.judge.verdict import Finding
from pytest_msprobe.trace.builder import DropoutCall
from pytest_msprobe.trace.renaming import Renaming


def compare_dropout_rates(
    ours: Sequence[DropoutCall], theirs: Sequence[DropoutCall], renaming: Renaming
) -> list[Finding]:
    """Return a finding for the first dropout rate that differs, or an empty list.

    A rewrite may move, split, reorder or fuse its dropout. So calls are paired by their input, then by their
    module, and at last only the totals for each rate are compared.
    """
    differences = [
        *_differences_by_key(ours, theirs, lambda call: call.content, lambda call: call.content),
        *_differences_by_key(
            ours, theirs, _module_path_of, lambda call: renaming.renamed(_module_path_of(call))
        ),
        *_differences_in_totals(ours, theirs),
    ]
    if not differences:
        return []
    call, their_rate, our_rate = differences[0]
    detail = "the reference drops at another rate"
    return [Finding(call.op, "arguments", detail, position=0, changes={"p": (their_rate, our_rate)})]


def _module_path_of(call: DropoutCall) -> str:
    return call.op.scope.module


def _group_by(
    calls: Sequence[DropoutCall], key: Callable[[DropoutCall], Hashable]
) -> dict[Hashable, list[DropoutCall]]:
    """Group calls by a key, leaving out those with an empty key or a rate of zero."""
    groups: dict[Hashable, list[DropoutCall]] = defaultdict(list)
    for call in calls:
        if call.rate and (group := key(call)):
            groups[group].append(call)
    return groups


def _differences_by_key(
    ours: Sequence[DropoutCall],
    theirs: Sequence[DropoutCall],
    our_key: Callable[[DropoutCall], Hashable],
    their_key: Callable[[DropoutCall], Hashable],
) -> Iterator[tuple[DropoutCall, float, float]]:
    """Yield our call, their rate and our rate, where calls with the same key differ in rate.

    A key counts only if both sides have equally many calls with it.
    """
    groups = _group_by(theirs, their_key)
    for key, calls in _group_by(ours, our_key).items():
        rates = sorted(call.rate for call in groups.get(key, ()))
        if len(rates) == len(calls):
            for call, old in zip(sorted(calls, key=lambda call: call.rate), rates, strict=True):
                if call.rate != old:
                    yield call, old, call.rate


def _differences_in_totals(
    ours: Sequence[DropoutCall], theirs: Sequence[DropoutCall]
) -> Iterator[tuple[DropoutCall, float, float]]:
    """Yield a call, their rate and our rate, if one side uses some rate more than the other."""
    new, old = (_group_by(calls, lambda call: call.rate) for calls in (ours, theirs))
    added = [call for rate, calls in new.items() for call in _surplus_calls(calls, old.get(rate, []))]
    lost = [call for rate, calls in old.items() for call in _surplus_calls(calls, new.get(rate, []))]
    if added:
        yield added[0], lost[0].rate if lost else 0.0, added[0].rate
    elif lost:
        yield lost[0], lost[0].rate, 0.0


def _surplus_calls(calls: list[DropoutCall], others: list[DropoutCall]) -> list[DropoutCall]:
    """Return ``calls`` if they outnumber ``others``, and are not just the same dropout split up.

    Calls in modules in which the other side has none come first, as the likeliest to be the extra ones.
    """
    if len(calls) <= len(others):
        return []
    if others and not all(call.elements for call in calls + others):
        return []
    if others and sum(call.elements for call in calls) == sum(call.elements for call in others):
        return []
    modules = set(map(_module_path_of, others))
    return sorted(calls, key=lambda call: _module_path_of(call) in modules)
