"""Compare the optimizer updates of one step: which optimizers ran, their settings, and what they changed."""

from __future__ import annotations

import math
import re
from collections import defaultdict
from dataclasses import dataclass, field
from itertools import zip_longest
from typing import Any, NamedTuple

from pytest_msprobe.judge.measure import Difference
from pytest_msprobe.judge.rules import RuleBook
from pytest_msprobe.judge.verdict import Finding
from pytest_msprobe.tools.golden.history.limits import GROWTH, Sides
from pytest_msprobe.trace.fingerprint import estimate_norm
from pytest_msprobe.trace.history import GROUPS, UPDATES, StepRecord, sketch_of
from pytest_msprobe.trace.records import Op

_GROUP_SUFFIX = re.compile(r" of group (\d+)$")
# A program or its schedule sets these. An optimizer may keep others that it has computed from tensors.
_HYPERPARAMETER = re.compile("lr|learning_rate|eps|beta|weight_decay|momentum|dampening|alpha|rho")

# Settings always agree within this relative error. It is 8 epsilons of float32, in which a schedule may be
# computed or a setting may be held.
_SETTING_ROUNDING = 1e-6
# A setting with at most this many significant digits was typed, and has no drift. One with more may have
# been computed from tensors, as Prodigy's step size is.
_TYPED_DIGITS = 4
# The most drift that is allowed in a hyperparameter. A schedule that is off by one step changes the rate
# only slightly, and has to be caught however far the runs have drifted.
_MOST_HYPERPARAMETER_DRIFT = 1e-4
# The same for any other setting, which the optimizer may estimate from the gradients.
_MOST_COMPUTED_DRIFT = 0.05


@dataclass
class UpdatePair:
    """This run's update and the golden's, for the parameters that are in the same groups of both."""

    ours: Op | None
    theirs: Op | None
    groups: tuple[int, int] | None = None  # our group's number and the golden's; None compares all groups
    parameters: list[str] = field(default_factory=list)

    @property
    def has_other_class(self) -> bool:
        """Whether the two optimizers are of different classes. A name may end in a serial number."""
        assert self.ours and self.theirs
        return self.ours.name.rstrip("0123456789") != self.theirs.name.rstrip("0123456789")


class MeasuredUpdate(NamedTuple):
    """How far one step has moved a parameter in each run, and how the two movements differ."""

    our_norm: float
    golden_norm: float
    difference: Difference


def measure_update(name: str, now: Sides, before: Sides) -> MeasuredUpdate | None:
    """Measure a parameter's change in one step. None unless both runs have it before and after."""
    ours, theirs, ours_before, theirs_before = (side.get("parameter", name) for side in (*now, *before))
    if not (ours and theirs and ours_before and theirs_before):
        return None
    our_change = sketch_of(ours) - sketch_of(ours_before)
    golden_change = sketch_of(theirs) - sketch_of(theirs_before)
    our_norm = estimate_norm(our_change)
    golden_norm = estimate_norm(golden_change)
    scale = golden_norm or our_norm or 1.0
    distance = estimate_norm(our_change - golden_change)
    return MeasuredUpdate(our_norm, golden_norm, Difference(distance / scale, distance, scale))


def pair_by_position(ours: StepRecord, theirs: StepRecord) -> list[UpdatePair]:
    """Pair the optimizers of two steps in order. This is for steps that have no update records."""
    return [
        UpdatePair(*ops)
        for ops in zip(ours.of("optimizer").values(), theirs.of("optimizer").values(), strict=False)
    ]


def pair_by_parameter(ours: StepRecord, theirs: StepRecord) -> list[UpdatePair]:
    """Pair the updates of two steps by the parameters that they update.

    So neither the order of the optimizers nor that of their groups matters.
    """
    actual = _updates_by_parameter(ours)
    golden = _updates_by_parameter(theirs)
    pairs: dict[tuple[int, int, int, int], UpdatePair] = {}
    for name in golden | actual:
        for op, golden_op in zip_longest(actual.get(name, ()), golden.get(name, ())):
            our_group = op.arguments[GROUPS][name] if op else 0
            golden_group = golden_op.arguments[GROUPS][name] if golden_op else 0
            key = id(op), id(golden_op), our_group, golden_group
            pair = pairs.setdefault(key, UpdatePair(op, golden_op, (our_group, golden_group)))
            pair.parameters.append(name)
    # If only some of an update's parameters have no partner, it is their gradients that are missing.
    matched = {
        id(op) for pair in pairs.values() if pair.ours and pair.theirs for op in (pair.ours, pair.theirs)
    }
    return [p for p in pairs.values() if (p.ours and p.theirs) or id(p.ours or p.theirs) not in matched]


