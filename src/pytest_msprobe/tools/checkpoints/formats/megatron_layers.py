"""How Megatron divides each kind of layer among its tensor-parallel ranks."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from pytest_msprobe.errors import MsprobeError
from pytest_msprobe.tools.checkpoints.contents import Tensor, joined

Args = Mapping[str, Any]


def _ending(layers: str, parts: str) -> re.Pattern[str]:
    return re.compile(rf"(?<![^.])({layers})\.({parts})\d*$")


_VOCABULARY = re.compile(
    r"(?<![^.])((word_embeddings(_for_head)?|output_layer)\.(weight|bias)|lm_head\.bias)$"
)
# Fused QKV keeps each group of heads together, so its parts join like any other rows.
_COLUMN = _ending(
    "linear_(qkv|q|kv|fc1|q_proj|q_up_proj|kv_up_proj)|query_key_value|query|key_value|dense_h_to_4h|eh_proj",
    "weight|bias",
)
_ROW_LAYERS = r"linear_proj|linear_fc2|\w*attention\.dense|dense_4h_to_h"
_ROW = _ending(_ROW_LAYERS, "weight")
_ROW_BIAS = _ending(_ROW_LAYERS, "bias")
_REPLICATED = re.compile(
    r"(layer_?norm|input_norm|attention_norm|final_norm)[._](weight|bias)$"
    r"|(position_embeddings|tokentype_embeddings|router|pooler\.dense|binary_head)\.\w+$"
)
_SECOND = {"linear_fc1": "linear_fc2", "dense_h_to_4h": "dense_4h_to_h"}  # the two layers of an MLP


def setting(args: Args, key: str) -> int:
    """0 if it is not there."""
    return value if isinstance(value := args.get(key), int) else 0


def merged(ranks: Sequence[dict[str, Tensor]], args: Args, shown: str) -> dict[str, Tensor]:
    found = {}
    for name in {name: None for rank in ranks for name in rank}:
        parts = [rank[name] for rank in ranks if name in rank]
        first = parts[0]
        if len(ranks) == 1 or "_extra_state" in name:
            found[name] = first
            continue
        if len(parts) < len(ranks):
            raise MsprobeError(
                f"{name} is in {first.file}, but only in {len(parts)} of the {len(ranks)} tensor ranks "
                f"of {shown}. Copy the checkpoint again."
            )
        axis = 0 if _COLUMN.search(name) or _VOCABULARY.search(name) else 1 if _ROW.search(name) else None
        if axis is None or axis >= len(first.shape):
            known = _REPLICATED.search(name) or _ROW_BIAS.search(name)
            found[name] = replace(first, copies=tuple(parts[1:]), may_be_split=not known)
        elif odd := next((part for part in parts if part.form != first.form), None):
            raise MsprobeError(
                f"{name} is {first.form.describe()} in {first.file}, but {odd.form.describe()} in "
                f"{odd.file}. The ranks are of different checkpoints: copy it again."
            )
        else:
            found[name] = joined(parts, axis, 2 if _is_gated(name, ranks[0], args) else 1)
    return found


def _is_gated(name: str, rank: dict[str, Tensor], args: Args) -> bool:
    """Then each rank has its rows of the gate, and after them its rows of the other half."""
    match = re.fullmatch(rf"(.*)({'|'.join(_SECOND)})\.(?:weight|bias)(\d*)", name)
    if not match or rank[name].shape[0] % 2:
        return False
    if second := rank.get(f"{match[1]}{_SECOND[match[2]]}.weight{match[3]}"):
        return second.shape[1:] == (rank[name].shape[0] // 2,)
    return any(args.get(key) is True for key in ("swiglu", "quick_geglu", "gated_linear_unit"))


def with_copy(tensor: Tensor | None, copy: Tensor) -> Tensor:
    return replace(tensor, copies=(*tensor.copies, copy, *copy.copies)) if tensor else copy


def tie(tensors: dict[str, Tensor], args: Args) -> None:
    """The last stage of a pipeline keeps a copy of tied embeddings, which a single stage does not."""
    embeddings = [name for name in tensors if name.endswith("word_embeddings.weight")]
    heads: tuple[str, ...] = ("word_embeddings_for_head.weight",)
    if args.get("untie_embeddings_and_output_weights") is False:
        heads += ("output_layer.weight",)
    if len(embeddings) == 1:
        for name in [name for name in tensors if name.endswith(heads)]:
            tensors[embeddings[0]] = with_copy(tensors[embeddings[0]], tensors.pop(name))


def mark_padding(tensors: dict[str, Tensor], args: Args, tensor_size: int) -> None:
    """The vocabulary is padded to a multiple that grows with the tensor-parallel size."""
    multiple = (setting(args, "make_vocab_size_divisible_by") or 128) * tensor_size
    words = setting(args, "vocab_size")
    words += setting(args, "vocab_extra_ids") if words else 0  # T5's sentinels
    extra = args.get("tokenizer_type") == "NullTokenizer"  # some releases add an end-of-document token
    for name, tensor in tensors.items():
        if _VOCABULARY.search(name) and tensor.shape:
            most = tensor.shape[0]
            fewest = max(most - multiple + 1, 1) if most % multiple == 0 else most
            if fewest <= words <= most:  # otherwise the tokenizer had its own size
                fewest = words
                most = min(words + extra, most)
            tensors[name] = replace(tensor, words=(fewest, most))
