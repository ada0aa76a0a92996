"""Make sense of a dispatched call: the op's name, its class, and its arguments as a user would write them."""

from __future__ import annotations

import inspect
import math
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any

import mindspore as ms
import numpy as np
from mindspore import ops

from pytest_msprobe.frameworks import nests
from pytest_msprobe.frameworks.mindspore import host
from pytest_msprobe.frameworks.mindspore.private import generated
from pytest_msprobe.trace import dtypes

# Names that are torch's too, so that one tolerance rule or filter serves a model and its port.
_WORDS = {
    "ReLU": "Relu",
    "GeLU": "Gelu",
    "SiLU": "Silu",
    "SeLU": "Selu",
    "MatMul": "Matmul",
    "PRelu": "Prelu",
}
_SYNONYMS = {
    "muls": "mul", "divs": "div", "real_div": "div", "dense": "linear", "concat": "cat", "select": "where",
    "batch_matmul": "bmm", "reduce_sum": "sum", "reduce_mean": "mean", "func_dropout": "dropout",
}  # fmt: skip
_VARIANT = re.compile(r"(Ext|View|V\d|(?<=.)(Tensor|Scalar)+)+$")
_IGNORED = (
    "Generator",
    "Depend",
    "Shape",
    "TensorShape",
    "DType",
    "Rank",
    "Size",
    "TensorToScalar",
    "NewEmpty",
)
# Their other outputs are workspace or statistics, which hold other things on each device.
_RESULTS = {
    "batch_norm": (0,), "layer_norm": (0,), "group_norm": (0,), "rms_norm": (0,), "dropout": (0,),
    "dropout2d": (0,), "dropout3d": (0,), "lstm": (0, 1, 2), "flash_attention_score": (3,),
}  # fmt: skip
_RANDOM = re.compile("dropout|uniform|normal$|^rand|_random|bernoulli|multinomial|poisson|shuffle|^r_relu")
_OVERWRITES = re.compile(r"^assign$|^(copy|fill|zero|normal|uniform|random|bernoulli)_$|_like$|^new_")
_SEEDS = ("Seed0", "Seed1", "seed", "seed2", "offset")
_ENUMS = {
    "data_format": ("NCHW", "NHWC", "NCDHW"),
    "pad_mode": ("pad", "same", "valid"),
    "reduction": ("sum", "mean", "none"),
    "approximate": ("none", "tanh"),
    "rounding_mode": ("floor", "trunc"),
    "input_layout": ("BSH", "BNSD", "SBH", "BSND", "TND"),
}
_DTYPES = re.compile("dtype$|^(argmax|dst|output)_type$")
_LONGEST_LIST = 32


@cache
def op_name(primitive: str) -> str:
    """``AddExt`` is ``add``, ``InplaceCopy`` is ``copy_`` and ``Conv2D`` is ``conv2d``."""
    name = _VARIANT.sub("", primitive) or primitive
    for word, plain in _WORDS.items():
        name = name.replace(word, plain)
    name = re.sub(r"(?<=[a-z])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])", "_", name).lower()
    name = f"{name.removeprefix('inplace_')}_" if name.startswith("inplace_") else name
    return _SYNONYMS.get(name, name)


def name_of(op: Any) -> str:
    if isinstance(op, ops.Primitive):
        return op_name(op.name)
    owner = getattr(op, "__self__", op) if getattr(op, "__name__", "") == "apply" else op
    return str(getattr(owner, "__name__", type(owner).__name__))


def is_ignored(name: str) -> bool:
    """The compiler's own helpers, such as ``typeof``, are spelled in lower case."""
    return name in _IGNORED or name[0].islower()


def _parameters(method: Any) -> tuple[str, ...] | None:
    """None if it takes any number."""
    found = list(inspect.signature(method).parameters.values())[1:]
    starred = any(p.kind in (p.VAR_POSITIONAL, p.VAR_KEYWORD) for p in found)
    return None if starred else tuple(p.name for p in found)


@dataclass(frozen=True)
class Kind:
    """A class of primitives. The arguments of its constructor may trail those of the call."""

    primitive: str
    cls: Any

    @cached_property
    def name(self) -> str:
        return op_name(self.primitive)

    @cached_property
    def settings(self) -> tuple[str, ...]:
        return (_parameters(self.cls.__init__) or ()) if self.cls else ()

    @cached_property
    def operands(self) -> tuple[str, ...] | None:
        return _parameters(self.cls.__call__) if self.cls else None

    @cached_property
    def trailing(self) -> bool:
        return self.cls is not None and any(
            word in self.cls.__module__ for word in ("auto_generate", "manually_defined")
        )

    @cached_property
    def random(self) -> bool:
        return bool(_RANDOM.search(self.name))

    @cached_property
    def unread(self) -> str | None:
        """The slot of a tensor that only gives its shape, or its memory."""
        return "0" if _OVERWRITES.search(self.name) else None

    @cached_property
    def updates(self) -> bool:
        """Whether it is meant to change its first argument."""
        return self.name.endswith("_") or self.name.startswith(("assign", "apply_", "adam", "sgd"))

    @cached_property
    def spelling(self) -> str | None:
        for home, module in (("ops", ops), ("ops.auto_generate", generated)):
            if self.cls is not None and getattr(module, name := self.cls.__name__, None) is self.cls:
                return f"{home}.{name}"
        return None

    def results(self, result: Any) -> Any:
        if (kept := _RESULTS.get(self.name)) is None or not isinstance(result, tuple | list):
            return result
        return result[kept[0]] if len(kept) == 1 else [result[position] for position in kept]

    def selector(self, slot: str) -> str:
        """Source code that takes an output from all that the primitive returns."""
        kept = _RESULTS.get(self.name, ())
        return f"[{kept[0]}]" if len(kept) == 1 else "".join(f"[{part}]" for part in slot.split(".")[1:])

    def title(self, position: str) -> str:
        return (
            self.operands[int(position)] if self.operands and int(position) < len(self.operands) else position
        )


