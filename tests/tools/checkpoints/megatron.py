"""Write a small GPT in Megatron's layouts, with torch. Megatron itself needs a GPU."""

import argparse
import enum
import io
import pickle
import warnings
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint import metadata

LAYERS, WIDTH, WORDS, MULTIPLE = 4, 8, 13, 5
EMBEDDING = "embedding.word_embeddings.weight"
LEGACY = {
    "decoder.": "encoder.",
    "self_attention.linear_qkv.layer_norm_": "input_norm.",
    "linear_qkv": "query_key_value",
    "linear_proj": "dense",
    "linear_fc1": "dense_h_to_4h",
    "linear_fc2": "dense_4h_to_h",
}


class ModelType(enum.Enum):
    encoder_or_decoder = 1


def model(gated):
    shapes = {
        "self_attention.linear_qkv.layer_norm_weight": (WIDTH,),
        "self_attention.linear_qkv.weight": (3 * WIDTH, WIDTH),
        "self_attention.linear_proj.weight": (WIDTH, WIDTH),
        "mlp.linear_fc1.weight": (16 * (1 + gated), WIDTH),
        "mlp.linear_fc1.bias": (16 * (1 + gated),),
        "mlp.linear_fc2.weight": (WIDTH, 16),
        "mlp.linear_fc2.bias": (WIDTH,),
    }
    shapes = {f"decoder.layers.{n}.{name}": shape for n in range(LAYERS) for name, shape in shapes.items()}
    shapes |= {EMBEDDING: (WORDS, WIDTH), "decoder.final_layernorm.weight": (WIDTH,)}
    draw = torch.Generator().manual_seed(0)
    return {name: torch.randn(shape, generator=draw) for name, shape in shapes.items()}


def _args(tp, pp):
    return argparse.Namespace(
        tensor_model_parallel_size=tp,
        pipeline_model_parallel_size=pp,
        vocab_size=WORDS,
        make_vocab_size_divisible_by=MULTIPLE,
        untie_embeddings_and_output_weights=False,
        params_dtype=torch.float32,
        model_type=ModelType.encoder_or_decoder,
    )


def _padded(whole, tp):
    padding = torch.randn(-WORDS % (MULTIPLE * tp), WIDTH)
    return whole | {EMBEDDING: torch.cat([whole[EMBEDDING], padding])}


def _share(name, tensor, tp, rank):
    if "linear_fc1" in name:
        return torch.cat([half.chunk(tp)[rank] for half in tensor.split(16)])
    if name.endswith(("linear_qkv.weight", EMBEDDING)):
        return tensor.chunk(tp)[rank].clone()
    return tensor.chunk(tp, 1)[rank].clone() if name.endswith(("proj.weight", "fc2.weight")) else tensor


def _chunk(shares, place, places):
    count, found = LAYERS // places, {}
    for local in range(count):
        prefix = f"decoder.layers.{place * count + local}."
        own = {name: tensor for name, tensor in shares.items() if name.startswith(prefix)}
        own[f"{prefix}mlp.linear_fc1._extra_state"] = io.BytesIO(b"fp8")
        own[f"{prefix}mlp.linear_fc2._extra_state"] = torch.zeros(place, dtype=torch.uint8)
        found |= {name.replace(prefix, f"decoder.layers.{local}."): value for name, value in own.items()}
    if place == 0:
        found[EMBEDDING] = shares[EMBEDDING]
    if place == places - 1:
        found["decoder.final_layernorm.weight"] = shares["decoder.final_layernorm.weight"]
        found["output_layer.weight"] = shares[EMBEDDING] if place else None
    return found


def _as_legacy(chunk):
    found = {
        "language_model": {},
        "word_embeddings_for_head": {"weight": chunk.pop("output_layer.weight", None)},
    }
    for name, value in chunk.items():
        for new, old in LEGACY.items():
            name = name.replace(new, old)
        part, _, rest = name.partition(".")
        found["language_model"].setdefault(part, {})[rest] = value
    return found


def save(whole, root, tp, pp, virtual, folder="iter_0000010", legacy=False):
    whole = _padded(whole, tp)
    for rank, stage in np.ndindex(tp, pp):
        shares = {name: _share(name, tensor, tp, rank) for name, tensor in whole.items()}
        state = {"args": _args(tp, pp), "checkpoint_version": 3.0, "iteration": 10}
        state |= {"optimizer": {"state": {0: torch.ones(tp)}}, "rng_state": [np.random.get_state()]}
        for number in range(virtual):
            chunk = _chunk(shares, number * pp + stage, virtual * pp)
            state[f"model{number}" if virtual > 1 else "model"] = _as_legacy(chunk) if legacy else chunk
        place = Path(root, folder, f"mp_rank_{rank:02d}_{stage:03d}" if pp > 1 else f"mp_rank_{rank:02d}")
        place.mkdir(parents=True)
        torch.save(state, place / "model_optim_rng.pt")
    Path(root, "latest_checkpointed_iteration.txt").write_text(folder.removeprefix("iter_00000"))


def edit(rank, change):
    file = Path(rank, "model_optim_rng.pt")
    change(state := torch.load(file, weights_only=False))
    torch.save(state, file)


def save_dist(whole, root, tp):
    """torch writes each rank's chunk of each layer as a tensor, and its index is then told what they form."""
    chunks, shapes = {}, {}
    for name, tensor in _padded(whole, tp).items():
        start = [0] * tensor.ndim
        if name.startswith("decoder.layers."):
            _, _, layer, rest = name.split(".", 3)
            name, start, tensor = f"decoder.layers.{rest}", [int(layer), *start], tensor[None]
        shapes[name] = (LAYERS, *tensor.shape[1:]) if ".layers." in name else tensor.shape
        for rank, part in enumerate(tensor.chunk(tp, -1)):
            chunks[name, torch.Size([*start[:-1], rank * part.shape[-1]])] = part.clone()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        index = dcp.save(dict(zip(map(str, chunks), chunks.values(), strict=True)), checkpoint_id=root)
    places = {key.fqn: place for key, place in index.storage_data.items()}
    entries, storage = {}, {}
    for (name, offsets), part in chunks.items():
        single = index.state_dict_metadata[str((name, offsets))]
        entry = entries.setdefault(name, replace(single, size=torch.Size(shapes[name]), chunks=[]))
        entry.chunks.append(metadata.ChunkStorageMetadata(offsets, part.shape))
        storage[metadata.MetadataIndex(name, offsets)] = places[str((name, offsets))]
    Path(root, ".metadata").write_bytes(pickle.dumps(metadata.Metadata(entries, storage_data=storage)))
    torch.save({"args": _args(tp, 1), "iteration": 10}, Path(root, "common.pt"))
