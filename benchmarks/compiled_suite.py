"""Healthy models pass under inductor, and a fault of each stage is given its stage and its place.

pytest benchmarks/compiled_suite.py --durations=0
"""

import pytest
import torch
import transformers

from fixtures.compiler_faults import planted
from pytest_msprobe import NumericalMismatch

DTYPES = pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=["float32", "bfloat16"])


def llama(dtype):
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 4, "num_hidden_layers": 2}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=256, **sizes))
    ids = torch.randint(256, (2, 32))
    return model.to(dtype), (ids,), {"labels": ids}


def resnet(dtype):
    config = transformers.ResNetConfig(
        embedding_size=16, hidden_sizes=[16, 32, 64, 128], depths=[2, 2, 2, 2], layer_type="basic"
    )
    model = transformers.ResNetForImageClassification(config)
    return model.to(dtype), (torch.randn(4, 3, 64, 64, dtype=dtype),), {}


@DTYPES
@pytest.mark.parametrize("build", [llama, resnet])
def test_healthy(msprobe, build, dtype):
    assert msprobe.compiled(*build(dtype), backward=True).passed


@DTYPES
@pytest.mark.parametrize(
    ("build", "fault", "expected"),
    [
        (resnet, "relu", ("backend", "relu", "forward", "resnet.embedder.embedder.activation")),
        (llama, "silu_backward", ("aot", "silu", "backward", "model.layers.0.mlp.act_fn")),
    ],
    ids=["relu", "decomposition"],
)
def test_fault(msprobe, build, fault, expected, dtype):
    with planted(fault), pytest.raises(NumericalMismatch) as caught:
        msprobe.compiled(*build(dtype), backward=True)
    culprit = caught.value.report.culprit
    assert (culprit.stage, culprit.op, culprit.phase, culprit.module) == expected
    assert caught.value.report.repro
