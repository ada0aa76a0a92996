"""What must hold on every device. On hardware: pytest tests/test_conformance.py --msprobe-device=npu"""

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from fixtures.architectures import ARCHITECTURES
from fixtures.faults import KERNELS
from fixtures.small import MLP
from tests.frameworks.torch.test_simulated_npu import ON_DEVICE, needs_simulator, run_on_device
from tests.support.project import blamed

pytestmark = pytest.mark.skipif(
    not hasattr(torch.library, "get_kernel"), reason="it cannot plant on a device"
)

CHECKS = {
    "golden": "with msprobe.golden(model): step()",
    "shadow": "with msprobe.shadow(model): step()",
    "compare": "msprobe.compare(model.cpu(), (x,), target=msprobe_device, backward=True)",
}


@pytest.mark.slow
@needs_simulator
@pytest.mark.skipif(ON_DEVICE, reason="this is that process")
def test_on_the_simulated_npu():
    run_on_device(__file__, "--msprobe-device=npu")


def source(check, fault):
    return f"""
        def test(msprobe, msprobe_device):
            model, x = MLP().to(msprobe_device), torch.randn(64, 32)

            def step():
                model(x.to(msprobe_device)).square().sum().backward()

            with when_changed(KERNELS[{fault!r}](device=msprobe_device)):
                {check}
    """


@pytest.mark.parametrize(
    ("fault", "op", "phase"),
    [("other_gelu", "gelu", "forward"), ("norm_gradient_scaled", "layer_norm", "backward")],
)
@pytest.mark.parametrize("check", CHECKS)
def test_fault_is_blamed_and_reproduced(project, msprobe_device, check, fault, op, phase):
    if check == "compare" and msprobe_device == "cpu":
        pytest.skip("both sides would have the fault")
    flag = f"--msprobe-device={msprobe_device}"
    if phase == "forward" or check == "shadow":  # it takes seconds
        project.shrinking()
    project.write(source(CHECKS[check], fault)).record("--msprobe-device=cpu")
    assert project.check(flag)["passed"]
    report = project.check(flag, changed=True)
    assert blamed(report) == [(op, phase)]
    assert f".to('{msprobe_device}" in project.reproduces(report, KERNELS[fault](device=msprobe_device))


def test_own_goldens(project, msprobe_device):
    project.write("""
        def test(msprobe, msprobe_device):
            with msprobe.golden(per_device=True, level="kernel"):
                F.dropout(torch.randn(64, device=msprobe_device))
    """).record(flag := f"--msprobe-device=cpu,{msprobe_device}")
    kinds = {"cpu", msprobe_device.partition(":")[0]}
    assert {path.name.split(".")[-2] for path in project.goldens()} == kinds
    assert project.run(flag).ret == 0


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("name", ["convnet_adamw", "llama_eager_padded", "bert", "lstm", "decoder"])
def test_healthy_models(msprobe, msprobe_device, name, dtype):
    model, step = ARCHITECTURES[name](dtype)
    with msprobe.shadow(model.to(msprobe_device)) as check:
        step()
    assert check.report.coverage["not_compared"] == []


def test_dropout_and_autocast(msprobe, msprobe_device):
    model = torch.nn.Sequential(torch.nn.Linear(32, 32), torch.nn.Dropout(), torch.nn.Softmax(-1))
    model, x = model.to(msprobe_device), torch.randn(16, 32).to(msprobe_device)
    with msprobe.shadow(model) as check:
        with torch.autocast(x.device.type, torch.bfloat16):
            loss = model(x).square().sum()
        loss.backward()
    assert check.report.coverage["compared"] == check.report.coverage["calls"] > 9


@pytest.mark.parametrize("foreach", [False, True])
def test_training_with_checkpoints(msprobe, msprobe_device, foreach):
    model = torch.nn.Sequential(MLP(), torch.nn.Dropout(), MLP()).to(msprobe_device)
    optimizer, x = (
        torch.optim.AdamW(model.parameters(), foreach=foreach),
        torch.randn(8, 32).to(msprobe_device),
    )
    with msprobe.shadow(model) as check:
        for _ in range(2):
            checkpoint(model, x, use_reentrant=False).square().mean().backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 0.1)
            optimizer.step()
    assert check.report.coverage["not_compared"] == []


def test_fuzz(msprobe, msprobe_device):
    x, weight = (torch.randn(n, 16).to(msprobe_device).requires_grad_() for n in (4, 8))
    assert msprobe.fuzz(torch.nn.functional.linear, x, weight, examples=30).coverage["compared"] > 30
