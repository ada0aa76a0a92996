"""`pytest-msprobe checkpoints`, on files that torch and safetensors wrote."""

import json
import os
import pickle
import re
import shutil
import subprocess
import sys
import tracemalloc
import warnings
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import save_file

from tests.support.project import ROOT
from tests.tools.checkpoints import megatron


def weights(dtype=torch.float32):
    draw = torch.Generator().manual_seed(0)
    shapes = {"embed.weight": (12, 8), "fc.weight": (16, 8), "fc.bias": (16,), "norm.scale": ()}
    return {name: torch.randn(shape, generator=draw).to(dtype) for name, shape in shapes.items()}


def save(state, name):
    Path(name).parent.mkdir(exist_ok=True)
    if name.endswith(".safetensors"):
        save_file({key: tensor.contiguous() for key, tensor in state.items()}, name)
    elif name.endswith(".dcp"):
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            dcp.save(state, checkpoint_id=name)
    elif name.endswith("-hub"):
        stem = "model-0000{}-of-00002." + ("bin" if "bin" in name else "safetensors")
        places = {key: stem.format(1 + number % 2) for number, key in enumerate(state)}
        for file in set(places.values()):
            save({key: state[key] for key in state if places[key] == file}, f"{name}/{file}")
        index = stem.replace("-0000{}-of-00002", "") + ".index.json"
        Path(name, index).write_text(json.dumps({"weight_map": places}))
    else:
        torch.save(state, name, _use_new_zipfile_serialization=not name.endswith(".old"))
    return name


def agree(cli, *arguments, compared=None):
    report = cli.report("checkpoints", *arguments, code=0)
    assert compared in (None, report["compared"])
    return "\n".join(report["notes"])


def faults(cli, *arguments):
    report = cli.report("checkpoints", *arguments, code=1)
    return [(fault["name"], fault["cause"]) for fault in (report["culprit"], *report["other_faults"])]


@pytest.mark.parametrize("name", ["a.safetensors", "a.pt", "a.old", "a.dcp", "safe-hub", "bin-hub"])
def test_each_format_against_another(cli, name):
    state = weights() | {"half": weights(torch.bfloat16)["fc.weight"], "none": torch.empty(0, 3)}
    state |= {"count": torch.tensor([2**60]), "mask": torch.tensor([True, False])}
    if name != "a.old":  # which torch cannot read back either
        state["fp8"] = state["fc.weight"].to(torch.float8_e4m3fn)
    save(state, name)
    assert agree(cli, name, save(state, "b.safetensors"), compared=len(state)) == ""
    state["fc.weight"][3, 5] += 1e-3
    state["count"] += 1
    save(state, "b.safetensors")
    assert faults(cli, "b.safetensors", name) == [("fc.weight", "parameters"), ("count", "parameters")]


def test_one_element_among_a_million_in_every_report(cli):
    large = torch.randn(1024, 1024)
    large[0, 0] = 1e12  # which drowns the rest in any norm
    save({"<b>\x1b[2J": large}, "b.pt")
    large[700, 9] += 1e-3
    save({"<b>\x1b[2J": large}, "a.pt")
    out = cli("checkpoints", "a.pt", "b.pt", "--html", "r.html", "--markdown", "r.md", code=1).out
    assert out.startswith("<b>\\x1b[2J has other values")
    for text in (out, Path("r.html").read_text(), Path("r.md").read_text()):
        assert "[700, 9]" in text
        assert "1 of 1,048,576" in text
    assert "<b>\x1b" not in Path("r.html").read_text()


def test_a_count_of_epochs_is_no_optimizer(cli):
    state = {"model": weights(), "epoch": torch.tensor(3)}
    trained = save(state | {"optimizer": {"exp_avg": torch.ones(4)}}, "b.pt")
    assert "only b.pt has" in agree(cli, save(state, "a.pt"), trained)


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_the_constants_of_torchscript(cli):
    for number in (1, 2):
        model = torch.nn.Linear(2, 2)
        model.load_state_dict({"weight": torch.eye(2), "bias": torch.zeros(2)})
        scale = torch.full((2,), float(number))
        model.register_forward_hook(lambda _, __, out, scale=scale: out * scale)
        torch.jit.trace(model, torch.ones(2), check_trace=False).save(f"{number}.pt")
    assert faults(cli, "1.pt", "2.pt") == [("constants.0", "parameters")]


