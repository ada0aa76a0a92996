"""Megatron's torch_dist format: a distributed checkpoint with all layers, and all experts, in one tensor."""

from __future__ import annotations

import re
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from pytest_msprobe.tools.checkpoints.contents import Checkpoint, joined
from pytest_msprobe.tools.checkpoints.formats import distributed, torch_file
from pytest_msprobe.tools.checkpoints.formats import megatron_layers as layers
from pytest_msprobe.tools.checkpoints.formats.pickles import members
from pytest_msprobe.tools.checkpoints.formats.source import Show, Source

CONFIG = "metadata.json"
_COMMON = "common.pt"
# In the order of their axes: what stands for a whole stack in a name, and how one of it is named.
_STACKS = (
    (re.compile(r"(?<![^.])layers\.(?!\d)"), "layers.{}."),
    (re.compile(r"(?<=experts\.)experts\.(?!\d)"), "local_experts.{}."),
)
_SIZES = ("tensor_model_parallel_size", "pipeline_model_parallel_size", "expert_model_parallel_size")


def is_in(folder: Path) -> bool:
    config = folder / CONFIG
    return (folder / _COMMON).is_file() or (config.is_file() and b"sharded_backend" in config.read_bytes())


def read(folder: Path, show: Show) -> Checkpoint:
    stored = distributed.load(folder, show)
    found = Checkpoint(show(folder), "Megatron torch_dist", megatron=True)
    common = _common(folder, stored, show)
    args = members(common.get("args"))
    flattened = members(stored.metadata.get("mcore_data"))
    sizes = f"torch_dist {[layers.setting(args, key) for key in _SIZES]}"
    for name, chunked in stored.tensors.items():
        if distributed.WITH_GAPS in name or "nd_reformulated_orig_global_shape" in members(
            flattened.get(name)
        ):
            found.add(name, replace(chunked.tensor(), layout=sizes))
            continue
        stacks = [stack for stack in _STACKS if stack[0].search(name)][: len(chunked.shape)]
        for at in np.ndindex(*chunked.shape[: len(stacks)] if chunked.chunks else ()):
            own = name
            for (stack, single), number in zip(stacks, at, strict=False):
                own = stack.sub(single.format(number), own, 1)
            found.add(own, chunked.tensor(*at))
    for name in [name[:-2] for name in found.tensors if re.search(r"linear_fc1\.(weight|bias)_w$", name)]:
        gate = found.tensors[f"{name}_w"]
        rest = found.tensors.get(f"{name}_v")
        if rest and gate.shape and gate.form == rest.form:  # the halves of a gated layer, saved apart
            found.add(name, joined([found.tensors.pop(name + half) for half in ("_w", "_v")], 0))
    layers.mark_padding(found.tensors, args, layers.setting(args, _SIZES[0]) or 1)
    if isinstance(iteration := common.get("iteration"), int):
        found.numbers["iteration"] = iteration
    if any("_extra_state" in name for name in stored.objects):
        found.notes.append("not compared: Transformer Engine's _extra_state")
    return found


def _common(folder: Path, stored: distributed.Folder, show: Show) -> dict[Any, Any]:
    """What is not sharded. Newer releases keep it among the objects, each of which is saved in a list."""
    if (folder / _COMMON).exists():
        return members(torch_file.load(Source.of(folder / _COMMON, show)).value)
    for name, source in stored.objects.items():
        if name.startswith("common_state/"):
            value = torch_file.load(source).value
            return members(value[0] if isinstance(value, list) and value else value)
    return {}
