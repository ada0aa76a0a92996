"""Word the text of a check that has no verdict, because an op was neither verified nor compared."""

from __future__ import annotations

import glob
from collections.abc import Mapping
from typing import Any

from pytest_msprobe.judge.rules import as_toml, to_string_literal
from pytest_msprobe.judge.skips import Skip
from pytest_msprobe.judge.unverified import Unverified
from pytest_msprobe.report import skip_reasons
from pytest_msprobe.report.wording import labelled_lines, module_line
from pytest_msprobe.trace.op_names import GRAPH_REPLAY, UNSEEN_WRITE
from pytest_msprobe.trace.records import COMPILED

_SHOWN = 4  # ops


def unverified_op_entry(unverified: Unverified) -> dict[str, Any]:
    """Return an unverified op as an entry of ``Report.unverified``."""
    op = unverified.op
    place = {"name": op.name, "op": op.op, "module": op.scope.module, "phase": op.phase}
    return place | {
        "location": op.location,
        "reason": skip_reasons.sentence_for(unverified.skip_reason),
        "calls": unverified.calls,
    }


def render_lines(found: list[Unverified], modules: Mapping[str, str]) -> list[str]:
    """Return the text of a check that has no verdict: the first few ops, and how to verify or waive them."""
    # A backward op goes unmentioned if its forward op is listed, since one remedy serves both.
    forwards = {one.op.op for one in found if one.op.phase == "forward"}
    found = [one for one in found if one.op.phase == "forward" or one.op.op not in forwards]
    first = found[0]
    op = first.op
    facts = [
        ("op", f"{op.name}, and {first.calls - 1} more calls" if first.calls > 1 else op.name),
        ("module", module_line(op, modules)),
        ("source", op.location or "unknown"),
        ("reason", skip_reasons.sentence_for(first.skip_reason)),
    ]
    for other in found[1:_SHOWN]:
        facts.append(
            (
                "also",
                f"{other.op.name} at {other.op.location}: " + skip_reasons.sentence_for(other.skip_reason),
            )
        )
    if len(found) > _SHOWN:
        facts.append(("also", f"{len(found) - _SHOWN} more ops, listed in the report"))
    headline = f"The check has no verdict: {op.op} ({op.phase}) was neither verified nor compared."
    shown = found[:_SHOWN]
    return [headline, *labelled_lines(facts), *_how_to_verify(shown), *_how_to_waive(shown)]


def _lacking_reference(one: Unverified) -> str:
    """Return the op that needs a reference. For compiled code, that is an op within it."""
    if one.op.op == COMPILED and one.skip_reason.code is Skip.CALLS_UNVERIFIED_OP:
        return one.skip_reason.data
    return one.op.op


def _how_to_verify(found: list[Unverified]) -> list[str]:
    """Return the lines that tell how to get these ops verified."""
    names = dict.fromkeys(
        _lacking_reference(one) for one in found if skip_reasons.wants_reference(one.skip_reason)
    )
    if names:
        text = [
            "To verify it, write it in plain code that takes the same arguments, and call before the check:"
        ]
        text += [f"  msprobe.register_reference({to_string_literal(name)}, reference)" for name in names]
    elif found[0].op.op == UNSEEN_WRITE:
        text = [
            "To verify it, make the function that writes an op, and give that plain code, before the check:",
            '  msprobe.register_op(owner, "function")',
            '  msprobe.register_reference("function", reference)',
        ]
    elif found[0].op.op == GRAPH_REPLAY:
        text = ["msprobe.register_reference cannot help. Run the model without its graph, or use a golden."]
    elif found[0].skip_reason.code is Skip.UNREADABLE_RESULT:
        text = ["msprobe.register_reference cannot help: make it return a tensor whose elements can be read."]
    else:
        text = ["msprobe.register_reference cannot help. Try level='kernel', or a golden."]
    return text


def _how_to_waive(found: list[Unverified]) -> list[str]:
    """Return the lines that tell how to pass the check without a verdict on these ops."""
    text = []
    if all(one.op.phase == "forward" for one in found):
        excluded = ", ".join(dict.fromkeys(to_string_literal(glob.escape(one.op.op)) for one in found))
        text.append(f"To waive it, give the check exclude=[{excluded}], or add to pyproject.toml:")
    else:
        text.append("To waive it, add to pyproject.toml:")
    for name, phase in dict.fromkeys((one.op.op, one.op.phase) for one in found):
        selectors = {"op": name, "phase": "backward" if phase == "backward" else ""}
        text += [f"  {line}" for line in as_toml(selectors, "ignore = true")]
    return text
