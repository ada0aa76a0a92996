"""End a check in an error if it has met a tensor that cannot be read, and no rule waives its op."""

from __future__ import annotations

import glob

from pytest_msprobe.errors import MsprobeError
from pytest_msprobe.judge.rules import RuleBook, as_toml, to_string_literal
from pytest_msprobe.trace.builder import Builder


def require_readable(builder: Builder, rules: RuleBook) -> None:
    """Raise for the first unreadable tensor that no rule ignores, and say how to read or waive it."""
    found = list(builder.unreadable.values())
    # What a module returns is the result of one of its ops, so blame the op if ops are watched.
    of_ops = [tensor for tensor in found if tensor.op.kind == "op"]
    for op, slot, dtype, kind in of_ops or found:
        rule = rules.for_result(op, slot, dtype)
        if rule is not None and rule.ignores:
            continue
        is_op = op.kind == "op"
        excluding = f"give the check exclude=[{to_string_literal(glob.escape(op.op))}], or " if is_op else ""
        lines = [
            f"{op.op if is_op else op.name} at {op.location} cannot be checked: its tensor {slot} is a "
            f"{kind}, which cannot be read.",
            "To have it read, give the class inner tensors, a dequantize() or a copy to a plain CPU tensor.",
            f"To waive it, {excluding}add to pyproject.toml:",
            *(f"  {line}" for line in as_toml({"op": op.op}, "ignore = true")),
        ]
        raise MsprobeError("\n".join(lines))
