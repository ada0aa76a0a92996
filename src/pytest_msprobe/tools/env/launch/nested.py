"""YAML and JSON, flattened to dotted names. Only the tree of nodes is built, so no tag can run code."""

from __future__ import annotations

import re

import yaml

from pytest_msprobe import redact
from pytest_msprobe.tools.env.launch.settings import Settings, Unreadable, has_options

_MOST = 100_000  # aliases can make a small file stand for a huge one
_DEEPEST = 64  # or for an endless one


def read_nested(text: str, settings: Settings) -> None:
    try:
        documents = list(yaml.compose_all(text.expandtabs(2), yaml.BaseLoader))
    except yaml.YAMLError as error:
        mark = getattr(error, "problem_mark", None)
        raise Unreadable(f"{f'line {mark.line + 1}' if mark else 'it'} is not valid YAML or JSON") from None
    walk = _Walk(settings)
    for document in documents:
        if not isinstance(document, yaml.ScalarNode):
            walk.visit("", document)


class _Walk:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._left = _MOST

    def _count(self, depth: int) -> None:
        if depth > _DEEPEST:
            raise Unreadable("it is nested too deeply")
        self._left -= 1
        if self._left < 0:
            raise Unreadable(f"it stands for over {_MOST:,} values")

    def visit(self, name: str, node: yaml.Node) -> None:
        self._count(name.count("."))
        if isinstance(node, yaml.ScalarNode):
            self._values(name, [node.value or "null"])
        elif redact.is_secret(name):
            return
        elif isinstance(node, yaml.MappingNode):
            entries = self._entries(node)
            if entries.keys() == {"name", "value"} and isinstance(entries["name"], yaml.ScalarNode):
                entries = {entries["name"].value: entries["value"]}  # a variable of a container
            for key, child in entries.items():
                self.visit(f"{name}.{redact.cleaned(key)}".removeprefix("."), child)
        elif all(isinstance(item, yaml.ScalarNode) for item in node.value):
            self._values(name, [item.value for item in node.value])
        else:
            for number, item in enumerate(node.value):
                self.visit(f"{name}.{number}".removeprefix("."), item)

    def _values(self, name: str, texts: list[str]) -> None:
        assigns = texts and all(re.match(r"[\w.]+=\S*$", text) for text in texts)
        if (assigns or any(map(has_options, texts))) and not redact.is_secret(name):
            self._settings.add_command(texts)
        else:
            self._settings.add(name, texts)

    def _entries(self, node: yaml.MappingNode, depth: int = 0) -> dict[str, yaml.Node]:
        """With those that ``<<`` merges in."""
        merged: dict[str, yaml.Node] = {}
        own: dict[str, yaml.Node] = {}
        for key, child in node.value:
            self._count(depth)
            if not isinstance(key, yaml.ScalarNode):
                raise Unreadable(f"line {key.start_mark.line + 1} has a key that is not plain text")
            if key.value != "<<":
                own[key.value] = child
                continue
            for base in child.value if isinstance(child, yaml.SequenceNode) else [child]:
                if isinstance(base, yaml.MappingNode):
                    merged = self._entries(base, depth + 1) | merged
        return merged | own
