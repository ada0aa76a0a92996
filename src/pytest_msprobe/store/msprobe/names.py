"""msprobe's names for calls and tensors."""

from __future__ import annotations

import re
from functools import lru_cache
from typing import NamedTuple

from pytest_msprobe.trace.op_names import plain
from pytest_msprobe.trace.records import Kind, Op

_PHASES = ("forward", "backward")
_MODULES = ("Module", "Cell")
_OPERATORS = ("add", "sub", "mul", "rsub", "eq", "ne", "lt", "le", "gt", "ge", "and", "or", "xor", "setitem")
_SPELLINGS = {name: f"__{name}__" for name in _OPERATORS} | {"div": "__truediv__", "remainder": "__mod__"}
_FUNCTIONAL = re.compile(
    r"linear$|^conv(\d|_tr)|pool|dropout|.elu|glu$|mish|^hard|^soft|_softmax|embedding|._norm$|_loss$|entropy"
    r"|attention|^(pad|interpolate|normalize|one_hot|grid_sample|kl_div)$"
)
_TORCH = re.compile(
    r"^(_|linalg_)|_like$|^(cat|stack|where|matmul|addmm|bmm|baddbmm|einsum|tanh|rsqrt|arange|full|gru|outer)$"
)


class Entry(NamedTuple):
    """``stem`` and ``number`` are the same for a call and for its backward pass."""

    kind: Kind
    stem: str
    number: str
    phase: str


def parse(name: str) -> Entry:
    stem, middle, last = name.rsplit(".", 2) if name.count(".") > 1 else (name, "", "")
    if last in _PHASES:
        return Entry("op", stem, middle, last)
    if middle in _PHASES:
        return Entry("module", stem, last, middle)
    if middle == "parameters_grad":
        return Entry("gradient", stem, last, "backward")
    if last == "parameters_grad":
        return Entry("gradient", f"{stem}.{middle}", "", "backward")
    if last == "debug":
        return Entry("save", stem, middle, "backward" if stem.endswith("_grad") else "forward")
    return Entry("op", name, "", "forward")


@lru_cache(maxsize=4096)
def op_of(stem: str) -> str:
    """``Tensor.__mul__`` and ``Primitive.mul_op.Mul`` both become ``mul``."""
    prefix, _, api = stem.partition(".")
    if prefix == "Primitive":
        return api.rpartition(".")[2].lower()
    return plain(api.removesuffix(".default").replace(".", "_") or prefix)


def module_of(stem: str) -> tuple[str, str]:
    """The path and the class."""
    prefix, _, rest = stem.partition(".")
    path, _, kind = (rest if prefix in _MODULES else stem).rpartition(".")
    return path, kind


def by_index(model: object) -> object:
    """msprobe names the models of a list by their positions."""
    return {str(n): item for n, item in enumerate(model)} if isinstance(model, list | tuple) else model


def stem_of(op: Op, framework: str) -> str:
    """A trace does not say whether ``a + b`` or ``torch.add(a, b)`` was written, so this takes the usual."""
    if op.collective and op.collective.alone:
        return f"Distributed.{op.op}"
    if op.op.startswith("npu_"):
        return f"NPU.{op.op}"
    if _FUNCTIONAL.search(op.op):
        return f"Functional.{op.op}"
    if _TORCH.search(op.op):
        return f"{'Torch' if framework == 'torch' else 'Mint'}.{op.op}"
    return f"Tensor.{_SPELLINGS.get(op.op, op.op)}"


def of_value(op: Op, slot: str, *, output: bool, name: str = "") -> str:
    """As in a row of msprobe's comparison. ``name`` is the entry's, if that is not the op's own."""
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


def of_dtype(dtype: str, torch: bool) -> str:
    if torch:
        return f"torch.{dtype}"
    return dtype.capitalize().replace("Bf", "BF").replace("Ui", "UI")


def parameter_of(op: Op) -> str:
    """From ``fc1.weight.grad``, or from ``Module.fc1.Linear.parameters_grad.0.weight``."""
    return op.name.partition("#")[0].removesuffix(".grad").rpartition(".")[2]


def position(slot: str) -> str:
    """``out``, ``out.0`` and ``after.0`` are all the first result, as is ``grad.out`` of the gradients."""
    for prefix in ("grad", "out", "after", "value"):
        if slot == prefix or slot.startswith(f"{prefix}."):
            slot = slot[len(prefix) + 1 :]
    return slot or "0"
