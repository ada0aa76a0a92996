"""Write a recorded call as MindSpore source code."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import mindspore as ms

from pytest_msprobe.frameworks import nests
from pytest_msprobe.frameworks.mindspore import devices, host
from pytest_msprobe.frameworks.mindspore.replay.snapshot import Snapshot
from pytest_msprobe.frameworks.protocol import Baseline
from pytest_msprobe.repro import spelling
from pytest_msprobe.repro.case import Case, NoRepro
from pytest_msprobe.repro.literals import literal
from pytest_msprobe.trace.fingerprint import flatten
from pytest_msprobe.trace.slots import argument_slot, forward_slot, gradient_slot, is_written_slot

_IMPORTS = ["import mindspore as ms", "from mindspore import ops", "from safetensors.numpy import load_file"]
_FIRST_USE = [
    "try:  # under NumPy 2, MindSpore raises once, at the first number that it parses",
    "    ms.Tensor([1.0]) + 1",
    "except (ImportError, SystemError):",
    "    pass",
]
_NUMBERS = "np.asarray(tensor if isinstance(tensor, np.ndarray) else {}.asnumpy(), {}).ravel()"


def write_case(snapshot: Snapshot, slot: str, root: Path, baseline: Baseline | None) -> Case:
    callee = snapshot.callee
    operands = snapshot.operands
    arrays = operands | {gradient_slot(output): grad for output, grad in snapshot.grads.items()}
    names = spelling.variables(arrays)
    moving = snapshot.differentiated
    function, imports, search_path = _function(snapshot, root)
    first = [*_choose(snapshot.device), *_FIRST_USE, *(f"import {module}" for module in imports)]

    def load(name: str, parameter: bool) -> str:
        source = (
            f"ms.Tensor(data[{names[name]!r}], {_source(host.dtype_of(arrays[name].dtype.name), '', {})})"
        )
        if parameter:
            source = f"ms.Parameter({source}, name={names[name]!r}, requires_grad={name in moving})"
        return f"{names[name]} = {source}"

    native = callee.primitive is not None
    given = {key: _source(value, key, names, native) for key, value in callee.arguments.items()}
    call = f"op({', '.join(spelling.argument(key, source) for key, source in given.items())})"
    body = [
        *first,
        *(load(s, s in callee.parameters and s not in moving) for s in arrays),
        f"op = {function}",
    ]

    def output(name: str) -> str:
        if is_written_slot(name):
            return names[argument_slot(name)]
        parts = "".join(f"[{part if part.isdigit() else repr(part)}]" for part in name.split(".")[1:])
        return "result" + (callee.primitive.kind.selector(name) if callee.primitive else parts)

    if moving:
        variables = ", ".join(names[name] for name in moving)
        grads = ", ".join(names[gradient_slot(name)] for name in snapshot.grads)
        position = moving.index(forward_slot(slot))
        body += [
            "",
            f"def forward({variables}):",
            f"    result = {call}",
            f"    return {', '.join(map(output, snapshot.grads))}",
            "",
            f"gradient = ms.vjp(forward, {variables})[1]({grads})[{position}]",
        ]
    else:
        body.append(f"result = {call}")
    search = None
    if baseline and baseline.device == "cpu" and snapshot.name not in (*baseline.references, "setitem"):
        args, kwargs = nests.split(given)
        keywords = [f"kwargs={{{', '.join(f'{k!r}: {v}' for k, v in kwargs.items())}}}"] * bool(kwargs)
        loads = (load(s, s in callee.parameters or s in moving) for s in operands)
        search = [*first, *loads, f"msprobe.fuzz({', '.join([function, *args, *keywords])})"]
    in_place = snapshot.name.endswith("_") or snapshot.name == "setitem"
    stray = is_written_slot(slot) and not (in_place or slot[6:] in callee.parameters)
    pairs = any(array.dtype.kind == "c" for array in arrays.values())
    rare = any(array.dtype.isbuiltin != 1 for array in arrays.values()) or "bfloat16" in call
    numbers = _NUMBERS.format("tensor.float()" if rare else "tensor", "complex" if pairs else "float")
    return Case(
        _IMPORTS,
        body,
        "gradient" if moving else output(slot),
        numbers + ".view(float)" * pairs,
        {names[name]: host.portable(array) for name, array in arrays.items()},
        flatten(host.portable(operands[argument_slot(slot)])) if stray else None,
        search_path,
        search,
    )


def _choose(device: str) -> list[str]:
    target = devices.TARGETS[device]
    return [f"if ms.get_context('device_target') != {target!r}:", f"    ms.set_device({target!r})"]


def _function(snapshot: Snapshot, root: Path) -> tuple[str, list[str], Path | None]:
    callee = snapshot.callee
    if callee.cell is not None:
        raise NoRepro("it is a whole cell, which cannot be written down without the model's code")
    if (primitive := callee.primitive) is not None:
        if primitive.kind.spelling is None or primitive.kind.primitive == "Custom":
            raise NoRepro("it is a custom primitive, which cannot be written down without the model's code")
        settings = [spelling.argument(k, _source(v, k, {})) for k, v in primitive.settings.items()]
        return f"{primitive.kind.spelling}({', '.join(settings)})", [], None
    if snapshot.name == "getitem":
        return "ms.Tensor.__getitem__", [], None
    if snapshot.name == "setitem":
        target = "x * 1" if snapshot.differentiated else "x"
        return f"lambda x, index, value: (y := {target}, y.__setitem__(index, value))[0]", [], None
    return spelling.imported(callee.function, root)


def _source(value: Any, slot: str, names: Mapping[str, str], native: bool = True) -> str:
    """Return an expression for an argument. Unless the op is MindSpore's own, its text must look harmless."""

    def mindspore_literal(leaf: Any, leaf_slot: str) -> str | None:
        if isinstance(leaf, ms.Type):
            return f"ms.{host.dtype_name(leaf)}".replace("bool", "bool_")
        if isinstance(leaf, str) and not (native or nests.HARMLESS_TEXT.fullmatch(leaf)):
            raise NoRepro(
                f"its argument {leaf_slot} is text that may be private, and repros get passed around"
            )
        return None

    return literal(value, slot, names, mindspore_literal)
