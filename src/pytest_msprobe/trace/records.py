"""The trace: what one run computed, as a graph of ops and the values between them.

A run makes millions of these records, and none is part of a cycle, so the garbage collector is spared them.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache
from typing import Any, Literal, NamedTuple

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

Array = NDArray[Any]

VERSION = 5  # of the golden format
COMPILED = "compiled"  # the op that stands for one call of code under torch.compile

Origin = Literal[
    "op",  # an output of a recorded op
    "derived",  # follows from ``parents`` with no op of its own: a sum of gradients, a written alias
    "input",
    "parameter",
    "buffer",
    "unwatched",  # made by an op that a filter left out
    "blank",  # memory that nothing has written yet
    "python",  # a number, list or array among the results, which code that we cannot see has computed
]
EXTERNAL = ("input", "parameter", "buffer")

Kind = Literal[
    "op",  # computes its outputs from its inputs; the other kinds only observe values
    "module",  # what a module took or returned, or a gradient of that
    "output",  # what a whole model returned
    "gradient",  # the gradient that reached a parameter or an input
    "state",  # a parameter or buffer that the run changed, as it was left
    "save",
]


class NonFinite(NamedTuple):
    nan: int
    posinf: int
    neginf: int
    positions: str


class Masked(Struct, frozen=True, eq=False, gc=False):
    """The mask-sized elements of a tensor, kept apart so that they do not drown the rest."""

    positions: str
    norm: float
    sketch: Array


class Statistics(Struct, frozen=True, gc=False):
    """What msprobe keeps of a tensor. Masks and infinities count here, and one NaN makes every figure NaN."""

    max: float | None = None
    min: float | None = None
    mean: float | None = None
    norm: float | None = None
    # Only a dump has these.
    crc: str = ""
    file: str = ""  # where the elements are
    requires_grad: bool | None = None


class Summary(Struct, frozen=True, eq=False, gc=False):
    """A tensor's elements in logical order, whatever its shape and strides."""

    digest: str
    norm: float = 0.0
    sketch: Array | None = None
    whole: Array | None = None
    nonfinite: NonFinite | None = None
    masked: Masked | None = None
    widened: bool = False  # float64 that holds float32 numbers
    holes: Array | None = None  # a sketch of where the non-finite elements are
    statistics: Statistics | None = None


class Value(Struct, frozen=True, gc=False):
    dtype: str
    shape: tuple[int, ...]
    summary: Summary | None = None
    origin: Origin = "op"
    name: str = ""
    parents: tuple[int, ...] = ()

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def content(self) -> tuple[str, tuple[int, ...]] | None:
        """Equal for two values that hold the same bits."""
        return (self.summary.digest, self.shape) if self.summary else None

    def describe(self) -> str:
        return f"{self.dtype}[{', '.join(map(str, self.shape))}]"


class Scope(Struct, frozen=True, gc=False, omit_defaults=True):
    """One call of one module. ``call`` is -1 outside every module."""

    module: str = ""
    call: int = -1
    step: int = 0
    lane: str = ""  # a worker thread, or code that runs inside the backward pass


class Collective(Struct, frozen=True, gc=False, omit_defaults=True):
    """An op's communication. Every rank that takes part knows it by the same ``key``."""

    name: str
    group: tuple[int, ...]
    key: str
    alone: bool = True  # the op does nothing else


class Op(Struct, gc=False, omit_defaults=True):
    """``inputs`` and ``outputs`` map a slot (``"0"``, ``"weight"``, ``"out.1"``) to a value's index.

    An output under the slot of an input is that argument after the call.
    """

    name: str
    op: str
    scope: Scope
    kind: Kind = "op"
    phase: str = "forward"
    location: str = ""
    arguments: dict[str, Any] = {}
    inputs: dict[str, int] = {}
    outputs: dict[str, int] = {}
    forward: int | None = None  # the index of the call that a backward op belongs to
    kernel: str = ""
    device: str = "cpu"
    autocast: str | None = None
    precision: str | None = None  # a declared shortcut, such as tf32
    generator: str | None = None  # a digest of the generator's state, if the op drew from it
    partial: bool = False  # it reads tensors that ``inputs`` does not list
    foreign: bool = False  # a user or a library has defined it, so its name says nothing of what it does
    collective: Collective | None = None
    method: str = ""  # the model's method that made this call outside every module, such as "generate"
    held: bool = False  # its output, which no op took, was still alive when the recording ended
    # For a record whose outputs have positions that do not count: each output with zeros in those places.
    counted: dict[str, int] = {}
    time: float | None = None  # seconds; only a report's own copy of an op has it


def _no_tensor(summary: Summary, dtype: str) -> Array | None:
    return None


@dataclass
class Trace:
    ops: list[Op] = field(default_factory=list)
    values: list[Value] = field(default_factory=list)
    modules: dict[str, str] = field(default_factory=dict)
    options: dict[str, Any] = field(default_factory=dict)
    environment: dict[str, str] = field(default_factory=dict)
    # By a hash of a permuted tensor's layout and memory, the digest of its elements in logical order.
    aliases: dict[str, str] = field(default_factory=dict)
    tensor: Callable[[Summary, str], Array | None] = _no_tensor
    course: Trace | None = None  # what every step of a training run left, if an optimizer was followed
    version: int = VERSION  # of the format that it was stored in; older ones hold fewer results

    @property
    def first_step(self) -> int:
        return self.options.get("first_step") or 0

    def add(self, value: Value) -> int:
        self.values.append(value)
        return len(self.values) - 1

    def append(self, op: Op) -> int:
        self.ops.append(op)
        return len(self.ops) - 1

    def elements(self, value: Value) -> Array | None:
        """Every element of the value, flat, if the trace has them."""
        if value.summary is None:
            return None
        whole = value.summary.whole
        return self.tensor(value.summary, value.dtype) if whole is None else whole


@cache
def numpy_dtype(name: str) -> np.dtype[Any]:
    if name == "bfloat16" or name.startswith("float8"):
        import ml_dtypes  # slow to import, and most runs have no use for it

        found: np.dtype[Any] = np.dtype(getattr(ml_dtypes, name))
        return found
    return np.dtype(name)