def _updates_by_parameter(record: StepRecord) -> dict[str, list[Op]]:
    found = defaultdict(list)
    for op in record.updates:
        for name in op.arguments[GROUPS]:
            found[name].append(op)
    return found


def as_call(update: Op) -> Op:
    """Return an op named for the optimizer, which is how reports and rules see an update."""
    return Op(update.name, update.name, update.scope, location=update.location)


def is_ignored(update: Op, rules: RuleBook) -> bool:
    """Whether one of the user's rules ignores this optimizer."""
    return rules.ignores(as_call(update), "float64")


def one_sided_finding(update: Op, *, in_golden: bool) -> Finding:
    """Return the finding for an update that only one of the runs has made."""
    has, lacks = ("the golden", "this run") if in_golden else ("this run", "the golden")
    detail = f"{has} has an update by {update.name} here, and {lacks} has none"
    finding = Finding(as_call(update), "structure", detail, position=0)
    finding.headline = f"{update.name} updates only in {has}, at step {update.scope.step}"
    return finding


def other_class_finding(pair: UpdatePair) -> Finding:
    """Return the finding for an optimizer that has replaced the golden's, and makes another update."""
    assert pair.ours and pair.theirs
    ours = pair.ours.name
    theirs = pair.theirs.name
    finding = Finding(
        as_call(pair.ours), "structure", f"the golden's {theirs} makes another update", position=0
    )
    finding.headline = f"{ours} takes the place of {theirs}, at step {pair.ours.scope.step}"
    return finding


def changed_settings_finding(pair: UpdatePair, inherited: float) -> Finding | None:
    """Return a finding if the two updates have different settings.

    Only settings that both have count, since releases add new ones. ``inherited`` is the relative error that
    the runs had before this step.
    """
    assert pair.ours and pair.theirs
    ours = pair.ours.arguments
    theirs = pair.theirs.arguments
    suffix = ""
    if pair.groups is not None:
        ours = _settings_of_group(ours, pair.groups[0])
        theirs = _settings_of_group(theirs, pair.groups[1])
        suffix = f" of group {pair.groups[0]}" if pair.groups[0] else ""
    changes = {}
    for key, golden in theirs.items():
        if key not in ours or key == UPDATES:
            continue
        is_hyperparameter = _HYPERPARAMETER.match(key) and pair.groups is not None
        most_drift = _MOST_HYPERPARAMETER_DRIFT if is_hyperparameter else _MOST_COMPUTED_DRIFT
        if not _settings_agree(ours[key], golden, drift=min(GROWTH * inherited, most_drift)):
            changes[key + suffix] = golden, ours[key]
    if not changes:
        return None
    finding = Finding(
        as_call(pair.ours), "arguments", "its settings are not the golden's", position=0, changes=changes
    )
    finding.headline = f"{pair.ours.name} has another {next(iter(changes))}, at step {pair.ours.scope.step}"
    return finding


def _settings_of_group(settings: dict[str, Any], group: int) -> dict[str, Any]:
    """Return one parameter group's settings. The keys of all but the first end in " of group N"."""
    own = {}
    for key, value in settings.items():
        found = _GROUP_SUFFIX.search(key)
        if key != GROUPS and (int(found[1]) if found else 0) == group:
            own[_GROUP_SUFFIX.sub("", key)] = value
    return own


def _settings_agree(ours: Any, golden: Any, drift: float) -> bool:
    """Whether two values of a setting agree. One that may come from tensors may also have their ``drift``."""
    if isinstance(ours, list) and isinstance(golden, list) and len(ours) == len(golden):
        return all(_settings_agree(a, b, drift) for a, b in zip(ours, golden, strict=True))
    if isinstance(ours, float) and isinstance(golden, float):
        is_typed = all(float(f"{number:.{_TYPED_DIGITS}g}") == number for number in (ours, golden))
        return math.isclose(ours, golden, rel_tol=_SETTING_ROUNDING + (0 if is_typed else drift))
    return bool(ours == golden)
