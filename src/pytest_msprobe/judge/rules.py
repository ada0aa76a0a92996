"""Tolerance rules: the limits that a user sets in place of the automatic ones."""

from __future__ import annotations

import glob
import json
import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from pytest_msprobe.errors import MsprobeError, suggest
from pytest_msprobe.trace import dtypes
from pytest_msprobe.trace.options import PHASES
from pytest_msprobe.trace.patterns import Pattern, matches, matches_module, spell

if TYPE_CHECKING:  # rules are read at start-up, before NumPy is wanted
    from pytest_msprobe.trace.records import Op

SELECTORS = ("op", "module", "phase", "dtype", "device", "test")
NUMBERS = ("rtol", "atol", "rel_l2", "cosine", "ulp")
SWITCHES = ("exact", "ignore")
STANDARDS = ("binary", "absolute", "ulp", "thousandths", "benchmark")
LIMITS = (*NUMBERS, *SWITCHES, "standard")


@dataclass(frozen=True, eq=False)
class Rule:
    """One of the user's tolerance rules: which ops it selects, and the limits that it sets for them."""

    source: str
    selectors: Mapping[str, Pattern] = field(default_factory=dict)
    limits: Mapping[str, Any] = field(default_factory=dict)

    @property
    def ignores(self) -> bool:
        """Whether the tensors that it selects do not count at all."""
        return "ignore" in self.limits

    @property
    def is_bitwise(self) -> bool:
        """Whether it accepts nothing but the same bits."""
        return "exact" in self.limits or self.limits.get("standard") == "binary"

    def selects(self, facts: Mapping[str, str]) -> bool:
        return all(_selects(key, pattern, facts[key]) for key, pattern in self.selectors.items())

    def describe(self) -> str:
        parts = [f"{key} = {quote(spell(value))}" for key, value in self.selectors.items()]
        parts += [f"{key} = {_spell_limit(value)}" for key, value in self.limits.items()]
        return f"{self.source} ({', '.join(parts)})"

    def require_store(self, store: str, has_tensors: bool, name: str) -> None:
        """A limit that the golden cannot evaluate is an error, never skipped."""
        for key, value in self.limits.items():
            key = "exact" if value == "binary" else key
            if key in ("cosine", "ulp", "standard"):
                possible = has_tensors
                remedy = "store='tensor', or name the op in tensors="
            elif key == "exact":
                possible = store != "structure"
                remedy = "store='checksum' or the default store"
            else:
                possible = key == "ignore" or store in ("fingerprint", "tensor")
                remedy = "the default store"
            if not possible:
                raise MsprobeError(
                    f"{self.describe()} sets {key} for {name}, which a {store} golden cannot evaluate. "
                    f"Record with {remedy}; or use another limit."
                )


def _spell_limit(value: Any) -> str:
    return "true" if value is True else quote(value) if isinstance(value, str) else f"{value:g}"


def quote(text: str) -> str:
    """A string that TOML and Python both read back as ``text``."""
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")


def as_toml(selectors: Mapping[str, str], limit: str) -> list[str]:
    """The lines of a rule that selects these very names. An empty one is left out."""
    lines = (f"{key} = {quote(glob.escape(name))}" for key, name in selectors.items() if name)
    return ["[[tool.pytest-msprobe.tolerance]]", *lines, limit]


def _selects(key: str, pattern: Pattern, fact: str) -> bool:
    if key == "module":
        return matches_module(pattern, fact)
    if key == "test":
        bare = fact.partition("[")[0]
        name = bare.rpartition("::")[2]
        return any(matches(pattern, text) for text in (fact, bare, name, name + fact[len(bare) :]))
    return matches(pattern, fact)


def parse_rules(given: object, source: str) -> list[Rule]:
    if given is None:
        return []
    if isinstance(given, Mapping):
        return [_parse(given, source)]
    if isinstance(given, Sequence) and all(isinstance(item, Mapping) for item in given):
        return [_parse(item, f"{source}, rule {number}") for number, item in enumerate(given, 1)]
    raise MsprobeError(
        f"{source}: expected a rule such as {{'op': 'gelu', 'rel_l2': 1e-3}}, or a list of them."
    )


