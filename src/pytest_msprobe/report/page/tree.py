"""Build the page's tree of modules, with the worst status and error in each branch."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

_SEVERITY = {"failed": 3, "downstream": 2, "passed": 1}
_DEEPEST = 32


@dataclass
class Node:
    """One module in the tree. Its status and error are the worst in it and below it."""

    path: str
    name: str
    kind: str = ""
    status: str = ""
    error: float | None = None
    open: bool = False  # it is unfolded when the page loads
    faults: list[Mapping[str, Any]] = field(default_factory=list)
    children: dict[str, Node] = field(default_factory=dict)

    def branch(self, path: str) -> list[Node]:
        """Return the nodes from this one down to the module at ``path``, and add those that are missing."""
        nodes = [self]
        if not path:
            return nodes
        for name in path.split(".", _DEEPEST):
            parent = nodes[-1]
            nodes.append(parent.children.setdefault(name, Node(f"{parent.path}.{name}".lstrip("."), name)))
        return nodes


def module_tree(document: Mapping[str, Any]) -> Node:
    """Return the root of the tree for one ``Report.to_dict()``, unfolded down to the culprit."""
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