def test_views_and_ties(cli):
    base = torch.randn(6, 8)
    state = {"t": base.t(), "cut": base[1:, ::3], "wide": base[2].expand(3, 8), "embed": base}
    state |= {"conj": torch.randn(3, dtype=torch.complex64).conj(), "p": torch.nn.Parameter(base[4])}
    dense = {name: tensor.detach().resolve_conj().contiguous().clone() for name, tensor in state.items()}
    save(dense, "b.pt")
    assert "tied to embed" in agree(cli, save(state | {"out": base}, "a.pt"), "b.pt", compared=6)
    assert "tied to embed" in agree(cli, save(dense | {"lm_head.weight": base}, "a.dcp"), "b.pt")
    for extra in ({"lm_head.weight": base + 1}, {"out": base.clone()}):
        assert faults(cli, save(state | extra, "a.pt"), "b.pt") == [(*extra, "structure")]


def test_what_else_torch_saves(cli):
    def saved(name, change):
        torch.manual_seed(0)
        model, sparse = torch.nn.Sequential(torch.nn.Linear(2, 2)), torch.eye(3) * (1 + change)
        model[0].bias.data += change
        marked = torch.ones(2) + change
        marked.note = "has an attribute"
        state = {
            "whole": model,
            "sparse": sparse.to_sparse(),
            "array": np.eye(2).T + change,
            "marked": marked,
        }
        state["cycle"] = state
        return save(state, name)

    agree(cli, saved("a.pt", 0), saved("b.pt", 0), compared=6)
    wrong = {name.partition(".1.")[0] for name, _ in faults(cli, saved("a.pt", 1), "b.pt")}
    assert wrong == {"whole.0.bias", "sparse", "array", "marked"}


def test_training_state(cli):
    model = torch.nn.Linear(3, 3)
    optimizer = torch.optim.Adam(model.parameters())
    model(torch.ones(3)).sum().backward()
    optimizer.step()
    optimizer.state[model.bias]["step"].fill_(1e6)
    wrapped = {f"module._orig_mod.{name}": tensor for name, tensor in model.state_dict().items()}
    state = {"model": wrapped, "optimizer": optimizer.state_dict(), "epoch": 3, "token": "secret"}
    notes = agree(cli, save(state, "a.pt"), save(model.state_dict(), "b.safetensors"), compared=2)
    assert "not compared: optimizer state that only a.pt has" in notes
    notes = agree(cli, "a.pt", save(state | {"epoch": 4, "token": "other"}, "b.dcp"), compared=8)
    assert "epoch 3 against 4" in notes
    assert "secret" not in notes
    optimizer.state[model.bias]["step"] += 1
    del optimizer.state[model.weight]["exp_avg"]
    assert faults(cli, save(state, "a.pt"), "b.dcp") == [
        ("optimizer.state.0.exp_avg", "structure"),
        ("optimizer.state.1.step", "parameters"),
    ]


def test_the_gravest_fault_is_the_culprit(cli):
    state = weights()
    state["embed.weight"] *= 1.001
    state["fc.weight"] = state["fc.weight"].t()
    state["fc.bias"][2] = torch.nan
    state["extra"] = state.pop("norm.scale")
    assert faults(cli, save(state, "a.pt"), save(weights(), "b.pt")) == [
        ("fc.bias", "non-finite"),
        *((name, "structure") for name in ("fc.weight", "extra", "norm.scale")),
        ("embed.weight", "parameters"),
    ]
    assert "it has 1 NaN, and the bench has none" in cli("checkpoints", "a.pt", "b.pt", code=1).out
    assert "NaN in the same places" in agree(cli, "a.pt", "a.pt")
    ignored = [f"--ignore={glob}" for glob in ("fc", "e*", "*.scale", "typo")]
    cli.refuses(
        "checkpoints", "a.pt", "b.pt", *ignored, saying=["No tensor", "--ignore typo matches nothing"]
    )
    assert faults(cli, "a.pt", "b.pt", *ignored[::2], "--ignore=extra") == [("embed.weight", "parameters")]
    assert (
        "Nothing could be compared"
        in cli("checkpoints", save({"x": state["extra"]}, "a.pt"), "b.pt", code=1).out
    )


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float8_e4m3fn, torch.float64])
def test_a_cast_agrees_and_no_more(cli, dtype):
    state, bench = weights(dtype), save(weights(), "b.pt")
    assert "where the bench has float32" in agree(cli, save(state, "a.safetensors"), bench)
    agree(cli, bench, "a.safetensors")
    agree(cli, "a.safetensors", save(weights(torch.float16), "c.pt"))
    off = weights()["fc.weight"]
    off.view(-1)[off.argmax()] *= 1 + max(2 * torch.finfo(dtype).eps, 1e-4)
    assert faults(cli, save(state | {"fc.weight": off.to(dtype)}, "a.pt"), bench) == [
        ("fc.weight", "parameters")
    ]


