"""Compare the dropout rates of a rewrite and its reference, which both run with dropout off."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence

from pytest_msprobe.judge.verdict import Finding
from pytest_msprobe.trace.builder import Dropout
from pytest_msprobe.trace.renaming import Renaming


def other_rates(ours: Sequence[Dropout], theirs: Sequence[Dropout], renaming: Renaming) -> list[Finding]:
    """The first difference, if there is one. A rewrite may move, split, reorder or fuse its dropout."""
    differences = (
        *_paired(ours, theirs, lambda call: call.content, lambda call: call.content),
        *_paired(ours, theirs, _module, lambda call: renaming.renamed(_module(call))),
        *_overall(ours, theirs),
    )
    detail = "the reference drops at another rate"
    return [
        Finding(call.op, "arguments", detail, 0, changes={"p": (old, new)})
        for call, old, new in differences[:1]
    ]


def _module(call: Dropout) -> str:
    return call.op.scope.module


def _grouped(calls: Sequence[Dropout], key: Callable[[Dropout], Hashable]) -> dict[Hashable, list[Dropout]]:
    groups: dict[Hashable, list[Dropout]] = defaultdict(list)
    for call in calls:
        if call.rate and (group := key(call)):
            groups[group].append(call)
    return groups


def _paired(
    ours: Sequence[Dropout],
    theirs: Sequence[Dropout],
    our_key: Callable[[Dropout], Hashable],
    their_key: Callable[[Dropout], Hashable],
) -> Iterator[tuple[Dropout, float, float]]:
    """Calls that both sides make as often on the same tensor, or in the same module, at other rates."""
    groups = _grouped(theirs, their_key)
    for key, calls in _grouped(ours, our_key).items():
        rates = sorted(call.rate for call in groups.get(key, ()))
        if len(rates) == len(calls):
            for call, old in zip(sorted(calls, key=lambda call: call.rate), rates, strict=True):
                if call.rate != old:
                    yield call, old, call.rate


def _overall(ours: Sequence[Dropout], theirs: Sequence[Dropout]) -> Iterator[tuple[Dropout, float, float]]:
    """A rate that one side uses for more calls, and for more elements, than the other does."""
    new, old = (_grouped(calls, lambda call: call.rate) for calls in (ours, theirs))
    added = [call for rate, calls in new.items() for call in _surplus(calls, old.get(rate, []))]
    lost = [call for rate, calls in old.items() for call in _surplus(calls, new.get(rate, []))]
    if added:
        yield added[0], lost[0].rate if lost else 0.0, added[0].rate
    elif lost:
        yield lost[0], lost[0].rate, 0.0


def _surplus(calls: list[Dropout], others: list[Dropout]) -> list[Dropout]:
    if len(calls) <= len(others):
        return []
    if others and not all(call.elements for call in calls + others):
        return []
    if others and sum(call.elements for call in calls) == sum(call.elements for call in others):
        return []
    modules = set(map(_module, others))
    return sorted(calls, key=lambda call: _module(call) in modules)
