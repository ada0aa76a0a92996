"""No op passes by its own word: not by its name, its own mask, or a limit that its own kernel sets."""

import pytest
import torch
from torch import nn

from fixtures.faults import aten, plant
from tests.kernel_cases import hidden
from tests.opaque import report_of


@pytest.fixture(autouse=True)
def in_a_folder_of_its_own(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("pytest_msprobe.checks.compiled.follow_up._name_node", lambda *_, **__: None)
    torch.manual_seed(0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(("kernel", "phase"), [("addmm", "forward"), ("mm", "backward")])
def test_a_kernel_in_compiled_code_does_not_set_its_own_limit(msprobe, dtype, kernel, phase):
    torch.compiler.reset()
    layers = nn.Sequential(nn.Linear(32, 32), nn.GELU(), nn.LayerNorm(32), nn.Linear(32, 8))
    model, x = torch.compile(layers.to(dtype), backend="aot_eager"), torch.randn(32, 32).to(dtype)

    def step():
        model(x).square().sum().backward()

    assert report_of(msprobe.shadow(model, name="sound"), step).passed
    with plant(getattr(aten, kernel).default, hidden(lambda sound, *args: sound(*args) * 1.1)):
        culprit = report_of(msprobe.shadow(model), step).to_dict()["culprit"]
    assert culprit["phase"] == phase