def test_casts_that_lose_the_tensor(cli):
    state = {"tiny": torch.full((9,), 1e-9), "huge": torch.tensor([1e5]), "whole": torch.ones(2)}
    cast = {name: tensor.half() for name, tensor in state.items()} | {"whole": torch.ones(2).long()}
    assert faults(cli, save(cast, "a.pt"), save(state, "b.pt")) == [
        ("huge", "non-finite"),
        ("whole", "structure"),
        ("tiny", "parameters"),
    ]


def test_limits_and_rules(cli):
    def scaled(factor, dtype=torch.float32):
        return save({name: tensor * factor for name, tensor in weights(dtype).items()}, f"{factor}{dtype}")

    assert "within the limit" in agree(cli, scaled(1 + 1e-6), scaled(1))
    assert faults(cli, scaled(1.004, torch.bfloat16), scaled(1, torch.bfloat16))
    advice = cli("checkpoints", scaled(1.0001), scaled(1), code=1).out.partition("pyproject.toml:\n")[2]
    Path("pyproject.toml").write_text(advice)
    agree(cli, scaled(1.0001), scaled(1))
    assert len(faults(cli, scaled(1.01), scaled(1))) == 4
    Path("pyproject.toml").write_text('[[tool.pytest-msprobe.tolerance]]\nop = "*.bias"\nexact = true')
    assert faults(cli, scaled(1, torch.float64), scaled(1)) == [("fc.bias", "structure")]


@pytest.mark.parametrize("sizes", [(2, 1, 1), (1, 2, 1), (4, 2, 2)])
@pytest.mark.parametrize("gated", [True, False])
def test_megatron_under_other_sizes(cli, sizes, gated):
    model = megatron.model(gated)
    megatron.save(model, "a", *sizes)
    agree(cli, "a", save(model, "whole.safetensors"), compared=len(model))
    megatron.save(model, "b", 2, 4, 1, folder="release")
    assert "optimizer state that is divided in another way" in agree(cli, "a", "b", compared=len(model))
    megatron.save_dist(model, "c", 2)
    agree(cli, "a", "c", compared=len(model))
    wrong = ["decoder.layers.2.mlp.linear_fc1.weight", "embedding.word_embeddings.weight"]
    model[wrong[0]][-1, 0] += 1
    model[wrong[1]][-1, 0] += 0.1
    megatron.save(model, "d", *sizes)
    for bench in ("b", "c", "whole.safetensors"):
        assert faults(cli, "d", bench) == [(name, "parameters") for name in wrong]


def test_megatron_legacy_names(cli):
    model = megatron.model(gated=True)
    megatron.save(model, "a", 2, 2, 1, legacy=True)
    megatron.save(model, "b", 1, 1, 1)
    agree(cli, "a", "b", compared=len(model))


@pytest.mark.parametrize(
    ("rank", "key", "fault"),
    [
        ("01_001", "decoder.layers.1.mlp.linear_fc2.bias", "decoder.layers.3.mlp.linear_fc2.bias"),
        ("01_001", "output_layer.weight", "embedding.word_embeddings.weight"),
    ],
)
def test_megatron_replicas_that_disagree(cli, rank, key, fault):
    for name in "ab":
        megatron.save(megatron.model(gated=True), name, 2, 2, 1)
    megatron.edit(f"b/iter_0000010/mp_rank_{rank}", lambda state: state["model"][key][0].add_(1))
    assert faults(cli, "a", "b") == faults(cli, "b", "a") == [(fault, "parallelism")]


def test_megatron_state_that_compares_by_rank(cli):
    def add(name, rank, value):
        part = {"adapter.weight": torch.full((2,), value)}
        megatron.edit(f"{name}/iter_0000010/mp_rank_0{rank}", lambda state: state["model"].update(part))

    for name in "ab":
        megatron.save(megatron.model(gated=True), name, 2, 1, 1)
        add(name, 0, 1.0)
        add(name, 1, 2.0)
    agree(cli, "a", "b")
    add("a", 1, 3.0)
    megatron.edit("a/iter_0000010/mp_rank_01", lambda state: state["optimizer"]["state"][0].add_(1))
    assert faults(cli, "a", "b") == [
        ("adapter.weight", "parameters"),
        ("optimizer.mp_rank_01.state.0", "parameters"),
    ]


def test_megatron_with_a_smaller_vocabulary_or_a_lost_rank(cli):
    model, key = megatron.model(gated=True), "embedding.word_embeddings.weight"
    megatron.save(model, "a", 2, 2, 1)
    assert faults(cli, "a", save(model | {key: model[key][:-1]}, "b.pt")) == [(key, "structure")]
    for rank in ("00_001", "01_001"):
        shutil.rmtree(f"a/iter_0000010/mp_rank_{rank}")
    cli.refuses("checkpoints", "a", "b.pt", saying="mp_rank_00_001 is missing")


