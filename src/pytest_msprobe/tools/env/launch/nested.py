"""Flatten YAML and JSON to settings with dotted names.

Only the tree of nodes is built, so no YAML tag can run code.
"""

from __future__ import annotations

import re

import yaml

from pytest_msprobe import redact
from pytest_msprobe.tools.env.launch.settings import LaunchSettings, LaunchSyntaxError, has_options

_MOST_VALUES = 100_000  # aliases can make a small file stand for a huge one
_DEEPEST = 64  # aliases can also make a cycle


def read_nested(text: str, settings: LaunchSettings) -> None:
    """Add the settings in YAML or JSON text to ``settings``."""
    try:
        documents = list(yaml.compose_all(text.expandtabs(2), yaml.BaseLoader))
    except yaml.YAMLError as error:
        mark = getattr(error, "problem_mark", None)
        where = f"line {mark.line + 1}" if mark else "it"
        raise LaunchSyntaxError(f"{where} is not valid YAML or JSON") from None
    flattener = _Flattener(settings)
    for document in documents:
        if not isinstance(document, yaml.ScalarNode):
            flattener.visit("", document)


class _Flattener:
    """Walks YAML nodes and adds each leaf as a setting, within limits on size and depth."""

    def __init__(self, settings: LaunchSettings) -> None:
        self._settings = settings
        self._left = _MOST_VALUES

    def _count_value(self, depth: int) -> None:
        if depth > _DEEPEST:
            raise LaunchSyntaxError("it is nested too deeply")
        self._left -= 1
        if self._left < 0:
            raise LaunchSyntaxError(f"it stands for over {_MOST_VALUES:,} values")

    def visit(self, name: str, node: yaml.Node) -> None:
        """Add the settings under a node whose dotted name is ``name``. Secret sections are skipped."""
        self._count_value(name.count("."))
        if isinstance(node, yaml.ScalarNode):
            self._add_scalars(name, [node.value or "null"])
        elif redact.is_secret(name):
            return
        elif isinstance(node, yaml.MappingNode):
            entries = self._merged_mapping_entries(node)
            if entries.keys() == {"name", "value"} and isinstance(entries["name"], yaml.ScalarNode):
                entries = {entries["name"].value: entries["value"]}  # Kubernetes' form of a variable
            for key, child in entries.items():
                self.visit(f"{name}.{redact.redact_word(key)}".removeprefix("."), child)
        elif all(isinstance(item, yaml.ScalarNode) for item in node.value):
            self._add_scalars(name, [item.value for item in node.value])
        else:
            for number, item in enumerate(node.value):
                self.visit(f"{name}.{number}".removeprefix("."), item)

    def _add_scalars(self, name: str, texts: list[str]) -> None:
        """Add a value or a list of values. Those that form a command line are parsed as one."""
        assigns = texts and all(re.match(r"[\w.]+=\S*$", text) for text in texts)
        if (assigns or any(map(has_options, texts))) and not redact.is_secret(name):
            self._settings.add_command(texts)
        else:
            self._settings.add(name, texts)

    def _merged_mapping_entries(self, node: yaml.MappingNode, depth: int = 0) -> dict[str, yaml.Node]:
        """Return a mapping's entries, including those that ``<<`` merges in."""
        merged: dict[str, yaml.Node] = {}
        own: dict[str, yaml.Node] = {}
        for key, child in node.value:
            self._count_value(depth)
            if not isinstance(key, yaml.ScalarNode):
                raise LaunchSyntaxError(f"line {key.start_mark.line + 1} has a key that is not plain text")
            if key.value != "<<":
                own[key.value] = child
                continue
            for base in child.value if isinstance(child, yaml.SequenceNode) else [child]:
                if isinstance(base, yaml.MappingNode):
                    merged = self._merged_mapping_entries(base, depth + 1) | merged
        return merged | own
