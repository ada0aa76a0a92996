"""Which optimizers updated in a step, and with which settings. These are facts, whatever the rounding."""

from __future__ import annotations

import math
import re
from collections import defaultdict
from dataclasses import dataclass, field
from itertools import zip_longest
from typing import Any

from pytest_msprobe.judge.rules import RuleBook
from pytest_msprobe.judge.verdict import Finding
from pytest_msprobe.trace.history import GROUPS, UPDATES, Moment
from pytest_msprobe.trace.records import Op

_OF_GROUP = re.compile(r" of group (\d+)$")
# A program or its schedule sets these. An optimizer may keep others that it has computed from tensors.
_CHOSEN = re.compile("lr|learning_rate|eps|beta|weight_decay|momentum|dampening|alpha|rho")


@dataclass
class UpdatePair:
    """This run's update and the golden's, for the parameters that are in the same groups of both."""

    ours: Op | None
    theirs: Op | None
    groups: tuple[int, int] | None = None  # None for all of them, by their numbers
    parameters: list[str] = field(default_factory=list)


def by_position(ours: Moment, theirs: Moment) -> list[UpdatePair]:
    """For steps that list no updates."""
    return [
        UpdatePair(*ops)
        for ops in zip(ours.of("optimizer").values(), theirs.of("optimizer").values(), strict=False)
    ]


def paired(ours: Moment, theirs: Moment) -> list[UpdatePair]:
    """Parameter by parameter, so that neither the order of optimizers nor that of their groups matters."""
    mine = _by_parameter(ours)
    golden = _by_parameter(theirs)
    pairs: dict[tuple[int, int, int, int], UpdatePair] = {}
    for name in golden | mine:
        for op, old in zip_longest(mine.get(name, ()), golden.get(name, ())):
            groups = op.arguments[GROUPS][name] if op else 0, old.arguments[GROUPS][name] if old else 0
            pairs.setdefault((id(op), id(old), *groups), UpdatePair(op, old, groups)).parameters.append(name)
    # If only some of an update's parameters have no partner, it is their gradients that are missing.
    matched = {
        id(op) for pair in pairs.values() if pair.ours and pair.theirs for op in (pair.ours, pair.theirs)
    }
    return [p for p in pairs.values() if (p.ours and p.theirs) or id(p.ours or p.theirs) not in matched]


def _by_parameter(moment: Moment) -> dict[str, list[Op]]:
    found = defaultdict(list)
    for op in moment.updates:
        for name in op.arguments[GROUPS]:
            found[name].append(op)
    return found


def _as_call(update: Op) -> Op:
    return Op(update.name, update.name, update.scope, location=update.location)


def is_ignored(update: Op, rules: RuleBook) -> bool:
    return rules.ignores(_as_call(update), "float64")


def one_sided(update: Op, *, in_golden: bool) -> Finding:
    has, lacks = ("the golden", "this run") if in_golden else ("this run", "the golden")
    detail = f"{has} has an update by {update.name} here, and {lacks} has none"
    finding = Finding(_as_call(update), "structure", detail, position=0)
    finding.headline = f"{update.name} updates only in {has}, at step {update.scope.step}"
    return finding


def other_kind(pair: UpdatePair) -> bool:
    assert pair.ours and pair.theirs
    return pair.ours.name.rstrip("0123456789") != pair.theirs.name.rstrip("0123456789")


def replaced(pair: UpdatePair) -> Finding:
    assert pair.ours and pair.theirs
    ours = pair.ours.name
    theirs = pair.theirs.name
    finding = Finding(
        _as_call(pair.ours), "structure", f"the golden's {theirs} makes another update", position=0
    )
    finding.headline = f"{ours} takes the place of {theirs}, at step {pair.ours.scope.step}"
    return finding


def changed_settings(pair: UpdatePair, inherited: float) -> Finding | None:
    """Only those that both have count, since releases add settings. ``inherited`` is the runs' drift."""
    assert pair.ours and pair.theirs
    ours = pair.ours.arguments
    theirs = pair.theirs.arguments
    suffix = ""
    if pair.groups is not None:
        ours = _of_group(ours, pair.groups[0])
        theirs = _of_group(theirs, pair.groups[1])
        suffix = f" of group {pair.groups[0]}" if pair.groups[0] else ""
    changes = {}
    for key, then in theirs.items():
        most = 1e-4 if _CHOSEN.match(key) and pair.groups is not None else 0.05
        if key in ours and key != UPDATES and not _same(ours[key], then, min(16 * inherited, most)):
            changes[key + suffix] = then, ours[key]
    if not changes:
        return None
    finding = Finding(
        _as_call(pair.ours), "arguments", "its settings are not the golden's", position=0, changes=changes
    )
    finding.headline = f"{pair.ours.name} has another {next(iter(changes))}, at step {pair.ours.scope.step}"
    return finding


def _of_group(settings: dict[str, Any], group: int) -> dict[str, Any]:
    own = {}
    for key, value in settings.items():
        found = _OF_GROUP.search(key)
        if key != GROUPS and (int(found[1]) if found else 0) == group:
            own[_OF_GROUP.sub("", key)] = value
    return own


def _same(now: Any, then: Any, drift: float) -> bool:
    """A setting with many digits may have been computed from tensors, and then has their ``drift``."""
    if isinstance(now, list) and isinstance(then, list) and len(now) == len(then):
        return all(_same(ours, theirs, drift) for ours, theirs in zip(now, then, strict=True))
    if isinstance(now, float) and isinstance(then, float):
        typed = all(float(f"{number:.4g}") == number for number in (now, then))
        return math.isclose(now, then, rel_tol=1e-6 + (0 if typed else drift))
    return bool(now == then)
