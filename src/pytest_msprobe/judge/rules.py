"""Read and match tolerance rules: the limits that a user sets in place of the automatic ones.

The limits are evaluated in judge/findings.py. To add a metric that compares elements, such as ``max_abs``:

1. Add its key to ``ELEMENT_METRICS``, and to ``HIGHER_IS_BETTER`` if it is a similarity from 0 to 1.
2. Compute it in judge/measure.py, as a field of ``Elementwise`` with the same name, unless it is there.
   Each such field is also a column of the report, to be listed in docs/reference/api.md.
3. List it in docs/reference/config.md, and test it in tests/judge/test_rules.py.

A metric that a fingerprint can answer goes in ``NUMBERS``, and is evaluated beside ``rel_l2``. It widens the
limits of a training history only if tools/golden/history/judge.py reads it too. Repros always assert on the
relative L2 error.
"""

from __future__ import annotations

import glob
import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Annotated, Any

from pytest_msprobe.errors import MsprobeError, require_valid, suggest_choice
from pytest_msprobe.trace import dtypes
from pytest_msprobe.trace.options import PHASES
from pytest_msprobe.trace.patterns import Pattern, matches, matches_module, pattern_text

if TYPE_CHECKING:  # Rules are read at start-up, before NumPy is wanted.
    from pytest_msprobe.trace.records import Op

# The keys of a rule. Selectors say which tensors it is for, and the others are its limits.
SELECTORS = ("op", "module", "phase", "dtype", "device", "test")
ELEMENT_METRICS = ("cosine", "ulp")
HIGHER_IS_BETTER = ("cosine",)
NUMBERS = ("rtol", "atol", "rel_l2", *ELEMENT_METRICS)
SWITCHES = ("exact", "ignore")
LIMITS = (*NUMBERS, *SWITCHES, "standard")
NEED_ELEMENTS = (*ELEMENT_METRICS, "standard")  # A fingerprint is not enough for these.

STANDARDS = ("binary", "absolute", "ulp", "thousandths", "benchmark")  # the values of "standard"


@dataclass(frozen=True, eq=False)
class Rule:
    """One of the user's tolerance rules: which ops it selects, and the limits that it sets for them."""

    source: str  # where the user wrote it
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
        """Whether every selector matches. ``facts`` has a tensor's value for each of ``SELECTORS``."""
        return all(_selector_matches(key, pattern, facts[key]) for key, pattern in self.selectors.items())

    def describe(self) -> str:
        """Quote the rule and its source, for a report."""
        parts = [f"{key} = {to_string_literal(pattern_text(value))}" for key, value in self.selectors.items()]
        parts += [f"{key} = {_spell_limit(value)}" for key, value in self.limits.items()]
        return f"{self.source} ({', '.join(parts)})"

    def require_store(self, store: str, has_tensors: bool, name: str) -> None:
        """Raise MsprobeError if a golden with this store cannot evaluate a limit for the tensor ``name``."""
        for key, value in self.limits.items():
            key = "exact" if value == "binary" else key
            if key in NEED_ELEMENTS:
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
    """Write the value of a limit as TOML."""
    if value is True:
        return "true"
    return to_string_literal(value) if isinstance(value, str) else f"{value:g}"


def to_string_literal(text: str) -> str:
    """Return a string literal that TOML and Python both read back as ``text``."""
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")


def as_toml(selectors: Mapping[str, str], limit: str) -> list[str]:
    """Return the lines of a rule that selects exactly these names. An empty name is left out."""
    lines = (f"{key} = {to_string_literal(glob.escape(name))}" for key, name in selectors.items() if name)
    return ["[[tool.pytest-msprobe.tolerance]]", *lines, limit]


def _selector_matches(key: str, pattern: Pattern, fact: str) -> bool:
    """Whether one selector matches. A test matches with or without its path and its parameters."""
    if key == "module":
        return matches_module(pattern, fact)
    if key == "test":
        bare = fact.partition("[")[0]
        name = bare.rpartition("::")[2]
        return any(matches(pattern, text) for text in (fact, bare, name, name + fact[len(bare) :]))
    return matches(pattern, fact)


def parse_rules(given: object, source: str) -> list[Rule]:
    """Turn a table, a list of tables or None into rules. ``source`` names their place in error messages."""
    if given is None:
        return []
    if isinstance(given, Mapping):
        return [_parse_rule(given, source)]
    if isinstance(given, Sequence) and all(isinstance(item, Mapping) for item in given):
        return [_parse_rule(item, f"{source}, rule {number}") for number, item in enumerate(given, 1)]
    raise MsprobeError(
        f"{source}: expected a rule such as {{'op': 'gelu', 'rel_l2': 1e-3}}, or a list of them."
    )