@cache
def kind_of(primitive: str, cls: Any = None) -> Kind:
    return Kind(primitive, cls or getattr(generated, primitive, None) or getattr(ops, primitive, None))


@dataclass
class Primitive:
    """With its arguments. ``instance`` is known for the older primitives only."""

    kind: Kind
    settings: dict[str, Any]
    operands: dict[str, Any]
    instance: Any = None

    @classmethod
    def of(cls, name: str, args: Sequence[Any]) -> Primitive:
        instance = args[0] if args and isinstance(args[0], ops.Primitive) else None
        kind, flat = (
            (kind_of(name), args) if instance is None else (kind_of(name, instance.__class__), args[2])
        )
        count = len(flat) - len(kind.settings)
        if kind.trailing and kind.settings and count >= 0:
            settings = {key: _readable(key, v) for key, v in zip(kind.settings, flat[count:], strict=True)}
        else:
            count = len(flat)
            settings = {} if instance is None else dict(instance.init_attrs)
        names = kind.operands if kind.operands and len(kind.operands) == count else [""] * count
        operands = {
            str(n): _readable(key, v) if type(v) is int else v
            for n, (key, v) in enumerate(zip(names, flat, strict=False))
        }
        return cls(kind, settings, operands, instance)

    def build(self) -> Any:
        return self.kind.cls(**self.settings) if self.instance is None else self.instance

    def arguments(self) -> dict[str, Any]:
        """Those that are not tensors, by name."""
        plain = {self.kind.title(n): v for n, v in self.operands.items() if not isinstance(v, host.TENSOR)}
        return self.settings | plain

    def take_seeds(self, arguments: dict[str, Any]) -> tuple[str, list[str]]:
        """A digest of the generator's state, and the slots of the tensors that hold it."""
        slots = [n for n in self.operands if self.kind.title(n) in _SEEDS]
        given = [arguments.pop(key) for key in _SEEDS if key in arguments]
        given += [array.tolist() for n in slots if (array := host.array(self.operands[n])) is not None]
        return nests.hashed(repr(given))[2:-1], slots


def _readable(key: str, value: Any) -> Any:
    """Dtypes and choices arrive as numbers."""
    return _choices(key).get(value, value) if type(value) is int else value


@cache
def _choices(key: str) -> dict[int, Any]:
    found = {}
    handlers = generated.gen_ops_prim
    for choice in dtypes.NAMES if _DTYPES.search(key) else _ENUMS.get(key, ()):
        with suppress(Exception):  # this release does not have it
            if key in _ENUMS:
                found[handlers.str_to_enum("", key, choice)] = choice
            else:
                found[handlers.dtype_to_type_id("", key, host.dtype_of(choice))] = host.dtype_of(choice)
    return found


def literals(arguments: Mapping[str, Any], native: bool) -> dict[str, Any]:
    """As JSON, without the arguments that are nothing but tensors."""
    found = {key: _literal(value, native) for key, value in sorted(arguments.items())}
    return {k: v for k, v in found.items() if v != "<tensor>" and not (v and v == ["<tensor>"] * _length(v))}


def _length(value: Any) -> int:
    return len(value) if isinstance(value, list) else 0


def _literal(value: Any, native: bool) -> Any:
    if value is None or type(value) in (int, bool):
        return value
    if isinstance(value, host.TENSOR):
        return "<tensor>"
    if isinstance(value, np.number | np.bool_):
        return _literal(value.item(), native)
    if isinstance(value, float):
        return value if math.isfinite(value) else str(value)
    if isinstance(value, list | tuple):
        items = [_literal(item, native) for item in value]
        return items if len(items) <= _LONGEST_LIST else nests.hashed(repr(items))
    if isinstance(value, str):
        return value if native or nests.HARMLESS_TEXT.fullmatch(value) else nests.hashed(value)
    if isinstance(value, slice):
        parts = (
            "" if part is None else _literal(part, native) for part in (value.start, value.stop, value.step)
        )
        return f"<{':'.join(map(str, parts))}>"
    if isinstance(value, ms.Type):
        return f"<mindspore.{host.dtype_name(value)}>"
    return f"<{value if value is ... else type(value).__name__}>"
