"""Write a recorded trace as msprobe 26 would have dumped it."""

from __future__ import annotations

import json
import re
import zlib
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from itertools import groupby
from pathlib import Path
from typing import Any

import numpy as np

from pytest_msprobe.judge.run.port.dialects import framework_of
from pytest_msprobe.store.msprobe import names
from pytest_msprobe.store.msprobe.names import parameter_of, position
from pytest_msprobe.store.msprobe.values import TENSORS
from pytest_msprobe.trace.dump_entries import as_entries
from pytest_msprobe.trace.fingerprint import extremes_and_mean, with_statistics
from pytest_msprobe.trace.records import Array, Op, Statistics, Trace, Value, numpy_dtype
from pytest_msprobe.trace.slots import gradient_slot

TorchWriter = Callable[[Path, Array], None]
_LEVELS = {"module": "L0", "api": "L1", "kernel": "L1"}
_UNSAFE = re.compile(r"[^A-Za-z0-9_.-]")


def export(trace: Trace, root: Path, rank: int | None, write_torch: TorchWriter) -> Iterator[Path]:
    """Yields the folder of each step when it is written."""
    entries = as_entries(trace)
    ordered = sorted(enumerate(entries.ops), key=lambda pair: pair[1].scope.step)
    for step, ops in groupby(ordered, lambda pair: pair[1].scope.step):
        folder = root / f"step{step}" / f"rank{'' if rank is None else rank}"
        folder.mkdir(parents=True, mode=0o750)
        dump = _Dump(entries, folder, write_torch)
        for index, op in ops:
            dump.add(index, op)
        dump.write()
        yield folder


class _Dump:
    def __init__(self, trace: Trace, folder: Path, write_torch: TorchWriter) -> None:
        self._trace = trace
        self._folder = folder
        self._write_torch = write_torch
        self._framework = "mindspore" if framework_of(trace) == "mindspore" else "torch"
        self._tensors = trace.options.get("store") == "tensor" or bool(trace.options.get("tensors"))
        self._data: dict[str, Any] = {}
        self._saved: dict[str, Any] = {}
        self._parents: dict[str, str | None] = {}
        self._stacks: dict[str, list[str]] = {}
        self._counts: Counter[str] = Counter()
        self._calls: dict[int, str] = {}  # a forward call's name, less its direction

    def _numbered(self, stem: str) -> str:
        stem = _safe(stem, 200)
        self._counts[stem] += 1
        return f"{stem}.{self._counts[stem] - 1}"

    def _module(self, path: str) -> str:
        prefix = "Module" if self._framework == "torch" else "Cell"
        return f"{prefix}.{_safe(path)}.{_safe(self._trace.modules.get(path, prefix))[:40]}"

    def add(self, index: int, op: Op) -> None:
        path = op.scope.module
        if op.kind == "save":
            name = f"{self._numbered(op.op + '_grad' * (op.phase == 'backward'))}.debug"
            self._saved[name] = self._nest(name, op, op.outputs, output=True, bare=True)
        elif op.kind == "gradient" and path and self._trace.options.get("level") not in ("api", "kernel"):
            parameter = _safe(parameter_of(op))
            stem = f"{self._module(path)}.parameters_grad"
            entry = f"{stem}.{self._numbered(f'{stem}.{parameter}').rpartition('.')[2]}"
            self._data.setdefault(entry, {})[parameter] = [
                self._tensor(f"{entry}.{parameter}", op.outputs["grad"])
            ]
        elif op.kind == "module" and path:
            self._forward(
                self._numbered(f"{self._module(path)}.forward"), op, self._parent(path.rpartition(".")[0], op)
            )
        elif op.kind == "op" and op.phase == "forward":
            self._calls[index] = self._numbered(names.stem_of(op, self._framework))
            self._forward(f"{self._calls[index]}.forward", op, self._parent(path, op))
        elif op.kind == "op":
            call = self._calls.pop(-1 if op.forward is None else op.forward, None)
            name = f"{call or self._numbered(names.stem_of(op, self._framework))}.backward"
            self._data[name] = {
                "input": self._nest(name, op, op.inputs, output=False),
                "output": self._nest(name, op, self._by_position(op), output=True),
            }
            self._parents[name] = None

    def _by_position(self, op: Op) -> dict[str, int]:
        """The gradients of keyword arguments come after the others."""
        numbered = {slot: value for slot, value in op.outputs.items() if position(slot).isdigit()}
        start = max((int(position(slot)) + 1 for slot in numbered), default=0)
        others = (value for slot, value in op.outputs.items() if slot not in numbered)
        return numbered | {gradient_slot(start + n): value for n, value in enumerate(others)}

    def _parent(self, path: str, op: Op) -> str | None:
        """The call that is under way, and whose entry is yet to come."""
        stem = f"{self._module(path)}.forward"
        return f"{stem}.{self._counts[stem]}" if path and self._trace.options.get("level") != "api" else None

    def _forward(self, name: str, op: Op, parent: str | None) -> None:
        given: dict[str, Any] = {key: _scalar(value) for key, value in op.arguments.items()}
        for slot, value in op.inputs.items():
            _put(
                given, slot.split("."), self._tensor(names.of_value(op, slot, output=False, name=name), value)
            )
        parameters = given.pop("parameters", {}) if op.kind == "module" else None
        count = max((int(key) + 1 for key in given if key.isdigit()), default=0)
        self._data[name] = {
            "input_args": [_listed(given.get(str(n))) for n in range(count)],
            "input_kwargs": {_safe(key): _listed(item) for key, item in given.items() if not key.isdigit()},
            "output": self._nest(name, op, op.outputs, output=True),
        } | ({} if parameters is None else {"parameters": parameters})
        self._parents[name] = parent
        self._stacks.setdefault(op.location, []).append(name)

    def _nest(self, name: str, op: Op, slots: Mapping[str, int], *, output: bool, bare: bool = False) -> Any:
        found: dict[str, Any] = {}
        for slot, value in slots.items():
            place = position(slot)
            if not bare and (not place[0].isdigit() or place in found):
                place = f"0.{place}" if not place[0].isdigit() else str(len(found))
            side = "" if bare else f".{'output' if output else 'input'}"
            _put(found, place.split("."), self._tensor(f"{name}{side}.{place}", value))
        return found["0"] if bare and [*slots] == ["value"] else _listed(found) or []

    def _tensor(self, name: str, index: int) -> dict[str, Any]:
        value = self._trace.values[index]
        torch = self._framework == "torch"
        figures = _statistics(value)
        found: dict[str, Any] = {
            "type": f"{self._framework}.Tensor",
            "dtype": names.of_dtype(value.dtype, torch),
            "shape": list(value.shape),
            "Max": figures.max,
            "Min": figures.min,
            "Mean": figures.mean,
            "Norm": figures.norm,
        }
        if value.dtype == "bool" and figures.max is not None:
            found |= {"Max": bool(figures.max), "Min": bool(figures.min), "Mean": None, "Norm": None}
        elif not value.shape:
            found["Norm"] = figures.max
        if self._tensors and (flat := self._trace.elements(value)) is not None:
            kind = numpy_dtype(value.dtype)
            array = (flat.view(kind) if kind.kind == "c" else flat.astype(kind, copy=False)).reshape(
                value.shape
            )
            file = self._folder / TENSORS / f"{_safe(name, 240)}.{'pt' if torch else 'npy'}"
            file.parent.mkdir(exist_ok=True, mode=0o750)
            if torch:
                self._write_torch(file, array)
            else:  # NumPy's files have no bfloat16, and msprobe widens it too
                np.save(file, array if kind.kind in "biufc" else array.astype(np.float32))
            found["data_name"] = file.name
            file.chmod(0o640)
        return found

    def write(self) -> None:
        header = {
            "task": "tensor" if self._tensors else "statistics",
            "level": _LEVELS.get(str(self._trace.options.get("level")), "mix"),
            "framework": "pytorch" if self._framework == "torch" else "mindspore",
            "dump_data_dir": TENSORS if self._tensors else None,
            "exported": True,
        }
        frames = {
            place: f"File {place.rpartition(':')[0]}, line {place.rpartition(':')[2]}, in ?, \n "
            for place in self._stacks
        }
        documents: dict[str, Any] = (
            {"debug.json": header | {"level": "debug", "data": self._saved}} if self._saved else {}
        )
        if self._data or not self._saved:
            documents["dump.json"] = header | {"data": self._data}
            documents["construct.json"] = {
                n: p if p in self._data else None for n, p in self._parents.items()
            }
            documents["stack.json"] = {
                str(n): [entries, [frames[place]]] for n, (place, entries) in enumerate(self._stacks.items())
            }
        for name, document in documents.items():
            (self._folder / name).write_text(json.dumps(document), encoding="utf-8")
            (self._folder / name).chmod(0o640)  # msprobe refuses a file that others may write