@pytest.mark.parametrize("name", ["a.safetensors", "a.pt", "a.old", "a.dcp", "safe-hub"])
def test_damaged_files(cli, name):
    path, bench = Path(save(weights(), name)), save(weights(), "b.pt")
    file = min(path.glob("[!.]*")) if path.is_dir() else path
    whole = file.read_bytes()
    for length in (12, len(whole) // 2, len(whole) - 1):
        file.write_bytes(whole[:length])
        cli.refuses("checkpoints", name, bench, saying=[file.name, "cut short"])
    file.write_text("version https://git-lfs.github.com/spec/v1\noid sha256:0\n")
    cli.refuses("checkpoints", name, bench, saying=[file.name, "git lfs pull"])
    file.unlink()
    cli.refuses("checkpoints", name, bench, saying=file.name)


def test_what_is_no_checkpoint(cli):
    Path("notes.txt").write_text("some text")
    save(weights(), "several/a.pt"), save(weights(), "several/b.pt")
    save({"w": torch.empty(2, device="meta")}, "meta.pt")
    cases = {"notes.txt": "not a checkpoint", "several": "such as several/b.pt", "meta.pt": "has no values"}
    for name, saying in (cases | {save({"epoch": 1}, "bare.pt"): "holds no tensors"}).items():
        cli.refuses("checkpoints", name, name, saying=saying)


class Hostile:
    def __reduce__(self):
        return os.mkdir, ("marker",)


def test_no_pickle_runs(cli):
    bench = save(weights(), "b.pt")
    for name in ("a.pt", "a.old", "a.dcp"):
        agree(cli, save(weights() | {"hook": Hostile()}, name), bench, compared=4)
    Path("a.dcp/.metadata").write_bytes(hostile := pickle.dumps(Hostile()))
    cli.refuses("checkpoints", "a.dcp", bench, saying=".metadata")
    assert not Path("marker").exists()
    pickle.loads(hostile)
    assert Path("marker").exists()


def test_an_index_stays_in_its_folder(cli):
    bench = save(weights(), "b.safetensors")
    index = Path(save(weights(), "safe-hub"), "model.safetensors.index.json")
    Path("safe-hub/link").symlink_to("../b.safetensors")
    for name in ("../b.safetensors", str(Path(bench).absolute()), "link"):
        index.write_text(json.dumps({"weight_map": dict.fromkeys(weights(), name)}))
        cli.refuses("checkpoints", "safe-hub", bench, saying="outside the checkpoint's folder")
    metadata = Path(save(weights(), "a.dcp"), ".metadata")
    Path("a.dcp/__0_0.distcp").rename("_0.distcp")
    metadata.write_bytes(metadata.read_bytes().replace(b"__0_0.distcp", b"../_0.distcp"))
    cli.refuses("checkpoints", "a.dcp", bench, saying="outside the checkpoint's folder")


def test_hugging_face_cache(cli):
    snapshot = Path("snapshots", "0a1b")
    snapshot.mkdir(parents=True)
    for file in Path(save(weights(), "safe-hub")).rename("blobs").iterdir():
        (snapshot / file.name).symlink_to(f"../../blobs/{file.name}")
    agree(cli, snapshot, save(weights(), "b.pt"), compared=4)


def test_memory_holds_one_pair_at_a_time(cli):
    state = {f"layer{number}": torch.full((1 << 18,), float(number)) for number in range(32)}
    files = save(state, "a.pt"), save(state, "b.safetensors")
    tracemalloc.start()
    try:
        agree(cli, *files, compared=32)
        assert tracemalloc.get_traced_memory()[1] < 8 << 20  # of 32 MiB on each side
    finally:
        tracemalloc.stop()


def test_the_page_s_example_needs_no_framework(cli):
    page = (ROOT / "docs/guides/checkpoints.md").read_text("utf-8")
    script, session = (
        re.search(rf"```{fence}\n(.*?)```", page, re.DOTALL)[1] for fence in ("python", "console")
    )
    exec(script, {})
    _, command, *lines = session.splitlines()  # the first command runs the script
    without = "import sys; sys.modules.update(torch=None, mindspore=None)\n"
    without += "from pytest_msprobe.cli import main; sys.exit(main())"
    done = subprocess.run(
        [sys.executable, "-c", without, *command.split()[2:]], capture_output=True, text=True
    )
    assert (done.returncode, done.stdout.splitlines()) == (1, lines)
