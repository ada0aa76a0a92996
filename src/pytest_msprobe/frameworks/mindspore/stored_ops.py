"""Find MindSpore's ops and constants from the names that a stored run gives them."""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import Any

import mindspore as ms
from mindspore import mint, ops

from pytest_msprobe.frameworks.mindspore import host, primitives
from pytest_msprobe.trace.dtypes import NAMES, canonical_dtype
from pytest_msprobe.trace.op_names import canonical_op_name
from pytest_msprobe.trace.records import Array

_MODULES_BY_PREFIX = {"Functional": ops, "Mint": mint, "MintFunctional": mint.nn.functional}
_ALLOWED_MODULES = re.compile(
    r"mindspore\.(mint|ops\.(auto_generate|function\.(math|nn|array|linalg|clip)_func))"
)
_HAS_SIDE_EFFECTS = re.compile("print|dump|save|load|custom|py_?func|hook|summary|distributed", re.IGNORECASE)


def _primitive_from_trace(op: str, arguments: dict[str, Any]) -> Any:
    """Build the primitive for an op of our own trace, and leave only its call's arguments in ``arguments``.

    Several primitives may share an op's name. The names of the recorded arguments tell them apart.
    """
    for name, cls in vars(ops.auto_generate).items():
        if isinstance(cls, type) and issubclass(cls, ops.Primitive) and primitives.op_name(name) == op:
            kind = primitives.kind_of(name)
            given = {
                kind.argument_name(key) if key.isdigit() else key: value for key, value in arguments.items()
            }
            if kind.operands and given.keys() == {*kind.settings, *kind.operands}:
                arguments.clear()
                arguments.update({str(n): given[key] for n, key in enumerate(kind.operands)})
                settings = {key: given[key] for key in kind.settings}
                return cls(**{key: tuple(v) if type(v) is list else v for key, v in settings.items()})
    return None


def function(stem: str, op: str, arguments: dict[str, Any]) -> Callable[..., Any] | None:
    """Return the op that a stored call names, or None if it is unknown or does more than arithmetic.

    ``stem`` is msprobe's name for it, which only a dump has, and ``op`` is ours. A dump does not have the
    arguments of a primitive's constructor, so the primitive gets the default ones.
    """
    prefix, _, api = stem.partition(".")
    name = api.rpartition(".")[2]
    if _HAS_SIDE_EFFECTS.search(name or op):
        return None
    if not stem and (primitive := _primitive_from_trace(op, arguments)):
        return primitive  # type: ignore[no-any-return]
    if prefix == "Primitive":
        kind = getattr(ops.auto_generate, name, None)
        return kind() if isinstance(kind, type) and issubclass(kind, ops.Primitive) else None
    for module in (_MODULES_BY_PREFIX.get(prefix), *_MODULES_BY_PREFIX.values()):
        found = getattr(module, canonical_op_name(name) or op, None)
        if (
            callable(found)
            and not isinstance(found, type)
            and _ALLOWED_MODULES.match(getattr(found, "__module__", ""))
        ):
            return found  # type: ignore[no-any-return]
    return None


def constant(text: str) -> object:
    """Return the dtype that the text names. Raises LookupError."""
    if (name := canonical_dtype(text)) not in NAMES:
        raise LookupError(text)
    return getattr(ms, "bool_" if name == "bool" else name)


def tensor(array: Array, device: str, gradient: bool) -> Any:
    """Make an argument for the op. One that needs a gradient has to be a Parameter."""
    return ms.Parameter(host.tensor(array)) if gradient else host.tensor(array)
