"""Watch autograd add up gradients: for a node, for a leaf, and into a ``.grad`` that is already there."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Hashable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from pytest_msprobe.frameworks.autograd_calls import HiddenCall, HiddenSink
from pytest_msprobe.frameworks.patches import patched
from pytest_msprobe.frameworks.torch import catalog, host
from pytest_msprobe.frameworks.torch.capture.recorder import Recorder
from pytest_msprobe.frameworks.torch.replay.call import Replay
from pytest_msprobe.frameworks.torch.replay.snapshot import Snapshot
from pytest_msprobe.frameworks.torch.unwatched import aside
from pytest_msprobe.judge.call.gradient_sums import chain_of_adds, is_chain_of_adds
from pytest_msprobe.trace.records import Array, Op, Value

# Beyond either, the first two parts of a sum are added on the host, so that memory does not grow with it.
_MOST_PARTS = 16
_MOST_BYTES = 32 << 20
_IN_PLACE_BYTES = 16 << 20
_LISTENERS = "pytest-msprobe listeners"  # in the metadata of a node


@dataclass(eq=False)
class Sum:
    """The gradients that one input of a node has been sent in one pass."""

    owner: Op | None = None  # the call that sent the latest
    parts: list[torch.Tensor] = field(default_factory=list)
    versions: list[int] = field(default_factory=list)
    complete: bool = True
    hooks_unknown: bool = False  # the node is older than the check, so a hook may come before ours

    def add(self, grad: torch.Tensor) -> None:
        if not self.complete or not host.is_ordinary(grad) or grad.is_meta:
            self.give_up()
            return
        self.parts.append(grad.detach())
        self.versions.append(_version(grad))
        count = len(self.parts)
        if count > _MOST_PARTS or (count > 2 and count * grad.nbytes > _MOST_BYTES):
            if (arrays := _read(self.parts[:2])) is None or not self.is_intact():
                self.give_up()
                return
            self.parts[:2] = [host.to_torch(chain_of_adds(arrays))]
            self.versions[:2] = [_version(self.parts[0])]

    def give_up(self) -> None:
        self.complete = False
        self.parts = []
        self.versions = []

    def is_intact(self) -> bool:
        """False once some backward function has written into a gradient that it was given."""
        return self.versions == list(map(_version, self.parts))


class Sums:
    """A sum whose adds are all correctly rounded is right. Any other goes to the check as a call."""

    def __init__(self, recorder: Recorder, sink: HiddenSink) -> None:
        self._recorder = recorder
        self._sink = sink
        self._tried_in_place: set[Hashable] = set()

    def arrived(self, found: Sum, total: torch.Tensor | None) -> None:
        held = Sum(found.owner, found.parts, found.versions, hooks_unknown=found.hooks_unknown)
        found.give_up()  # whoever sees it next comes after a hook
        if total is None or len(held.parts) < 2:
            return
        if self._sink.is_wanted():
            self._verify(held, total, _version(total))
        else:
            self._sink.postpone(functools.partial(self._verify, held, total.detach(), _version(total)))

    def _verify(self, found: Sum, total: torch.Tensor, version: int) -> None:
        owner = found.owner
        parts = found.parts
        if owner is None or not found.is_intact() or _version(total) != version:
            return
        if _is_right(total, parts):
            self._try_in_place(owner, parts[-2:])
        elif found.hooks_unknown:
            self._check(owner, parts, aside(lambda: _added(_beside(parts, total))))
        else:
            self._check(owner, parts, total)

    def copy(self, grad: torch.Tensor) -> torch.Tensor | None:
        """A ``.grad`` as it is now, on the host, or on disk if it is large."""
        array = host.read(grad) if host.is_ordinary(grad) else None
        if array is None:
            return None
        return host.to_torch(self._recorder.keeper.copy(array.reshape(-1), 0).reshape(array.shape))

    def accumulated(self, owner: Op, before: torch.Tensor, grad: torch.Tensor, after: torch.Tensor) -> None:
        if not _is_right(after, [before, grad]):
            self._check(owner, [before, grad], after)

    def _try_in_place(self, owner: Op, parts: list[torch.Tensor]) -> None:
        """Autograd adds in place unless someone holds the gradient, as a recorder does. Try that kernel."""
        last = parts[-1]
        form = last.device, last.dtype, last.shape, parts[0].stride(), last.stride()
        if form in self._tried_in_place or last.nbytes > _IN_PLACE_BYTES or len(self._tried_in_place) > 256:
            return
        self._tried_in_place.add(form)
        total = aside(lambda: _added_in_place(_beside(parts, last)))
        if not _is_right(total, parts):
            self._check(owner, parts, total)

    def _check(self, owner: Op, parts: list[torch.Tensor], total: torch.Tensor) -> None:
        call = aside(lambda: _as_call(_beside(parts, total), total.detach()))
        form = Value(host.dtype_name(total), tuple(total.shape))
        inputs = dict.fromkeys(call.snapshot.tensors, form)
        outputs = dict.fromkeys(call.results, form)
        self._sink.check(HiddenCall(owner, "add", inputs, outputs, call))

    def seeing_past_hooks(self) -> AbstractContextManager[None]:
        """A tensor's hooks run before those of its node, and may change the sum. They show it to us first."""
        original = torch.Tensor.register_hook
        quietly = self._recorder.quietly

        @functools.wraps(original)
        def register_hook(tensor: torch.Tensor, hook: Callable[..., Any]) -> Any:
            listeners = quietly(_listeners_of, tensor) if not hasattr(hook, _LISTENERS) else None
            if listeners is None:
                return original(tensor, hook)  # type: ignore[no-untyped-call]

            @functools.wraps(hook)
            def after_listeners(grad: torch.Tensor | None) -> Any:
                __tracebackhide__ = True
                for listener in list(listeners):
                    listener(grad)
                return hook(grad)

            setattr(after_listeners, _LISTENERS, True)
            return original(tensor, after_listeners)  # type: ignore[no-untyped-call]

        return patched(torch.Tensor, "register_hook", register_hook)