def _parse_rule(table: Mapping[Any, Any], source: str) -> Rule:
    """Turn one table into a rule. Raises MsprobeError for a wrong key or value."""
    selectors: dict[str, Pattern] = {}
    limits: dict[str, Any] = {}
    for key, value in table.items():
        if key in SELECTORS:
            selectors[key] = _parse_selector(key, value, source)
        elif key in SWITCHES:
            require_valid(value, bool, f"{source}: {key} takes true or false, without quotes, not {value!r}.")
            if value:
                limits[key] = True
        elif key == "standard":
            limits[key] = _parse_standard(value, source)
        elif key in NUMBERS:
            limits[key] = _parse_number(key, value, source)
        else:
            raise MsprobeError(f"{source}: unknown key {key!r}. {suggest_choice(key, SELECTORS + LIMITS)}")
    if not limits and not table.keys() & set(SWITCHES):
        raise MsprobeError(f"{source}: the rule sets no limit. Add one of {', '.join(LIMITS)}.")
    if len(limits) > 1 and limits.keys() & {*SWITCHES, "standard"}:
        raise MsprobeError(f"{source}: {' and '.join(limits)} contradict each other. Keep one of them.")
    return Rule(source, selectors, limits)


def _parse_standard(value: object, source: str) -> str:
    name = value.strip().lower() if isinstance(value, str) else ""
    if name not in STANDARDS:
        raise MsprobeError(f"{source}: unknown standard {value!r}. {suggest_choice(value, STANDARDS)}")
    return name


def _parse_number(key: str, value: Any, source: str) -> float:
    """Check the value of a numeric limit: none is negative, and a cosine is at most 1."""
    from msgspec import Meta  # It is not wanted at start-up unless a rule has a number.

    bounds = Meta(ge=0, le=1) if key in HIGHER_IS_BETTER else Meta(ge=0)
    span = "from 0 to 1" if key in HIGHER_IS_BETTER else "of 0 or more"
    message = f"{source}: {key} takes a number {span}, without quotes, not {value!r}."
    # msgspec refuses subclasses of float, such as NumPy's float64.
    require_valid(float(value) if isinstance(value, float) else value, Annotated[float, bounds], message)
    return float(value)


def _parse_selector(key: str, value: object, source: str) -> Pattern:
    """Check a selector, and bring a dtype, phase or device to the spelling that traces use."""
    if isinstance(value, re.Pattern):
        return value
    if key == "dtype" and not isinstance(value, list | tuple):
        has_character_class = isinstance(value, str) and "[" in value
        if not has_character_class:
            value = dtypes.canonical_dtype(value)
    if not isinstance(value, str):
        raise MsprobeError(f"{source}: {key} takes one glob in quotes, not {value!r}. Write a rule for each.")
    if key in ("phase", "device"):
        value = value.strip().lower().partition(":")[0]
    known = {"phase": PHASES, "dtype": dtypes.NAMES}.get(key)
    if known and not any(matches(value, name) for name in known):
        raise MsprobeError(f"{source}: unknown {key} {value!r}. {suggest_choice(value, known)}")
    return value


class RuleBook:
    """The rules of one check, and which of them have matched so far.

    The last rule that matches wins. If it sets no limit, the automatic limits hold again.
    """

    def __init__(self, rules: Sequence[Rule], test: str, passed_to_check: Sequence[Rule] = ()) -> None:
        """``passed_to_check`` are the rules of the check's own ``tolerance=``, which follow the others."""
        self.rules = (*rules, *passed_to_check)
        self.passed_to_check = tuple(passed_to_check)
        self.used: set[Rule] = set()
        self._test = test

    def for_op(self, op: Op, dtype: str) -> Rule | None:
        """Return the rule for an op's tensors of this dtype, or None if the automatic limits hold."""
        return self._last_match(self.rules, op, dtype, [op.op])

    def ignores(self, op: Op, dtype: str) -> bool:
        """Whether a rule says to ignore this op's tensors of this dtype."""
        rule = self.for_op(op, dtype)
        return rule is not None and rule.ignores

    def for_result(self, op: Op, slot: str, dtype: str) -> Rule | None:
        """Return the rule for a result, such as a module's output, a gradient or the loss.

        A glob that was written for ops must not match "grad" or "Linear" by accident. So a rule counts here
        only if it has no ``op``, spells out the result's name, or starts with its root, as "output.*" does.
        """
        if op.kind in ("op", "save") or not self.rules:
            return self.for_op(op, dtype)
        names = [op.op]
        if op.kind != "module":
            names += [op.name.partition("#")[0], result_name(op, slot)]
        spelled_out = (op.op, *map(glob.escape, names))
        root = names[-1].partition(".")[0]
        meant = []
        for rule in self.rules:
            pattern = rule.selectors.get("op", op.op)
            if pattern in spelled_out or (isinstance(pattern, str) and pattern.startswith(f"{root}.")):
                meant.append(rule)
        return self._last_match(meant, op, dtype, names)

    def _last_match(self, rules: Sequence[Rule], op: Op, dtype: str, names: list[str]) -> Rule | None:
        """Return the winning rule for an op that goes by any of ``names``, and mark all matches as used."""
        if not rules:
            return None
        facts = {"module": op.scope.module, "phase": op.phase, "device": op.device}
        facts |= {"dtype": dtype, "test": self._test}
        hits = [rule for rule in rules if any(rule.selects({**facts, "op": name}) for name in names)]
        self.used.update(hits)
        return hits[-1] if hits and hits[-1].limits else None


def result_name(op: Op, slot: str) -> str:
    """Return what a rule calls one result, such as ``output.logits`` or ``head.weight.grad``."""
    name = op.name.partition("#")[0]
    return name + slot.removeprefix("out") if op.kind == "output" else name
