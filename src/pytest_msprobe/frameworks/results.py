"""Record what the user gets back from a model, from one of its methods or from a compared function."""

from __future__ import annotations

import sys
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from types import FrameType
from typing import Any, Generic, Protocol, TypeVar

import numpy as np

from pytest_msprobe.frameworks import nests, returned
from pytest_msprobe.frameworks.cotangents import Returned
from pytest_msprobe.frameworks.methods import named_arguments
from pytest_msprobe.frameworks.padding import Padding, find_padding
from pytest_msprobe.trace.builder import Builder
from pytest_msprobe.trace.dtypes import FLOATS
from pytest_msprobe.trace.positions import Positions
from pytest_msprobe.trace.records import Array, Kind, Op, Scope
from pytest_msprobe.trace.source import is_library

_OBJECT_DEPTH = 3  # how many levels of plain objects, such as a cache, are searched for returned tensors


class _HasValue(Protocol):
    value: int


Seen = TypeVar("Seen", bound=_HasValue)  # a tensor that a recorder has looked up


@dataclass
class OuterCall:
    """A running call, made outside every module, of a model's method or of the function given to compare."""

    method: str = ""
    compared: bool = False  # it is the compared function, or runs inside that
    padding: Padding | None = None
    ran_ops: bool = False
    modules: Counter[str] = field(default_factory=Counter)  # how often it has called each
    masks: dict[int, Array] = field(default_factory=dict)  # the positions that count, by value


class CallStack(Protocol):
    """What is running in the current thread."""

    scopes: list[Scope]
    outer: OuterCall | None


