"""`pytest-msprobe checkpoints`, on files that MindSpore wrote."""

from pathlib import Path

import mindspore as ms
import numpy as np
import pytest
from mindspore import nn
from mindspore.train import serialization
from safetensors.numpy import save_file

# What torch calls the same layers' tensors.
TORCH = {
    "0.embedding_table": "0.weight",
    "1.weight": "1.weight",
    "2.gamma": "2.weight",
    "2.beta": "2.bias",
    "2.moving_mean": "2.running_mean",
    "2.moving_variance": "2.running_var",
}


@pytest.mark.parametrize("kind", ["ckpt", "safetensors"])
def test_against_torch_s_names(cli, kind):
    net = nn.SequentialCell(nn.Embedding(5, 4), nn.Conv1d(4, 3, 2), nn.BatchNorm1d(3))
    extra = {"epoch_num": 2} | ({"note": "text"} if kind == "ckpt" else {})
    ms.save_checkpoint(net, f"a.{kind}", append_dict=extra, crc_check=True, format=kind)
    state = {TORCH[name]: value.asnumpy().squeeze().copy() for name, value in net.parameters_dict().items()}
    save_file(state | {"2.num_batches_tracked": np.array(7)}, "b.safetensors")
    assert cli.report("checkpoints", f"a.{kind}", "b.safetensors", code=0)["compared"] == 6
    state["2.running_var"][1] = 2
    save_file(state, "b.safetensors")
    report = cli.report("checkpoints", f"a.{kind}", "b.safetensors", code=1)
    assert (report["culprit"]["name"], report["other_faults"]) == ("2.moving_variance", [])


def test_slices_dtypes_and_a_cut(cli, monkeypatch):
    def save(name, values, dtype):
        tensors = {"w": ms.Tensor(values, dtype), "scalar": ms.Tensor(3, ms.int32)}
        ms.save_checkpoint([{"name": key, "data": tensor} for key, tensor in tensors.items()], name)

    values = np.random.default_rng(0).normal(size=(40, 50)).astype("f4")
    save("b.ckpt", values, ms.float32)
    monkeypatch.setattr(serialization, "SLICE_SIZE", 1)  # in KiB; the real one takes a tensor of 512 MiB
    save("a.ckpt", values, ms.bfloat16)
    assert Path("a.ckpt").read_bytes().count(b"BFloat16") == 4
    assert cli.report("checkpoints", "a.ckpt", "b.ckpt", code=0)["compared"] == 2
    values[39, 48] += 1
    save("a.ckpt", values, ms.bfloat16)
    assert cli.report("checkpoints", "a.ckpt", "b.ckpt", code=1)["culprit"]["error_map"]["index"] == [39, 48]
    Path("cut.ckpt").write_bytes(Path("b.ckpt").read_bytes()[:5000])
    cli.refuses("checkpoints", "cut.ckpt", "b.ckpt", saying=["cut.ckpt", "cut short"])
