"""Name a graph's calls after the ops recorded in eager mode, which have their module's path and line."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Sequence

from msgspec import structs

from pytest_msprobe.tools.compiled.graph import GraphNode
from pytest_msprobe.trace.records import Op, Scope


def _named_like(op: Op, seen: Op) -> Op:
    """Return ``op`` with the name and the module of the recorded op ``seen``."""
    name = seen.name.partition("#")[0]
    location = op.location or seen.location
    return structs.replace(op, name=name, op=seen.op, scope=Scope(seen.scope.module, 0), location=location)


def named_as_recorded(op: Op, recorded: Sequence[Op]) -> Op:
    """Return ``op`` named after the recorded op that is most like it, or unchanged if none is."""

    def similarity_key(seen: Op) -> tuple[bool, ...]:
        same_op = seen.op == op.op
        same_line = seen.location == op.location
        same_module = f".{seen.scope.module}".endswith(f".{op.scope.module}")
        return same_op and same_line, same_op and same_module, same_op and not op.location

    seen = max(recorded, key=similarity_key, default=None)
    return _named_like(op, seen) if seen is not None and any(similarity_key(seen)) else op


def op_at_line(location: str, error: Exception, recorded: Sequence[Op]) -> Op:
    """Return the recorded op to blame for an error at this line.

    Of several ops on the line, it is the one that the error names. If that leaves a choice, the model is
    blamed.
    """
    op = Op("model", "model", Scope(), location=location)
    words = set(re.findall(r"\w+", str(error)))
    same_line = [seen for seen in recorded if location and seen.location == location]
    same_line = [seen for seen in same_line if seen.op in words] or same_line
    if len({seen.op for seen in same_line}) == 1:
        return _named_like(op, same_line[0])
    if len({seen.scope.module for seen in same_line}) == 1:
        return structs.replace(op, scope=Scope(same_line[0].scope.module, 0))
    return op


def name_all_as_recorded(nodes: Sequence[GraphNode], recorded: Sequence[Op]) -> None:
    """Name each node's op after its recorded one.

    Repeated layers share their lines, so it is their order that tells them apart.
    """
    traced: dict[tuple[str, str], list[GraphNode]] = defaultdict(list)
    ran: dict[tuple[str, str], list[Op]] = defaultdict(list)
    for node in nodes:
        traced[node.op.op, node.op.location].append(node)
    for seen in recorded:
        ran[seen.op, seen.location].append(seen)
    for key, alike in traced.items():
        for position, node in enumerate(alike):
            paired = len(alike) == len(ran[key])
            node.op = (
                _named_like(node.op, ran[key][position]) if paired else named_as_recorded(node.op, recorded)
            )