def _safe(name: str, length: int = 130) -> str:
    """msprobe refuses other characters. Names that differ still do."""
    plain = _UNSAFE.sub(lambda found: f"u{ord(found[0]):04x}", name)
    return plain if len(plain) <= length else f"{plain[: length - 9]}_{zlib.crc32(plain.encode()):08x}"


def _statistics(value: Value) -> Statistics:
    """An older golden has only the norm, and small tensors whole."""
    summary = value.summary
    if summary is None or summary.sketch is None or not value.size:
        return Statistics()
    if summary.statistics is None and summary.whole is not None:
        summary = with_statistics(summary, *extremes_and_mean(summary.whole, value.dtype))
    return summary.statistics or Statistics(norm=summary.norm)


def _put(nest: dict[str, Any], path: list[str], leaf: Any) -> None:
    for key in path[:-1]:
        if isinstance(inner := nest.get(key), list):
            nest[key] = {str(n): item for n, item in enumerate(inner)}
        elif not isinstance(inner, dict) or "type" in inner:
            nest[key] = {}
        nest = nest[key]
    nest[path[-1]] = leaf


def _listed(item: Any) -> Any:
    """A dict whose keys are positions becomes a list."""
    if not isinstance(item, dict) or "type" in item:
        return item
    if item and all(key.isdigit() and len(key) < 6 for key in item):
        return [_listed(item.get(str(n))) for n in range(max(map(int, item)) + 1)]
    return {_safe(key): _listed(part) for key, part in item.items()}


def _scalar(literal: Any) -> Any:
    if literal is None or isinstance(literal, list):
        return literal and [_scalar(item) for item in literal]
    if literal in ("inf", "-inf", "nan"):
        literal = float(literal)
    if isinstance(literal, str) and literal.startswith("<"):
        return {"type": "torch.dtype", "value": literal[1:-1]} if literal.startswith("<torch.") else {}
    return {"type": type(literal).__name__, "value": literal}
