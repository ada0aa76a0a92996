"""The module tree, with the worst that happened in each branch."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

_SEVERITY = {"failed": 3, "downstream": 2, "passed": 1}
_DEEPEST = 32


@dataclass
class Node:
    path: str
    name: str
    kind: str = ""
    status: str = ""
    error: float | None = None
    open: bool = False
    faults: list[Mapping[str, Any]] = field(default_factory=list)
    children: dict[str, Node] = field(default_factory=dict)

    def branch(self, path: str) -> list[Node]:
        """The nodes from this one down to that module."""
        nodes = [self]
        for name in path.split(".", _DEEPEST) if path else ():
            parent = nodes[-1]
            nodes.append(parent.children.setdefault(name, Node(f"{parent.path}.{name}".lstrip("."), name)))
        return nodes


def of(document: Mapping[str, Any]) -> Node:
    root = Node("", "model", open=True)
    branches = dict[str, list[Node]]()
    for row in document["ops"]:  # in the order in which they ran
        if (path := row["module"]) not in branches:
            branches[path] = root.branch(path)
        for node in branches[path]:
            if _SEVERITY.get(row["status"], 0) > _SEVERITY.get(node.status, 0):
                node.status = row["status"]
            if row["error"] is not None and (node.error is None or row["error"] > node.error):
                node.error = row["error"]
    for path, kind in document["modules"].items():
        root.branch(path)[-1].kind = kind
    for fault in filter(None, [document["culprit"], *document["other_faults"][:20]]):
        branch = root.branch(fault["module"])
        branch[-1].faults.append(fault)
        for node in branch:
            node.status = "failed"
            node.open = node.open or fault is document["culprit"]
    return root
