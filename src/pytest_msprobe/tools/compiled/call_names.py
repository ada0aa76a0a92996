"""Name a graph's calls as the recorder does, which knows every module's path and the test's own lines."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Sequence

from msgspec.structs import replace

from pytest_msprobe.tools.compiled.graph import Node
from pytest_msprobe.trace.records import Op, Scope


def _as(op: Op, seen: Op) -> Op:
    name, location = seen.name.partition("#")[0], op.location or seen.location
    return replace(op, name=name, op=seen.op, scope=Scope(seen.scope.module, 0), location=location)


def placed(op: Op, recorded: Sequence[Op]) -> Op:
    def likeness(seen: Op) -> tuple[bool, ...]:
        named = seen.op == op.op
        there = seen.location == op.location
        inside = f".{seen.scope.module}".endswith(f".{op.scope.module}")
        return named and there, named and inside, named and not op.location

    seen = max(recorded, key=likeness, default=None)
    return _as(op, seen) if seen is not None and any(likeness(seen)) else op


def at_line(location: str, error: Exception, recorded: Sequence[Op]) -> Op:
    """Of several ops on the line, the one that the error names. If that leaves a choice, none is blamed."""
    op = Op("model", "model", Scope(), location=location)
    words = set(re.findall(r"\w+", str(error)))
    there = [seen for seen in recorded if location and seen.location == location]
    there = [seen for seen in there if seen.op in words] or there
    if len({seen.op for seen in there}) == 1:
        return _as(op, there[0])
    return (
        replace(op, scope=Scope(there[0].scope.module, 0))
        if len({seen.scope.module for seen in there}) == 1
        else op
    )


def place_all(nodes: Sequence[Node], recorded: Sequence[Op]) -> None:
    """Like layers share their lines, so it is their order that tells them apart."""
    traced = defaultdict[tuple[str, str], list[Node]](list)
    ran = defaultdict[tuple[str, str], list[Op]](list)
    for node in nodes:
        traced[node.op.op, node.op.location].append(node)
    for seen in recorded:
        ran[seen.op, seen.location].append(seen)
    for key, alike in traced.items():
        for position, node in enumerate(alike):
            paired = len(alike) == len(ran[key])
            node.op = _as(node.op, ran[key][position]) if paired else placed(node.op, recorded)
