"""msprobe's four mapping files. Each has the target on the left and the golden on the right."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any

import yaml

from pytest_msprobe.errors import MsprobeError, suggest
from pytest_msprobe.files import read_text
from pytest_msprobe.store.msprobe import names
from pytest_msprobe.store.msprobe.names import position
from pytest_msprobe.trace.records import Trace

KINDS = ("data", "cell", "api", "layer")
_EXAMPLES = {
    "data": "Functional.gelu.0.forward.output.0: Torch.relu.0.forward.output.0",
    "cell": "head.Dense: classifier.Linear",
    "api": "- {ms_api: Mint.abs, pt_api: Torch.abs, ms_args: [0], pt_args: [0]}",
    "layer": "Attention: {qkv: query_key_value}",
}
_LISTS = {"args": "input.", "output": "output.", "outputs": "output.", "parameters": "input.parameters."}
_UNUSED_LISTS = ("parameters_grad",)  # only modules have parameters, and those go by their names


class _Loader(yaml.BaseLoader):
    """Everything is text, so a layer named ``0`` or ``on`` keeps its name. No tag builds an object."""

    def construct_mapping(self, node: Any, deep: bool = False) -> Any:
        seen = set()
        for key, _ in node.value:
            if isinstance(key.value, str) and key.value in seen:
                raise yaml.MarkedYAMLError(
                    problem=f"{key.value!r} is given twice", problem_mark=key.start_mark
                )
            seen.add(str(key.value))
        return super().construct_mapping(node, deep)


def _read(path: Path, shown: str) -> Any:
    text = read_text(path, f"the mapping file {shown}")
    try:
        return yaml.load(text.expandtabs(2).replace("\xa0", " "), _Loader) or {}
    except (yaml.YAMLError, RecursionError) as error:
        mark = getattr(error, "problem_mark", None)
        problem = getattr(error, "problem", None) or error
        raise MsprobeError(
            f"{shown} is not valid YAML{f', line {mark.line + 1}' if mark else ''}: {problem}."
        ) from None


@dataclass
class MappingFiles:
    shown: dict[str, str] = field(default_factory=dict)  # by kind
    _content: dict[str, Any] = field(default_factory=dict)

    def add(self, kind: str, path: Path, shown: str) -> None:
        content = _read(path, shown)
        self.shown[kind] = shown
        if kind == "api":
            content = content if isinstance(content, list) else [content] * bool(content)
            self._content[kind] = dict(self._api(item) for item in content)
        elif kind == "layer":
            pairs = self._pairs(kind, content, "the file", nested=True)
            self._content[kind] = {
                key: self._pairs(kind, value or {}, repr(key)) for key, value in pairs.items()
            }
        else:
            self._content[kind] = self._pairs(kind, content, "the file")

    def _error(self, kind: str, problem: str) -> MsprobeError:
        return MsprobeError(
            f"{self.shown[kind]}: {problem}{'.' * (problem[-1] != '?')} "
            f"The {kind} mapping reads as in `{_EXAMPLES[kind]}`."
        )

    def _pairs(self, kind: str, given: object, where: str, *, nested: bool = False) -> dict[str, Any]:
        if not isinstance(given, dict):
            raise self._error(kind, f"{where} holds no `name: name` pairs; is a space missing after a colon?")
        for key, value in () if nested else given.items():
            if not isinstance(value, str) or not value.strip():
                raise self._error(kind, f"{key!r} needs one name after its colon")
        return {key.strip(): value if nested else value.strip() for key, value in given.items()}

    def _api(self, item: object) -> tuple[str, tuple[str, dict[str, str]]]:
        given = self._pairs("api", item, "an item", nested=True)
        known = [f"{side}_{key}" for side in ("ms", "pt") for key in ("api", *_LISTS, *_UNUSED_LISTS)]
        for key in given.keys() - set(known):
            raise self._error("api", f"unknown key {key!r}. {suggest(key, known).rstrip('.')}")
        if not all(isinstance(given.get(key), str) and given[key] for key in ("ms_api", "pt_api")):
            raise self._error("api", "an item needs both ms_api and pt_api")
        slots: dict[str, str] = {}
        for key, prefix in _LISTS.items():
            ours, theirs = (given.get(f"{side}_{key}") or [] for side in ("ms", "pt"))
            if not (isinstance(ours, list) and isinstance(theirs, list) and len(ours) == len(theirs)):
                raise self._error(
                    "api", f"ms_{key} and pt_{key} of {given['ms_api']} are not equally long lists"
                )
            if not all(isinstance(place, str) for place in (*ours, *theirs)):
                raise self._error("api", f"ms_{key} and pt_{key} of {given['ms_api']} take plain positions")
            slots |= {f"{prefix}{a}": f"{prefix}{b}" for a, b in zip(ours, theirs, strict=True)}
        return names.op_of(given["ms_api"].strip()), (names.op_of(given["pt_api"].strip()), slots)

    def between(self, actual: Trace, golden: Trace) -> Mappings:
        cells = {
            key.rpartition(".")[0]: v.rpartition(".")[0] for key, v in self._content.get("cell", {}).items()
        }
        layers: Mapping[str, Mapping[str, str]] = self._content.get("layer", {})
        # A dump has no entry for the model itself, and so does not say of what class that is.
        tops = [
            found
            for kind, found in layers.items()
            if kind == "TopLayer" or kind not in actual.modules.values()
        ]
        top = {child: new for found in tops for child, new in found.items()} | dict(
            layers.get(actual.modules.get("", ""), {})
        )

        @cache
        def module(path: str) -> str:
            if path in cells or not path:
                return str(cells.get(path, ""))
            parent = path.rpartition(".")[0]
            while (
                parent and parent not in actual.modules and parent not in cells
            ):  # a list, which is never called
                parent = parent.rpartition(".")[0]
            child = path[len(parent) :].lstrip(".")
            renamed = layers.get(actual.modules.get(parent, ""), {}) if parent else top
            head, dot, rest = child.partition(".")
            return f"{module(parent)}.{renamed.get(child) or renamed.get(head, head) + dot + rest}".lstrip(
                "."
            )

        return Mappings(module, self._content.get("api", {}), self._entries(actual, golden))

    def _entries(self, actual: Trace, golden: Trace) -> dict[str, tuple[str, dict[str, str]]]:
        found: dict[str, tuple[str, dict[str, str]]] = {}
        if pairs := self._content.get("data"):
            ours = _value_names(actual)
            theirs = _value_names(golden)
            for key, value in pairs.items():
                if key in ours and value in theirs:
                    entry, slots = found.setdefault(ours[key][0], (theirs[value][0], {}))
                    if entry != theirs[value][0]:
                        raise self._error("data", f"the tensors of {ours[key][0]} are mapped to two entries")
                    slots[ours[key][1]] = theirs[value][1]
        return found

    def unused(self, actuals: Sequence[Trace], goldens: Sequence[Trace]) -> Iterator[str]:
        """Notes on the files that are written for many models. A wrong name in the others is an error."""
        for kind in {"data", "cell"} & self._content.keys():
            self._require(kind, "target", actuals, self._content[kind].keys())
            self._require(kind, "golden", goldens, self._content[kind].values())
        given = (
            {
                "api": ([*self._content.get("api", ())], {op.op for trace in actuals for op in trace.ops}),
                "layer": (
                    [child for found in self._content.get("layer", {}).values() for child in found],
                    {part for trace in actuals for path in trace.modules for part in path.split(".")},
                ),
            }
            if {"api", "layer"} & self._content.keys()
            else {}
        )
        for kind, (wanted, known) in given.items():
            if absent := [name for name in wanted if name.partition(".")[0] not in known]:
                yield f"{self.shown[kind]}: the target has no {', '.join(absent[:5])}"

    def _require(self, kind: str, side: str, traces: Sequence[Trace], wanted: Iterable[str]) -> None:
        known = {name for trace in traces for name in (_value_names if kind == "data" else _cells)(trace)}
        for name in (name for name in wanted if name not in known):
            alike = [other for other in known if other[:12] == name[:12]] or [*known]
            raise MsprobeError(
                f"{self.shown[kind]}: the {side} has no {name!r}. The target's names go on the left, and "
                f"the golden's on the right. {suggest(name, alike[:2000])}"
            )


def _cells(trace: Trace) -> list[str]:
    return [f"{path}.{kind}" for path, kind in trace.modules.items()]


def _value_names(trace: Trace) -> dict[str, tuple[str, str]]:
    """The entry and the slot behind each of msprobe's names for a tensor."""
    found = {}
    for op in trace.ops:
        for side, slots in (("input", op.inputs), ("output", op.outputs)):
            for slot in slots:
                name = names.of_value(op, slot, output=side == "output")
                found[name] = found[re.sub(r"\.input\.", ".kwargs.", name)] = (
                    op.name,
                    f"{side}.{position(slot)}",
                )
    return found


Slots = Mapping[str, str]


@dataclass
class Mappings:
    """What the user says of names that differ, from the target's to the golden's."""

    module: Callable[[str], str] = str
    ops: Mapping[str, tuple[str, Slots]] = field(default_factory=dict)  # the golden's op, and its slots
    entries: Mapping[str, tuple[str, Slots]] = field(default_factory=dict)  # the same, for single entries
