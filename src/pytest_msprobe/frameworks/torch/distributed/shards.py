"""Summarise this rank's shards of the parameters and gradients, each as if it lay in the whole tensor.

A fingerprint is linear, so those of the shards add up to that of the whole, and nothing has to be gathered.
"""

from __future__ import annotations

import math
from typing import Any

import numpy as np
import torch

from pytest_msprobe.frameworks.torch import host, private
from pytest_msprobe.frameworks.torch.capture.modules import ModuleTree
from pytest_msprobe.frameworks.torch.capture.op_recorder import OpRecorder
from pytest_msprobe.trace.fingerprint import flatten, summarise
from pytest_msprobe.trace.records import Array
from pytest_msprobe.trace.shards import Role, ShardSummary, total_sketch


class ShardRecorder:
    """Appends to ``pieces`` a fingerprint of this rank's part of each parameter and gradient, by step."""

    def __init__(self, recorder: OpRecorder, modules: ModuleTree, pieces: list[ShardSummary]) -> None:
        self._recorder = recorder
        self._modules = modules
        self._pieces = pieces
        self._grads: dict[str, torch.Tensor] = {}  # held, since zero_grad may come before the end of the step
        self._taken: set[str] = set()  # the parameters whose gradient has been recorded in this step

    def start(self) -> None:
        """Record the parameters as they are before the first step."""
        for name, parameter in self._named_parameters():
            self._add_shard_fingerprint(name, "initial", parameter)

    def _named_parameters(self) -> list[tuple[str, torch.Tensor]]:
        self._modules.refresh()
        named = self._recorder.values.names.values()
        return [(name, tensor) for origin, name, tensor in named if origin == "parameter"]

    def end_pass(self) -> None:
        """Hold on to the gradients that a backward pass has left."""
        self._grads |= {
            name: tensor.grad for name, tensor in self._named_parameters() if tensor.grad is not None
        }

    def take_gradients(self, only: set[int] | None) -> None:
        """Record the gradients once in each step: of the parameters whose id() is in ``only``, or of all."""
        for name, parameter in self._named_parameters():
            if (only is None or id(parameter) in only) and name in self._grads:
                held = self._grads.pop(name)
                if name not in self._taken:
                    self._add_shard_fingerprint(
                        name, "gradient", held if parameter.grad is None else parameter.grad
                    )
                self._taken.add(name)

    def end_step(self) -> None:
        """Record the remaining gradients, and the parameters as the step has left them."""
        self.take_gradients(None)
        self._taken.clear()
        if self._recorder.builder.selection.ran:
            for name, parameter in self._named_parameters():
                self._add_shard_fingerprint(name, "parameter", parameter)

    def _add_shard_fingerprint(self, name: str, role: Role, tensor: Any) -> None:
        """Append the fingerprint of this rank's part of one tensor, if the step is selected."""
        builder = self._recorder.builder
        steps = builder.options.steps
        if (steps and builder.step not in steps) or (
            local := host.read_as_array(host.unwrap_tensor(tensor))
        ) is None:
            return
        whole = local
        sharers = None
        if hasattr(tensor, "placements"):
            whole, sharers = _place_in_whole(tensor, local)
        dtype = host.dtype_name(tensor)
        summary = summarise(flatten(whole), dtype)
        nonfinite = sum(summary.nonfinite[:3]) if summary.nonfinite else 0
        sketch = total_sketch(summary).tolist()
        self._pieces.append(
            ShardSummary(builder.step, name, role, dtype, whole.shape, sketch, nonfinite, sharers)
        )


def _place_in_whole(tensor: Any, local: Array) -> tuple[Array, tuple[int, ...]]:
    """Place a DTensor's local part in an array of the whole shape, with zeros for the other ranks' parts.

    Also returns the ranks whose parts add up to one copy of the tensor.
    """
    mesh = tensor.device_mesh
    coordinates = tensor.device_mesh.get_coordinate()
    indices = [torch.arange(size) for size in tensor.shape]
    mesh_index: list[Any] = []
    share = 1.0
    for axis, placement in enumerate(tensor.placements):
        mesh_index.append(coordinates[axis] if placement.is_replicate() else slice(None))
        if placement.is_partial():
            if placement.reduce_op == "avg":
                share /= mesh.size(axis)
        elif not placement.is_replicate():
            dim = placement.dim
            # Split the indices as DTensor splits the data, to learn which of them this rank holds.
            along_dim = indices[dim].reshape([-1 if d == dim else 1 for d in range(tensor.ndim)])
            chunks = private.split_as_placed(placement, along_dim, mesh.size(axis))
            indices[dim] = chunks[coordinates[axis]].reshape(-1)
    whole = np.zeros(tuple(tensor.shape), local.dtype)
    if math.prod(local.shape):
        whole[np.ix_(*(index.tolist() for index in indices))] = local * np.asarray(share, local.dtype)
    ranks = tuple(sorted(np.asarray(mesh.mesh.tolist())[tuple(mesh_index)].reshape(-1).tolist()))
    return whole, ranks
