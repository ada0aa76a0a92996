"""Read the steps that one process dumped, as a trace."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Callable, Sequence
from functools import lru_cache
from itertools import islice
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from pytest_msprobe.errors import MsprobeError
from pytest_msprobe.store.msprobe import files, names, sequence, values
from pytest_msprobe.store.msprobe.names import Entry
from pytest_msprobe.store.msprobe.values import TorchLoader, Values
from pytest_msprobe.trace.fingerprint import flatten
from pytest_msprobe.trace.records import Array, Collective, Op, Scope, Summary, Trace
from pytest_msprobe.trace.slots import gradient_slot

# The arguments that an op only writes to. What they held before is chance.
_BUFFERS = [
    (
        re.compile(r"^(copy|fill|zero|normal|uniform|random|bernoulli|exponential)_$|_like$|^new_|^setitem$"),
        "0",
    ),
    (re.compile(r"^i?recv$|^broadcast$|^_?(all_gather|reduce_scatter|all_to_all)"), "0 tensor output"),
    (re.compile(r"^_?all_gather"), "tensor_list output_tensor"),
    (re.compile(r"^all_to_all"), "output_tensor_list"),
]
_ROOTED = {"gather": {"1", "gather_list"}, "scatter": {"0", "tensor"}}
_BLANK_RESULTS = re.compile(r"^(new_)?empty|^resize_|^setitem$|^isend$")
# The numbers that these return describe memory or a generator, and differ between sound runs.
_ABOUT_THE_CALL = re.compile(r"stride|data_ptr|^is_|storage|device|^npu_|seed")
_SCALED_AWAY = ("addmm", "addmv", "addr", "addbmm", "baddbmm")
_SAME_FOR_BOTH = ("out.4", "out.5")  # the seed and offset of npu_fusion_attention are neither's business


@lru_cache(maxsize=4096)
def _unread(stem: str) -> frozenset[str]:
    op = names.op_of(stem)
    found = {slot for pattern, slots in _BUFFERS if pattern.search(op) for slot in slots.split()}
    return frozenset(found | (_ROOTED.get(op, set()) if stem.startswith("Distributed.") else set()))


class DumpReader:
    def __init__(self, show: Callable[[Path], str], read_torch: TorchLoader) -> None:
        self._show = show
        self._read_torch = read_torch
        self.trace = Trace(options={"dump": True}, tensor=self._tensor)
        self.notes: dict[str, None] = {}
        self.broken_off = ""  # the first file that is not whole

    def _tensor(self, summary: Summary, dtype: str) -> Array | None:
        if not (summary.statistics and summary.statistics.file):
            return None
        file = Path(summary.statistics.file)
        if (array := values.load(file, self._show(file), self._read_torch)) is None:
            self.notes[
                f"some tensors are missing from {self._show(file.parent)}; their statistics stand in"
            ] = None
            return None
        return flatten(array)

    def add(self, step: int, file: Path) -> None:
        shown = self._show(file)
        document, whole = files.read_entries(file, shown)
        data = document["data"]
        if not whole:
            self.broken_off = self.broken_off or shown
            self.notes[f"{shown} breaks off after {len(data)} entries"] = None
        if not data:
            return
        framework = "mindspore" if document.get("framework") == "mindspore" else "torch"
        self.trace.environment[framework] = ""
        self.trace.options |= {key: document.get(key) for key in ("task", "level", "exported")}
        self.trace.options["release"] = 8 if any(map(_is_of_release_8, islice(data.items(), 64))) else 26
        extras = [files.read_beside(file, name) for name in ("stack.json", "construct.json")]
        if None in extras:
            self.notes[f"stack.json or construct.json beside {shown} is damaged, and was not used"] = None
        if sequence.is_sorted(data):
            data = self._unsorted(document, extras[0] or {}, extras[1] or {}, shown)
        if _starts_midway(data):
            self.trace.options["partial"] = True
        entries = _Step(self.trace, step, file.parent, files.locations(extras[0] or {}), extras[1] or {})
        name = ""
        try:
            for name in _in_order(data):
                entries.add(name, data[name])
        except (TypeError, ValueError, LookupError, AttributeError, ArithmeticError, RecursionError) as error:
            raise MsprobeError(
                f"{shown}: the entry {name!r} is not as msprobe writes it: {error}. Dump again."
            ) from None

    def _unsorted(
        self, document: dict[str, Any], stacks: dict[str, Any], parents: dict[str, Any], shown: str
    ) -> dict[str, Any]:
        """The entries in the order in which they ran. A few may have run in the order of their names."""
        data = document["data"]
        try:
            order = sequence.recovered(data, stacks, parents)
        except RecursionError:
            raise MsprobeError(f"{shown} is nested too deeply to be a dump. Dump again.") from None
        if order != list(data) or sequence.is_sorted(document):
            self.trace.options["sorted"] = True
            self.notes[
                "a dump's keys were sorted; its order was recovered from call numbers, stacks and dataflow"
            ] = None
        return {name: data[name] for name in order}


def _is_of_release_8(entry: tuple[str, Any]) -> bool:
    return entry[0].endswith(".parameters_grad") or (type(entry[1]) is dict and "is_recompute" in entry[1])


def _starts_midway(data: dict[str, Any]) -> bool:
    """A dump does not say that a scope or a list chose its entries, but their numbers may."""
    entries = map(names.parse, islice(data, 16))
    firsts = {
        entry.stem: entry.number
        for entry in reversed(list(entries))
        if entry.kind == "op" and entry.phase == "forward"
    }
    return any(number not in ("", "0") for number in firsts.values())


def _in_order(data: dict[str, Any]) -> Sequence[str]:
    """msprobe 8 lists the gradients of a module's parameters right after its forward call."""
    early = {
        name.removesuffix(".parameters_grad"): name for name in data if name.endswith(".parameters_grad")
    }
    if not early:
        return list(data)
    arrivals = {
        e.stem: name for name in data if ".backward." in name and (e := names.parse(name)).stem in early
    }
    after = {name: early.pop(stem) for stem, name in arrivals.items()}
    order = []
    for name in data:
        if not name.endswith(".parameters_grad"):
            order += [name, after[name]] if name in after else [name]
    return [*order, *reversed(early.values())]


