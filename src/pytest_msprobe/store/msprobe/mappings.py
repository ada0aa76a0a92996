"""Read msprobe's four mapping files. Each has the target on the left and the golden on the right."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from pytest_msprobe.errors import MsprobeError, suggest_choice
from pytest_msprobe.files import read_text
from pytest_msprobe.store.msprobe import names
from pytest_msprobe.store.msprobe.names import position_of
from pytest_msprobe.trace.records import Trace

KINDS = ("data", "cell", "api", "layer")
_EXAMPLES = {
    "data": "Functional.gelu.0.forward.output.0: Torch.relu.0.forward.output.0",
    "cell": "head.Dense: classifier.Linear",
    "api": "- {ms_api: Mint.abs, pt_api: Torch.abs, ms_args: [0], pt_args: [0]}",
    "layer": "Attention: {qkv: query_key_value}",
}
# The lists of an api mapping, after "ms_" or "pt_", and the slots whose positions each one gives.
_SLOT_PREFIXES = {
    "args": "input.",
    "output": "output.",
    "outputs": "output.",
    "parameters": "input.parameters.",
}
_UNUSED_LISTS = ("parameters_grad",)  # only modules have parameters, and those go by their names


class Counterpart(NamedTuple):
    """What an op or an entry of the target is in the golden."""

    name: str
    slots: dict[str, str]  # from the target's to the golden's, such as "input.0" to "input.1"


@dataclass
class Mappings:
    """What the user says of names that differ, from the target's to the golden's."""

    module: Callable[[str], str] = str  # maps a module's path
    ops: Mapping[str, Counterpart] = field(default_factory=dict)  # for every call of an op
    entries: Mapping[str, Counterpart] = field(default_factory=dict)  # for single entries


class _TextLoader(yaml.BaseLoader):
    """Loads YAML as text only, and refuses a key that is given twice.

    A layer named ``0`` or ``on`` thus keeps its name, and no tag builds an object.
    """

    def construct_mapping(self, node: Any, deep: bool = False) -> Any:
        seen = set()
        for key, _ in node.value:
            if isinstance(key.value, str) and key.value in seen:
                raise yaml.MarkedYAMLError(
                    problem=f"{key.value!r} is given twice", problem_mark=key.start_mark
                )
            seen.add(str(key.value))
        return super().construct_mapping(node, deep)


def _load_yaml_file(path: Path, shown: str) -> Any:
    text = read_text(path, f"the mapping file {shown}")
    try:
        return yaml.load(text.expandtabs(2).replace("\xa0", " "), _TextLoader) or {}
    except (yaml.YAMLError, RecursionError) as error:
        mark = getattr(error, "problem_mark", None)
        problem = getattr(error, "problem", None) or error
        line = f", line {mark.line + 1}" if mark else ""
        raise MsprobeError(f"{shown} is not valid YAML{line}: {problem}.") from None


@dataclass
class MappingFiles:
    """The mapping files that the user gave, at most one of each kind."""

    shown: dict[str, str] = field(default_factory=dict)  # by kind, the path as the user sees it
    _data: dict[str, str] = field(default_factory=dict)  # names of tensors
    _cells: dict[str, str] = field(default_factory=dict)  # paths of modules, each followed by its class
    _apis: dict[str, Counterpart] = field(default_factory=dict)
    _layers: dict[str, dict[str, str]] = field(default_factory=dict)  # by class, the names of its children

    def add(self, kind: str, path: Path, shown: str) -> None:
        """Read and validate a file of one of the ``KINDS``."""
        content = _load_yaml_file(path, shown)
        self.shown[kind] = shown
        if kind == "data":
            self._data = self._name_pairs(kind, content, "the file")
        elif kind == "cell":
            self._cells = self._name_pairs(kind, content, "the file")
        elif kind == "layer":
            classes = self._as_dict(kind, content, "the file")
            self._layers = {
                name: self._name_pairs(kind, children or {}, repr(name)) for name, children in classes.items()
            }
        elif content:
            items = content if isinstance(content, list) else [content]
            self._apis = dict(self._parse_api(item) for item in items)

    def between(self, actual: Trace, golden: Trace) -> Mappings:
        """Return the mappings as they apply to these two traces."""
        return Mappings(self._module_renamer(actual), self._apis, self._mapped_entries(actual, golden))

    def check_names(self, actuals: Sequence[Trace], goldens: Sequence[Trace]) -> list[str]:
        """Check the mapped names against the traces of all ranks, and return notes on those that are absent.

        An api or layer file may be written for many models. In the other two, an absent name is an error.
        """
        for kind, pairs in (("data", self._data), ("cell", self._cells)):
            if pairs:
                self._require_names(kind, "target", actuals, pairs.keys())
                self._require_names(kind, "golden", goldens, pairs.values())
        notes = []
        if self._apis:
            ops = {op.op for trace in actuals for op in trace.ops}
            notes += self._note_absent("api", self._apis, ops)
        if self._layers:
            children = [child for renamed in self._layers.values() for child in renamed]
            parts = {part for trace in actuals for path in trace.modules for part in path.split(".")}
            notes += self._note_absent("layer", children, parts)
        return notes

    def _make_mapping_error(self, kind: str, problem: str) -> MsprobeError:
        sentence = problem if problem.endswith("?") else f"{problem}."
        return MsprobeError(
            f"{self.shown[kind]}: {sentence} The {kind} mapping reads as in `{_EXAMPLES[kind]}`."
        )

    def _as_dict(self, kind: str, given: object, where: str) -> dict[str, Any]:
        if not isinstance(given, dict):
            raise self._make_mapping_error(
                kind, f"{where} holds no `name: name` pairs; is a space missing after a colon?"
            )
        return {key.strip(): value for key, value in given.items()}

    def _name_pairs(self, kind: str, given: object, where: str) -> dict[str, str]:
        pairs = self._as_dict(kind, given, where)
        for key, value in pairs.items():
            if not isinstance(value, str) or not value.strip():
                raise self._make_mapping_error(kind, f"{key!r} needs one name after its colon")
        return {key: value.strip() for key, value in pairs.items()}

    def _parse_api(self, item: object) -> tuple[str, Counterpart]:
        """Return the target's op and its counterpart, from one item of an api mapping."""
        given = self._as_dict("api", item, "an item")
        known = [f"{side}_{key}" for side in ("ms", "pt") for key in ("api", *_SLOT_PREFIXES, *_UNUSED_LISTS)]
        if unknown := [key for key in given if key not in known]:
            raise self._make_mapping_error(
                "api", f"unknown key {unknown[0]!r}. {suggest_choice(unknown[0], known).rstrip('.')}"
            )
        if not all(isinstance(given.get(key), str) and given[key] for key in ("ms_api", "pt_api")):
            raise self._make_mapping_error("api", "an item needs both ms_api and pt_api")
        slots: dict[str, str] = {}
        for key, prefix in _SLOT_PREFIXES.items():
            ours = given.get(f"ms_{key}") or []
            theirs = given.get(f"pt_{key}") or []
            lists = f"ms_{key} and pt_{key} of {given['ms_api']}"
            if not (isinstance(ours, list) and isinstance(theirs, list) and len(ours) == len(theirs)):
                raise self._make_mapping_error("api", f"{lists} are not equally long lists")
            if not all(isinstance(place, str) for place in (*ours, *theirs)):
                raise self._make_mapping_error("api", f"{lists} take plain positions")
            slots |= {
                f"{prefix}{place}": f"{prefix}{other}" for place, other in zip(ours, theirs, strict=True)
            }
        return names.op_of(given["ms_api"].strip()), Counterpart(names.op_of(given["pt_api"].strip()), slots)

    def _module_renamer(self, actual: Trace) -> Callable[[str], str]:
        """Return a function from a module's path in the target to its path in the golden."""
        cells = {ours.rpartition(".")[0]: theirs.rpartition(".")[0] for ours, theirs in self._cells.items()}
        # A dump has no entry for the model itself. So any class that no module has may be the model's.
        top_level: dict[str, str] = {}
        for class_name, children in self._layers.items():
            if class_name == "TopLayer" or class_name not in actual.modules.values():
                top_level |= children
        top_level |= self._layers.get(actual.modules.get("", ""), {})

        @cache
        def translate_module_path(path: str) -> str:
            """Return the golden's path for a module: by the cell mapping, or below its renamed parent."""
            if path in cells or not path:
                return cells.get(path, "")
            parent = path.rpartition(".")[0]
            # A ModuleList is never called, so the dump does not know it.
            while parent and parent not in actual.modules and parent not in cells:
                parent = parent.rpartition(".")[0]
            child = path[len(parent) :].lstrip(".")
            children = self._layers.get(actual.modules.get(parent, ""), {}) if parent else top_level
            first, dot, rest = child.partition(".")
            new_child = children.get(child) or children.get(first, first) + dot + rest
            return f"{translate_module_path(parent)}.{new_child}".lstrip(".")

        return translate_module_path

    def _mapped_entries(self, actual: Trace, golden: Trace) -> dict[str, Counterpart]:
        """Return the counterpart of each entry whose tensors the data mapping names."""
        entries: dict[str, Counterpart] = {}
        if not self._data:
            return entries
        ours = _tensors_by_name(actual)
        theirs = _tensors_by_name(golden)
        for our_name, their_name in self._data.items():
            if our_name in ours and their_name in theirs:
                entry, slot = ours[our_name]
                golden_entry, golden_slot = theirs[their_name]
                counterpart = entries.setdefault(entry, Counterpart(golden_entry, {}))
                if counterpart.name != golden_entry:
                    raise self._make_mapping_error(
                        "data", f"the tensors of {entry} are mapped to two entries"
                    )
                counterpart.slots[slot] = golden_slot
        return entries

    def _note_absent(self, kind: str, wanted: Iterable[str], known: set[str]) -> list[str]:
        absent = [name for name in wanted if name.partition(".")[0] not in known]
        return [f"{self.shown[kind]}: the target has no {', '.join(absent[:5])}"] if absent else []

    def _require_names(self, kind: str, side: str, traces: Sequence[Trace], wanted: Iterable[str]) -> None:
        names_in = _tensors_by_name if kind == "data" else _cell_names
        known = {name for trace in traces for name in names_in(trace)}
        for name in wanted:
            if name not in known:
                similar = [other for other in known if other[:12] == name[:12]] or list(known)
                raise MsprobeError(
                    f"{self.shown[kind]}: the {side} has no {name!r}. The target's names go on the left, and "
                    f"the golden's on the right. {suggest_choice(name, similar[:2000])}"
                )


def _cell_names(trace: Trace) -> list[str]:
    return [f"{path}.{class_name}" for path, class_name in trace.modules.items()]


def _tensors_by_name(trace: Trace) -> dict[str, tuple[str, str]]:
    """Return the entry and the slot behind each of msprobe's names for a tensor."""
    tensors = {}
    for op in trace.ops:
        for side, slots in (("input", op.inputs), ("output", op.outputs)):
            for slot in slots:
                name = names.tensor_name(op, slot, output=side == "output")
                tensors[name] = op.name, f"{side}.{position_of(slot)}"
                tensors[name.replace(".input.", ".kwargs.")] = tensors[name]
    return tensors