class Results(ABC, Generic[Seen]):
    """A subclass reads its framework's tensors."""

    def __init__(self, builder: Builder, stack: CallStack) -> None:
        self._builder = builder
        self._stack = stack
        self._paddings: dict[Scope, Padding] = {}  # of the module calls that are running
        self._latest_masks: dict[str, Array] = {}  # those of the latest result, by slot

    @abstractmethod
    def _is_tensor(self, value: object) -> bool: ...

    @abstractmethod
    def _code_of(self, module: Any) -> Any:
        """The method that a call of the module runs."""

    @abstractmethod
    def _read(self, tensor: Any) -> Array | None: ...

    @abstractmethod
    def _look_up(self, tensor: Any, *, afresh: bool) -> Seen: ...

    @abstractmethod
    def _add_array(self, array: Array) -> Seen:
        """Give the array a value whose origin is Python."""

    @abstractmethod
    def _add_masked(self, seen: Seen, keep: Array) -> Seen | None:
        """Add a value with zeros where ``keep`` is false. None if the tensor cannot be read."""

    @abstractmethod
    def _emit(self, record: Op, outputs: Mapping[str, Seen], counted: Mapping[str, Seen]) -> None: ...

    @abstractmethod
    def _quietly(self, work: Callable[..., Any], *args: Any) -> Any: ...

    @abstractmethod
    def _scope(self) -> Scope: ...

    @abstractmethod
    def _weights(self) -> Collection[Any]:
        """The model's parameters and buffers."""

    def enter_module(self, scope: Scope, module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """Call it before ``scope`` is on the stack."""
        scopes = self._stack.scopes
        outer = self._stack.outer
        if self._builder.forgets or (scopes and not self._paddings):
            return
        if scopes:
            padding = self._paddings.get(scopes[-1])
            if padding is not None and not padding.alone:  # an encoder may be given a mask of its own
                padding = self._find_padding(scope.module, self._code_of(module), args, kwargs) or padding
        else:
            padding = self._find_padding(scope.module, self._code_of(module), args, kwargs)
            if outer is not None:
                outer.modules[scope.module] += 1
        if padding is not None:
            self._paddings[scope] = padding

    def kind_of(self, *, outermost: bool, root: bool) -> Kind | None:
        """The kind of the record of what a module returns. None if the level keeps no such record."""
        outer = self._stack.outer
        if outermost and (outer is None or (root and not outer.compared)):
            return "output"
        kept = self._builder.options.level in ("module", "mix") or (
            outermost and self._builder.has_old_golden
        )
        return "module" if kept else None

    def leave_module(self, scope: Scope, result: object, *, outermost: bool, root: bool) -> dict[str, Seen]:
        """Record what the module has returned, and return its tensors by slot."""
        builder = self._builder
        outer = self._stack.outer
        padding = self._paddings.pop(scope, None) if self._paddings else None
        kind = self.kind_of(outermost=outermost, root=root)
        if not builder.selection.in_step or (kind is None and not outermost):
            return {}
        name = builder.name(scope, f"{scope.module}.output".lstrip("."))
        borrowed = outermost and padding is None and outer is not None and not root
        if borrowed and outer is not None:
            padding = outer.padding
        if kind is None and (padding is None or borrowed):
            return {}
        outputs = self._outputs(result, outermost=outermost, whole=kind == "output")
        masks = self._masks(outputs, padding, inner=borrowed or not outermost)
        if outermost and outer is not None and not borrowed:
            outer.masks |= {outputs[slot].value: keep for slot, keep in masks.items()}
        if kind is None:
            return {}
        if outputs:
            method = outer.method if outer is not None and kind == "output" else ""
            self._record(
                Op(name, builder.trace.modules[scope.module], scope, kind, method=method), outputs, masks
            )
        return outputs

    def run_method(
        self, path: str, name: str, method: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        """Call a method of the module at ``path``. Inside a compared function it gives no result."""
        __tracebackhide__ = True
        around = self._stack.outer
        call = OuterCall(name, compared=around is not None)
        call.padding = self._quietly(self._find_padding, path, method, args, kwargs)
        with self._inside(call):
            result = method(*args, **kwargs)
        if around is not None:
            around.modules += call.modules
            around.masks |= call.masks
        else:
            self._quietly(self._record_method, path, call, result, (args, kwargs))
        return result

    def run_compared(
        self, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any], *, is_model: bool
    ) -> Returned:
        """Call what was given to ``compare``. ``is_model`` says that the call is recorded as ``output``."""
        __tracebackhide__ = True
        scope = self._scope()
        call = OuterCall(compared=True)
        if is_model:
            result = function(*args, **kwargs)
        else:
            self._builder.name(scope, "output")  # a model that it calls must not take this name
            call.padding = self._quietly(self._find_padding, "", function, args, kwargs)
            with self._inside(call):
                result = function(*args, **kwargs)
        if not is_model or not self._quietly(self._has_contents, result):
            self._quietly(self._record_outer, Op("output", "output", scope, "output"), call, result)
        return Returned(result, self._latest_masks, self._builder.options.counts)

    @contextmanager
    def _inside(self, call: OuterCall) -> Iterator[None]:
        around = self._stack.outer
        self._stack.outer = call
        try:
            yield
        finally:
            self._stack.outer = around

    def _has_contents(self, result: object) -> bool:
        tensors = self._tensors(result, _OBJECT_DEPTH)
        return bool(returned.split(result, tensors, self._is_tensor) or tensors)

    def _record_method(self, path: str, call: OuterCall, result: object, given: object) -> None:
        builder = self._builder
        if not builder.selection.in_step or not self._has_contents(result):
            return
        if call.ran_ops or call.modules or self._computes_without_ops(result, given):
            scope = Scope(path, -1, builder.step, self._scope().lane)
            name = builder.name(scope, f"{path}.{call.method}.output".lstrip("."))
            record = Op(name, builder.trace.modules[path], scope, "output", method=call.method)
            self._record_outer(record, call, result)

    def _computes_without_ops(self, result: object, given: object) -> bool:
        """Tell a method that works in NumPy, or hands out what it has kept, from a getter or a hook."""
        if _called_by_library():
            return False
        weights = {id(weight) for weight in self._weights()}
        leaves = (leaf for _, leaf in nests.leaves((result, given), ""))
        return any(isinstance(x, np.ndarray) or (self._is_tensor(x) and id(x) not in weights) for x in leaves)

    def _record_outer(self, record: Op, call: OuterCall, result: object) -> None:
        outputs = self._outputs(result, outermost=True, whole=True)
        # What a loop over tokens returns has positions of its own, even if it is as long as the mask.
        loops = any(count > 1 for count in call.modules.values())
        masks = {slot: call.masks[seen.value] for slot, seen in outputs.items() if seen.value in call.masks}
        self._record(
            record, outputs, masks | self._masks(outputs, None if loops else call.padding, inner=False)
        )

    def _tensors(self, result: object, objects: int) -> dict[str, Any]:
        if self._is_tensor(result):
            return {"out": result}
        return {slot: leaf for slot, leaf in nests.leaves(result, "out", objects) if self._is_tensor(leaf)}

    def _outputs(self, result: object, *, outermost: bool, whole: bool) -> dict[str, Seen]:
        """``whole`` adds the values that are no tensors, and reads the tensors again."""
        whole = whole and not self._builder.forgets
        tensors = self._tensors(result, _OBJECT_DEPTH if outermost else 0)
        arrays = returned.split(result, tensors, self._is_tensor) if whole else {}
        afresh = whole and not self._builder.has_old_golden  # which has them as the last op left them
        outputs = {slot: self._look_up(tensor, afresh=afresh) for slot, tensor in tensors.items()}
        for slot, array in arrays.items():
            outputs[slot] = self._add_array(array)
        return outputs

    def _masks(
        self, outputs: Mapping[str, Seen], padding: Padding | None, *, inner: bool
    ) -> dict[str, Array]:
        """For each output that has positions that do not count, a mask that is false there."""
        chosen = self._builder.options.positions
        masks = dict[str, Array]()
        if padding is None and not isinstance(chosen, Positions):
            return masks
        for slot, seen in outputs.items():
            value = self._builder.trace.values[seen.value]
            keep = chosen.for_shape(value.shape) if isinstance(chosen, Positions) else None
            if keep is not None:
                self._builder.selection.positions_fit = True
            elif padding is not None and value.dtype in FLOATS and value.shape:
                keep = padding.counted(slot, value.shape, inner=inner)
            if keep is not None:
                masks[slot] = keep
        return masks

    def _record(self, record: Op, outputs: Mapping[str, Seen], masks: dict[str, Array]) -> None:
        if record.kind == "output":
            self._latest_masks = masks
            self._builder.selection.note_outputs(outputs)
        counted = {}
        for slot, keep in masks.items() if self._builder.options.store != "structure" else ():
            if (masked := self._add_masked(outputs[slot], keep)) is not None:
                counted[slot] = masked
        self._emit(record, outputs, counted)

    def _find_padding(
        self, path: str, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Padding | None:
        if self._builder.options.positions == "all" or not self._builder.selection.in_step:
            return None
        named = named_arguments(function, args, kwargs)
        if "attention_mask" not in named and "decoder_attention_mask" not in named:
            return None
        shapes = {name: self._shape(value) for name, value in named.items() if self._is_tensor(value)}
        return find_padding(shapes, lambda name: self._read(named[name]), partial(self._describe, path))

    def _shape(self, tensor: Any) -> tuple[int, ...]:
        return tuple(tensor.shape)

    def _describe(self, path: str) -> tuple[bool, set[int]]:
        """Whether the module holds an encoder beside a decoder, and the dimensions of the weights."""
        prefix = f"{path}." if path else ""
        parts = [name.rpartition(".") for name in self._builder.trace.modules if name.startswith(prefix)]
        encoding = {parent for parent, _, name in parts if "encoder" in name.lower()}
        two_stacks = any(parent in encoding for parent, _, name in parts if "decoder" in name.lower())
        return two_stacks, {size for weight in self._weights() for size in self._shape(weight)}


def _called_by_library() -> bool:
    """Whether an installed package, such as a trainer, has made the call that is being recorded."""
    frame: FrameType | None = sys._getframe()
    while frame is not None and frame.f_globals.get("__name__", "").startswith("pytest_msprobe."):
        frame = frame.f_back
    return frame is None or is_library(frame.f_code.co_filename)