Listeners = weakref.WeakSet[Callable[[torch.Tensor | None], object]]


def listeners_at(node: Any, number: int) -> Listeners:
    """Those who are shown the gradient of one input of a node before the hooks of its tensor."""
    found: Listeners = node.metadata.setdefault((_LISTENERS, number), weakref.WeakSet())
    return found


def _listeners_of(tensor: torch.Tensor) -> Listeners | None:
    return None if tensor.grad_fn is None else listeners_at(tensor.grad_fn, tensor.output_nr)


def _version(tensor: torch.Tensor) -> int:
    return 0 if tensor.is_inference() else int(tensor._version)


def _read(tensors: Sequence[torch.Tensor]) -> list[Array] | None:
    arrays = [array for t in tensors if host.is_ordinary(t) and (array := host.read(t)) is not None]
    alike = len({(array.dtype, array.shape) for array in arrays}) == 1
    return arrays if alike and len(arrays) == len(tensors) else None


def _is_right(total: torch.Tensor, parts: list[torch.Tensor]) -> bool:
    arrays = _read([total, *parts])
    return arrays is None or is_chain_of_adds(arrays[0], arrays[1:])


def _beside(parts: list[torch.Tensor], total: torch.Tensor) -> list[torch.Tensor]:
    return [part.detach().to(total.device) for part in parts]


def _added(parts: list[torch.Tensor]) -> torch.Tensor:
    return sum(parts[1:], parts[0])


def _added_in_place(parts: list[torch.Tensor]) -> torch.Tensor:
    return parts[0].clone().add_(parts[1])


def _as_call(parts: list[torch.Tensor], total: torch.Tensor) -> Replay:
    """The call that autograd has made, as far as its result tells."""
    func: Callable[..., Any]
    written: tuple[str, ...] = ()
    arguments: dict[str, Any] = {"0": None, "1": None}
    tensors = {"0": parts[0], "1": parts[1]}
    function = catalog.describe(torch.add)
    if len(parts) > 2:
        func = sum
        arguments["0"] = [None] * (len(parts) - 1)
        tensors = {f"0.{n}": part for n, part in enumerate(parts[1:])} | {"1": parts[0]}
        function = replace(function, name="sum_of_gradients")
    elif torch.equal(_added_in_place(parts), total) and not torch.equal(_added(parts), total):
        func = torch.Tensor.add_
        written = ("0",)
        function = catalog.describe(torch.Tensor.add_)
        tensors["0"] = parts[0].clone()
    else:
        func = torch.add
    snapshot = Snapshot(func, function, arguments, tensors, {}, {}, (), total.device, False, None, ())
    if written:
        snapshot.written = written
        snapshot.before = {"0": host.read(tensors["0"]).reshape(-1)}  # type: ignore[union-attr]
    return Replay(snapshot, {"after.0" if written else "out": total})
