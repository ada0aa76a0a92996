"""Parse and spell msprobe's names for calls and tensors, such as ``Functional.gelu.0.forward.output.0``."""

from __future__ import annotations

import re
from functools import lru_cache
from typing import NamedTuple

from pytest_msprobe.trace.op_names import canonical_op_name
from pytest_msprobe.trace.records import Kind, Op

_PHASES = ("forward", "backward")
_MODULE_PREFIXES = ("Module", "Cell")
_OPERATORS = ("add", "sub", "mul", "rsub", "eq", "ne", "lt", "le", "gt", "ge", "and", "or", "xor", "setitem")
_METHOD_NAMES = {name: f"__{name}__" for name in _OPERATORS} | {"div": "__truediv__", "remainder": "__mod__"}
# The ops that are usually called from torch.nn.functional, and from torch itself.
_FUNCTIONAL = re.compile(
    r"linear$|^conv(\d|_tr)|pool|dropout|.elu|glu$|mish|^hard|^soft|_softmax|embedding|._norm$|_loss$|entropy"
    r"|attention|^(pad|interpolate|normalize|one_hot|grid_sample|kl_div)$"
)
_TORCH = re.compile(
    r"^(_|linalg_)|_like$|^(cat|stack|where|matmul|addmm|bmm|baddbmm|einsum|tanh|rsqrt|arange|full|gru|outer)$"
)


class EntryName(NamedTuple):
    """The parts of an entry's name. ``stem`` and ``number`` are the same for a call and its backward pass."""

    kind: Kind
    stem: str  # such as "Functional.gelu" or "Module.fc1.Linear"
    number: str  # which call of that stem it is, or "" if the name does not say
    phase: str


def parse_entry_name(name: str) -> EntryName:
    """Split an entry's name. An op has its number before the phase, and a module after it."""
    stem, middle, last = name.rsplit(".", 2) if name.count(".") > 1 else (name, "", "")
    if last in _PHASES:
        return EntryName("op", stem, middle, last)
    if middle in _PHASES:
        return EntryName("module", stem, last, middle)
    if middle == "parameters_grad":
        return EntryName("gradient", stem, last, "backward")
    if last == "parameters_grad":
        return EntryName("gradient", f"{stem}.{middle}", "", "backward")
    if last == "debug":
        return EntryName("save", stem, middle, "backward" if stem.endswith("_grad") else "forward")
    return EntryName("op", name, "", "forward")


@lru_cache(maxsize=4096)
def op_of(stem: str) -> str:
    """Return the op of a stem: ``Tensor.__mul__`` and ``Primitive.mul_op.Mul`` become ``mul``."""
    prefix, _, api = stem.partition(".")
    if prefix == "Primitive":
        return api.rpartition(".")[2].lower()
    return canonical_op_name(api.removesuffix(".default").replace(".", "_") or prefix)


def module_of(stem: str) -> tuple[str, str]:
    """Return the path and the class of the module that a stem names."""
    prefix, _, rest = stem.partition(".")
    path, _, kind = (rest if prefix in _MODULE_PREFIXES else stem).rpartition(".")
    return path, kind


def by_index(model: object) -> object:
    """Turn a list of models into a dict by position, which is how msprobe names them."""
    if isinstance(model, list | tuple):
        return {str(index): item for index, item in enumerate(model)}
    return model


def stem_of(op: Op, framework: str) -> str:
    """Return the stem that msprobe would most likely give an op.

    A trace does not say whether ``a + b`` or ``torch.add(a, b)`` was written, so this takes the usual one.
    """
    if op.collective and op.collective.alone:
        return f"Distributed.{op.op}"
    if op.op.startswith("npu_"):
        return f"NPU.{op.op}"
    if _FUNCTIONAL.search(op.op):
        return f"Functional.{op.op}"
    if _TORCH.search(op.op):
        return f"{'Torch' if framework == 'torch' else 'Mint'}.{op.op}"
    return f"Tensor.{_METHOD_NAMES.get(op.op, op.op)}"


def tensor_name(op: Op, slot: str, *, output: bool, name: str = "") -> str:
    """Return the name of a tensor in msprobe's comparison. ``name`` stands in for the op's own."""
    name = name or op.name
    if op.kind in ("gradient", "save", "state"):
        return name + slot.removeprefix(slot.partition(".")[0])
    if slot.startswith("parameters."):
        return f"{name}.{slot}"
    if op.phase == "backward":
        slot = slot.removeprefix("grad").removeprefix(".")
    if output or op.phase == "backward":
        slot = slot.removeprefix("out").removeprefix("after").removeprefix(".") or "0"
    return f"{name}.{'output' if output else 'input'}.{slot}"


def dtype_name(dtype: str, *, torch: bool) -> str:
    """Spell a dtype as a dump does: ``torch.bfloat16`` for torch, and ``BFloat16`` for MindSpore."""
    if torch:
        return f"torch.{dtype}"
    return dtype.capitalize().replace("Bf", "BF").replace("Ui", "UI")


def parameter_of(op: Op) -> str:
    """Return the last part of the name of a gradient's parameter.

    That is ``weight`` for ``fc1.weight.grad`` and for ``Module.fc1.Linear.parameters_grad.0.weight``.
    """
    return op.name.partition("#")[0].removesuffix(".grad").rpartition(".")[2]


def position_of(slot: str) -> str:
    """Return a slot without its role, so that the slots of two tools can be matched.

    ``out``, ``out.0``, ``after.0`` and ``grad.out`` all become ``0``.
    """
    for prefix in ("grad", "out", "after", "value"):
        if slot == prefix or slot.startswith(f"{prefix}."):
            slot = slot[len(prefix) + 1 :]
    return slot or "0"