def _parse(table: Mapping[Any, Any], source: str) -> Rule:
    selectors: dict[str, Pattern] = {}
    limits: dict[str, Any] = {}
    for key, value in table.items():
        if key in SELECTORS:
            selectors[key] = _selector(key, value, source)
        elif key in SWITCHES:
            if not isinstance(value, bool):
                raise MsprobeError(f"{source}: {key} takes true or false, without quotes, not {value!r}.")
            if value:
                limits[key] = True
        elif key == "standard":
            limits[key] = value.strip().lower() if isinstance(value, str) else value
            if limits[key] not in STANDARDS:
                raise MsprobeError(f"{source}: unknown standard {value!r}. {suggest(value, STANDARDS)}")
        elif key in NUMBERS:
            top = 1 if key == "cosine" else math.inf
            if isinstance(value, bool) or not isinstance(value, int | float) or not 0 <= value <= top:
                span = "from 0 to 1" if key == "cosine" else "of 0 or more"
                raise MsprobeError(f"{source}: {key} takes a number {span}, without quotes, not {value!r}.")
            limits[key] = float(value)
        else:
            raise MsprobeError(f"{source}: unknown key {key!r}. {suggest(key, SELECTORS + LIMITS)}")
    if not limits and not table.keys() & set(SWITCHES):
        raise MsprobeError(f"{source}: the rule sets no limit. Add one of {', '.join(LIMITS)}.")
    if len(limits) > 1 and limits.keys() & {*SWITCHES, "standard"}:
        raise MsprobeError(f"{source}: {' and '.join(limits)} contradict each other. Keep one of them.")
    return Rule(source, selectors, limits)


def _selector(key: str, value: object, source: str) -> Pattern:
    if isinstance(value, re.Pattern):
        return value
    if key == "dtype" and not isinstance(value, list | tuple):
        value = value if isinstance(value, str) and "[" in value else dtypes.canonical(value)
    if not isinstance(value, str):
        raise MsprobeError(f"{source}: {key} takes one glob in quotes, not {value!r}. Write a rule for each.")
    if key in ("phase", "device"):
        value = value.strip().lower().partition(":")[0]
    known = {"phase": PHASES, "dtype": dtypes.NAMES}.get(key)
    if known and not any(matches(value, name) for name in known):
        raise MsprobeError(f"{source}: unknown {key} {value!r}. {suggest(value, known)}")
    return value


class RuleBook:
    """The rules of one check. The last match wins; one with no limit restores the automatic ones."""

    def __init__(self, rules: Sequence[Rule], test: str) -> None:
        self.rules = tuple(rules)
        self.used: set[Rule] = set()
        self._test = test

    def for_op(self, op: Op, dtype: str) -> Rule | None:
        return self._last_match(self.rules, op, dtype, [op.op])

    def ignores(self, op: Op, dtype: str) -> bool:
        """Whether a rule says to ignore this op's tensors of this dtype."""
        rule = self.for_op(op, dtype)
        return rule is not None and rule.ignores

    def for_result(self, op: Op, slot: str, dtype: str) -> Rule | None:
        """The rule for a value where it surfaces. A glob over ops is not meant for "grad" or "Linear"."""
        if op.kind in ("op", "save") or not self.rules:
            return self.for_op(op, dtype)
        names = [op.op]
        if op.kind != "module":
            names += [op.name.partition("#")[0], result_name(op, slot)]
        meant = [
            rule
            for rule in self.rules
            if (name := rule.selectors.get("op", op.op)) in (op.op, *map(glob.escape, names))
            or (isinstance(name, str) and name.startswith(f"{names[-1].partition('.')[0]}."))
        ]
        return self._last_match(meant, op, dtype, names)

    def _last_match(self, rules: Sequence[Rule], op: Op, dtype: str, names: list[str]) -> Rule | None:
        if not rules:
            return None
        facts = {"module": op.scope.module, "phase": op.phase, "device": op.device}
        facts |= {"dtype": dtype, "test": self._test}
        hits = [rule for rule in rules if any(rule.selects({**facts, "op": name}) for name in names)]
        self.used.update(hits)
        return hits[-1] if hits and hits[-1].limits else None


def result_name(op: Op, slot: str) -> str:
    """What a rule calls one result, such as ``output.logits`` or ``head.weight.grad``."""
    name = op.name.partition("#")[0]
    return name + slot.removeprefix("out") if op.kind == "output" else name