class _Step:
    def __init__(
        self, trace: Trace, step: int, folder: Path, locations: dict[str, str], parents: dict[str, Any]
    ) -> None:
        self._trace = trace
        self._step = step
        self._locations = locations
        self._parents = parents
        self._values = Values(trace, folder)
        self._outside = Scope(step=step)
        self._scopes: dict[str, Scope] = {}
        self._forward: dict[tuple[str, str], int] = {}
        self._latest: dict[str, Op] = {}  # each module's last call
        self._launched: Counter[str] = Counter()

    def _scope(self, name: str) -> Scope:
        """Of a module's entry."""
        if name not in self._scopes:
            entry = names.parse(name)
            scope = self._outside
            if entry.kind != "op":
                path, kind = names.module_of(entry.stem)
                self._trace.modules[path] = kind
                scope = Scope(path, int(entry.number or 0), self._step)
            self._scopes[name] = scope
        return self._scopes[name]

    def add(self, name: str, content: Any) -> None:
        entry = names.parse(name)
        if entry.kind == "save":
            op = Op(name, entry.stem.removesuffix("_grad"), self._outside, "save", entry.phase)
            self._values.take(content, "value", op.outputs, numbers=True)
            self._trace.ops.append(op)
        elif entry.kind == "gradient":
            self._add_gradients(name, entry, content or {})
        else:
            self._add_call(name, entry, content or {})

    def _add_gradients(self, name: str, entry: Entry, content: dict[str, Any]) -> None:
        scope = replace(self._scope(name), call=-1)
        call = self._latest.get(entry.stem)
        for parameter, grads in sorted(content.items()):
            op = Op(
                f"{name}.{parameter}", "grad", scope, "gradient", "backward", call.location if call else ""
            )
            self._values.take(grads[-1] if type(grads) is list and grads else grads, "grad", op.outputs)
            if op.outputs:
                self._trace.ops.append(op)

    def _add_call(self, name: str, entry: Entry, content: dict[str, Any]) -> None:
        kind, stem, number, phase = entry
        ops = self._trace.ops
        location = self._locations.get(name, "")
        if kind == "module":
            scope = self._scope(name)
            op = Op(name, self._trace.modules[scope.module], scope, kind, phase, location)
        else:
            parent = self._parents.get(name)
            parent = parent[0] if type(parent) is list else parent  # Megatron adds the micro step
            op = Op(
                name,
                names.op_of(stem),
                self._scope(parent) if parent else self._outside,
                kind,
                phase,
                location,
            )
        if phase == "forward":
            self._forward[stem, number] = len(ops)
            self._latest[stem] = op
            self._read_forward(op, stem, content)
        else:
            if (index := self._forward.get((stem, number))) is not None:
                op.forward = index
                op.scope = ops[index].scope
                op.location = ops[index].location
            self._read_all(content.get("input"), "grad.out", op.inputs)
            for position, item in enumerate(content.get("output") or ()):
                self._values.take(item, gradient_slot(position), op.outputs)
        ops.append(op)

    def _read_all(self, items: Any, slot: str, tensors: dict[str, int], *, numbers: bool = False) -> None:
        self._values.take(
            items[0] if type(items) is list and len(items) == 1 else items, slot, tensors, numbers=numbers
        )

    def _read_forward(self, op: Op, stem: str, content: dict[str, Any]) -> None:
        take = self._values.take
        inputs = op.inputs
        arguments = op.arguments
        for position, item in enumerate(content.get("input_args") or ()):
            if (literal := take(item, slot := str(position), inputs)) != "<tensor>":
                arguments[slot] = literal
        for slot, item in (content.get("input_kwargs") or {}).items():
            if (literal := take(item, slot, inputs if slot != "out" else {})) != "<tensor>":
                arguments[slot] = literal
        self._read_all(content.get("output"), "out", op.outputs, numbers=not _ABOUT_THE_CALL.search(op.op))
        if op.kind == "module":
            for name, item in (content.get("parameters") or {}).items():
                take(item, f"parameters.{name}", inputs)
            return
        unread = _unread(stem) | ({"0"} if arguments.get("beta") == 0 and op.op in _SCALED_AWAY else set())
        if unread:
            self._blank(inputs, [slot for slot in inputs if slot.partition(".")[0] in unread])
        if _BLANK_RESULTS.search(op.op):
            self._blank(op.outputs, list(op.outputs))
        elif op.op.startswith("npu_fusion_attention"):
            self._blank(op.outputs, [slot for slot in _SAME_FOR_BOTH if slot in op.outputs])
        if stem.startswith("Distributed."):
            op.collective = self._collective(op)

    def _blank(self, tensors: dict[str, int], slots: list[str]) -> None:
        for slot in slots:
            tensors[slot] = self._trace.add(
                replace(self._trace.values[tensors[slot]], summary=None, origin="blank")
            )

    def _collective(self, op: Op) -> Collective:
        """A dump names the group only where the caller did, and never its own rank."""
        lists = (value for value in op.arguments.values() if type(value) is list)
        group = next((tuple(value) for value in lists if value and all(type(r) is int for r in value)), ())
        channel = f"{'message' if op.op.endswith(('send', 'recv')) else op.op}/{group}"
        self._launched[channel] += 1
        return Collective(op.op, group, f"{channel}/{self._step}/{self._launched[channel]}")
