"""Record the gradients that reach parameters and inputs."""

from __future__ import annotations

import weakref
from collections import Counter
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch

from pytest_msprobe.frameworks.torch import host
from pytest_msprobe.frameworks.torch.capture.backward import Backward, Inbox
from pytest_msprobe.frameworks.torch.capture.modules import ModuleTree
from pytest_msprobe.frameworks.torch.capture.recorder import Recorder
from pytest_msprobe.trace.records import Scope


@dataclass(eq=False)
class _Leaf:
    tensor: weakref.ref[torch.Tensor]
    name: str  # empty for the stand-ins that checkpointing makes
    module: str
    inbox: Inbox = field(default_factory=Inbox)
    handles: list[Any] = field(default_factory=list)


class Leaves:
    """A leaf's gradient can arrive while the call that sent it has nodes left to run, so it waits in line."""

    def __init__(self, recorder: Recorder, modules: ModuleTree) -> None:
        self._recorder = recorder
        self._modules = modules
        self._latest: dict[str, int] = {}
        self.backward = Backward(recorder, self.inbox, self._drain)
        self._leaves: dict[int, _Leaf] = {}
        self._unnamed: Counter[str] = Counter()
        self._waiting: dict[_Leaf, tuple[torch.Tensor, list[int]]] = {}
        self._earlier: dict[_Leaf, list[int]] = {}

    def inbox(self, tensor: torch.Tensor) -> Inbox:
        leaf = self._leaves.get(id(tensor))
        if leaf is None or leaf.tensor() is not tensor:
            recorder = self._recorder
            lane = self._recorder.lane()
            name = recorder.values.names.get(id(tensor), (None, ""))[1]
            if not name and (shard := self._modules.shard_of(tensor)):
                name = shard[0]
            module = name.rpartition(".")[0]
            if not name and not lane.endswith("backward"):
                name = f"{lane}{'.' * bool(lane)}input{self._unnamed[lane]}"
                self._unnamed[lane] += 1
            leaf = self._leaves[id(tensor)] = _Leaf(weakref.ref(tensor), name, module)
            if tensor.requires_grad:
                leaf.handles.append(tensor.register_hook(partial(recorder.quietly, self._arriving, leaf)))
                leaf.handles.append(
                    tensor.register_post_accumulate_grad_hook(partial(recorder.quietly, self._stored, leaf))
                )
                hooks = tensor._post_accumulate_grad_hooks
                for key in list(hooks)[:-1]:  # the user's come after ours, and stay in their order
                    hooks[key] = hooks.pop(key)
        return leaf.inbox

    def _arriving(self, leaf: _Leaf, grad: torch.Tensor | None) -> None:
        if leaf in self._waiting:
            self.backward.settle()
        tensor = leaf.tensor()
        if grad is not None and tensor is not None and self._recorder.builder.selection.in_step:
            self._waiting[leaf] = host.detached(grad), []  # else autograd would copy it to store it
            kernel_level = self._recorder.options.level == "kernel"  # there the sum is an op
            self._earlier[leaf] = (
                []
                if tensor.grad is None or kernel_level
                else [self._recorder.values.look_up(tensor.grad).value]
            )

    def _stored(self, leaf: _Leaf, tensor: torch.Tensor) -> None:
        if tensor.grad is not None and leaf in self._earlier:
            grad = tensor.grad
            if self._recorder.distributed and not self.backward.idle and grad._is_view():
                grad = grad.detach().clone()  # it lies in a bucket, which DDP is about to reduce
            self._waiting[leaf] = grad, self._earlier.pop(leaf)
        if self.backward.idle:
            self._drain()

    def _drain(self) -> None:
        if not self._waiting:
            return
        recorder = self._recorder
        waiting = self._waiting
        self._waiting = {}
        for leaf, (grad, earlier) in waiting.items():
            reading = self.backward.arrive(leaf.inbox, 0, grad, earlier=earlier)
            if leaf.name:
                self._latest[leaf.name] = reading.value
                scope = Scope(leaf.module, -1, recorder.builder.step, recorder.thread.lane)
                recorder.observe(
                    "gradient", f"{leaf.name}.grad", "grad", scope, {"grad": reading}, "backward"
                )

    def take_latest(self) -> dict[str, int]:
        """The value of each gradient that has arrived since this was last asked, by its leaf's name."""
        latest = self._latest
        self._latest = {}
        return latest

    def close(self) -> None:
        self.backward.close()
        for leaf in self._leaves.values():
            for handle in leaf.handles:
                handle.remove()
        self._leaves.clear()
        self._waiting.clear()
