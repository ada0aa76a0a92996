"""MindSpore's ops and constants, as a stored run names them."""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import Any

import mindspore as ms
from mindspore import mint, ops

from pytest_msprobe.frameworks.mindspore import host, primitives
from pytest_msprobe.trace.dtypes import NAMES, canonical
from pytest_msprobe.trace.op_names import plain
from pytest_msprobe.trace.records import Array

_HOMES = {"Functional": ops, "Mint": mint, "MintFunctional": mint.nn.functional}
_ARITHMETIC = re.compile(r"mindspore\.(mint|ops\.(auto_generate|function\.(math|nn|array|linalg|clip)_func))")
_NO_ARITHMETIC = re.compile("print|dump|save|load|custom|py_?func|hook|summary|distributed", re.IGNORECASE)


def _primitive(op: str, arguments: dict[str, Any]) -> Any:
    """Our own trace has the settings, which tell apart the primitives that share a name."""
    for name, cls in vars(ops.auto_generate).items():
        if isinstance(cls, type) and issubclass(cls, ops.Primitive) and primitives.op_name(name) == op:
            kind = primitives.kind_of(name)
            given = {kind.title(key) if key.isdigit() else key: value for key, value in arguments.items()}
            if kind.operands and given.keys() == {*kind.settings, *kind.operands}:
                arguments.clear()
                arguments.update({str(n): given[key] for n, key in enumerate(kind.operands)})
                return cls(**{key: tuple(v) if type(v := given[key]) is list else v for key in kind.settings})
    return None


def function(stem: str, op: str, arguments: dict[str, Any]) -> Callable[..., Any] | None:
    """A dump does not have the arguments of a primitive's constructor, so it gets the default ones."""
    prefix, _, api = stem.partition(".")
    name = api.rpartition(".")[2]
    if _NO_ARITHMETIC.search(name or op):
        return None
    if not stem and (primitive := _primitive(op, arguments)):
        return primitive  # type: ignore[no-any-return]
    if prefix == "Primitive":
        kind = getattr(ops.auto_generate, name, None)
        return kind() if isinstance(kind, type) and issubclass(kind, ops.Primitive) else None
    for home in (_HOMES.get(prefix), *_HOMES.values()):
        found = getattr(home, plain(name) or op, None)
        if (
            callable(found)
            and not isinstance(found, type)
            and _ARITHMETIC.match(getattr(found, "__module__", ""))
        ):
            return found  # type: ignore[no-any-return]
    return None


def constant(text: str) -> object:
    if (name := canonical(text)) not in NAMES:
        raise LookupError(text)
    return getattr(ms, "bool_" if name == "bool" else name)


def tensor(array: Array, device: str, gradient: bool) -> Any:
    return ms.Parameter(host.tensor(array)) if gradient else host.tensor(array)
