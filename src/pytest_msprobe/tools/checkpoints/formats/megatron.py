"""Megatron's checkpoints with a folder for each rank, put together as one rank would have saved them."""

from __future__ import annotations

import re
from collections import Counter
from dataclasses import dataclass, replace
from itertools import product
from pathlib import Path
from typing import Any

from pytest_msprobe.errors import MsprobeError
from pytest_msprobe.tools.checkpoints.contents import Checkpoint, Tensor
from pytest_msprobe.tools.checkpoints.formats import megatron_layers as layers
from pytest_msprobe.tools.checkpoints.formats import torch_file
from pytest_msprobe.tools.checkpoints.formats.pickles import members
from pytest_msprobe.tools.checkpoints.formats.source import Show, Source

RANK = re.compile(r"mp_rank_(\d\d)(?:_(\d{3}))?(_\d{3})?")
TRACKER = "latest_checkpointed_iteration.txt"
_LAYER = re.compile(r"(.*?(?<![^.])layers\.)(\d+)(\..*)")


@dataclass(frozen=True)
class _Rank:
    folder: Path
    saved: torch_file.Saved

    @property
    def state(self) -> dict[Any, Any]:
        return members(self.saved.value)

    def chunks(self) -> list[dict[str, Tensor]]:
        """Its part of the model; with a virtual pipeline, several."""
        keys = sorted((k for k in self.state if re.fullmatch(r"model\d*", str(k))), key=lambda k: (len(k), k))
        if not keys:
            raise MsprobeError(
                f"{self.saved.source.shown} has no 'model'. Name the file to compare it as it is."
            )
        return [self.saved.contents(self.state[key]).tensors for key in keys]


def latest(folder: Path, show: Show) -> Path:
    text = Source.of(folder / TRACKER, show).head(64).decode("ascii", "replace").strip()
    if text != "release" and not text.isdecimal():
        raise MsprobeError(f"{show(folder / TRACKER)} holds no iteration. Name an iter_* folder instead.")
    chosen = folder / (text if text == "release" else f"iter_{int(text):07d}")
    if not chosen.is_dir():
        raise MsprobeError(
            f"{show(folder / TRACKER)} names {chosen.name}, which is missing. Name another folder."
        )
    return chosen


def read(folder: Path, show: Show) -> Checkpoint:
    grid = _grid(folder, show)
    first = grid[0][0]
    args = members(first.state.get("args"))
    tensor_size = len(grid[0])
    chunks = [[rank.chunks() for rank in stage] for stage in grid]
    virtual = len(chunks[0][0])
    if any(len(rank) != virtual for stage in chunks for rank in stage):
        raise MsprobeError(f"The ranks of {show(folder)} have different virtual pipelines. Copy it again.")
    sizes = f"TP {tensor_size}, PP {len(grid)}" + f", virtual {virtual}" * (virtual > 1)
    found = Checkpoint(show(folder), f"Megatron, {sizes}", megatron=True)
    before = Counter[str]()
    for chunk, stage in product(range(virtual), chunks):  # the order in which a batch passes through them
        merged = layers.merged([rank[chunk] for rank in stage], args, show(folder))
        for name, tensor in _renumbered(merged, before).items():
            found.tensors[name] = layers.with_copy(found.tensors.get(name), tensor)
    layers.tie(found.tensors, args)
    layers.mark_padding(found.tensors, args, tensor_size)
    ranks = [rank for stage in grid for rank in stage]
    for rank in ranks:
        _add_optimizer(found, rank, sizes, show)
    found.numbers = first.saved.contents({"iteration": first.state.get("iteration")}).numbers
    if odd := next((r for r in ranks if r.state.get("iteration") != first.state.get("iteration")), None):
        raise MsprobeError(
            f"{show(odd.folder)} is of another iteration than {first.folder.name}. Copy the checkpoint again."
        )
    return found


def _grid(folder: Path, show: Show) -> list[list[_Rank]]:
    """By pipeline stage, and then by tensor rank."""
    matches = [match for inner in sorted(folder.iterdir()) if (match := RANK.fullmatch(inner.name))]
    first = _open(folder / matches[0][0], show)
    args = members(first.state.get("args"))
    version = first.state.get("checkpoint_version")
    alone = f"Compare the ranks' files one by one, as in {show(first.saved.source.path)}"
    if any(match[3] for match in matches) or layers.setting(args, "expert_model_parallel_size") > 1:
        raise MsprobeError(f"{show(folder)} has expert parallelism, which only torch_dist can join. {alone}.")
    if isinstance(version, int | float) and version < 2:
        raise MsprobeError(f"{show(folder)} is of version {version}, with QKV in an old order. {alone}.")
    if len({match[2] is None for match in matches}) > 1:
        raise MsprobeError(f"{show(folder)} has the ranks of two pipeline sizes. Delete those left over.")
    sizes = []
    for group, key in ((2, "pipeline_model_parallel_size"), (1, "tensor_model_parallel_size")):
        seen = 1 + max(int(match[group] or 0) for match in matches)
        stated = layers.setting(args, key)
        if 0 < stated < seen:
            raise MsprobeError(
                f"{show(folder)} has {seen} ranks where its {key} is {stated}. Delete those left over."
            )
        sizes.append(max(seen, stated))
    piped = sizes[0] > 1 or matches[0][2] is not None

    def rank(stage: int, number: int) -> _Rank:
        place = folder / (f"mp_rank_{number:02d}" + f"_{stage:03d}" * piped)
        if not place.is_dir():
            raise MsprobeError(
                f"{show(place)} is missing, of {sizes[1]} tensor by {sizes[0]} pipeline ranks. "
                "Copy it from the node that saved it."
            )
        return first if place == first.folder else _open(place, show)

    return [[rank(stage, number) for number in range(sizes[1])] for stage in range(sizes[0])]


def _open(folder: Path, show: Show) -> _Rank:
    files = [folder / name for name in ("model_optim_rng.pt", "model_rng.pt")]
    return _Rank(folder, torch_file.load(Source.of(next(filter(Path.exists, files), files[0]), show)))


def _renumbered(tensors: dict[str, Tensor], before: Counter[str]) -> dict[str, Tensor]:
    """Each stage counts its layers from 0. ``before`` has those of earlier stages, and gains these."""
    found = {}
    numbers = dict[str, list[int]]()
    for match in filter(None, map(_LAYER.fullmatch, tensors)):
        numbers.setdefault(match[1], []).append(int(match[2]))
    # Converters write some with the numbers of the whole model.
    shifts = {stack: before[stack] * (min(own) < before[stack]) for stack, own in numbers.items()}
    for name, tensor in tensors.items():
        layer = _LAYER.fullmatch(name)
        found[f"{layer[1]}{int(layer[2]) + shifts[layer[1]]}{layer[3]}" if layer else name] = tensor
    for stack, own in numbers.items():
        before[stack] = max(own) + shifts[stack] + 1
    return found


def _add_optimizer(found: Checkpoint, rank: _Rank, sizes: str, show: Show) -> None:
    """Its state is by position within the rank, so it compares only with that of the same rank."""
    prefix = f"optimizer.{rank.folder.name}"
    tensors = rank.saved.contents(rank.state.get("optimizer"), prefix).tensors
    for file in sorted(rank.folder.glob("*optim.pt")):
        saved = torch_file.load(Source.of(file, show))
        tensors |= saved.contents(saved.value, f"{prefix}.{file.stem}").tensors
    for name, tensor in tensors.items():
        found.add(name, replace(tensor, layout=sizes))
