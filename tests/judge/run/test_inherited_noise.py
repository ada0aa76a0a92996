"""An op whose inputs are already off does not excuse its own fault as their noise."""

import pytest
import torch

from tests.support.in_process import faults, judged

FACTOR = [1.0]


@torch.library.custom_op("inherited_noise::scale", mutates_args=())
def scale(x: torch.Tensor) -> torch.Tensor:
    return x * FACTOR[0]


@torch.library.custom_op("inherited_noise::centre", mutates_args=())
def centre(x: torch.Tensor) -> torch.Tensor:
    return (x.double() - x.double().mean()).to(x.dtype) * FACTOR[0]


def report_for(tmp_path, monkeypatch, last_op, x, dtype, input_error, factor):
    """Check `last_op(x ** 9)` against its golden, with inputs that are a last bit off."""
    signs = torch.randint(2, x.shape, generator=torch.Generator().manual_seed(1)) * 2 - 1
    recorded, checked = x.to(dtype), (x * (1 + input_error * signs)).to(dtype)

    class Model(torch.nn.Module):
        def forward(self, x):
            return last_op((x**3) ** 3)

    def faulty_run():
        monkeypatch.setattr(f"{__name__}.FACTOR", [factor])
        model(checked)

    model = Model()
    return judged(tmp_path, lambda: model(recorded), faulty_run, model)


def uniform(width):
    return 1 + width * torch.rand(32, 32, generator=torch.Generator().manual_seed(0), dtype=torch.float64)


@pytest.mark.parametrize(
    ("dtype", "input_error", "factor"),
    [
        (torch.bfloat16, 5.5e-3, -1.0),
        (torch.bfloat16, 5.5e-3, 2.0),
        (torch.bfloat16, 1e-3, 8.0),
        (torch.float32, 2e-7, 1e6),
    ],
)
def test_a_large_fault_is_no_noise(tmp_path, monkeypatch, dtype, input_error, factor):
    report = report_for(tmp_path, monkeypatch, scale, uniform(1.0), dtype, input_error, factor)
    assert report.culprit.op == "scale"


@pytest.mark.parametrize(("dtype", "input_error"), [(torch.bfloat16, 5.5e-3), (torch.float32, 2e-7)])
def test_the_healthy_op_passes(tmp_path, monkeypatch, dtype, input_error):
    assert report_for(tmp_path, monkeypatch, scale, uniform(1.0), dtype, input_error, 1.0).passed


@pytest.mark.parametrize(("dtype", "error"), [(torch.bfloat16, 3e-3), (torch.float32, 2e-7)])
def test_an_op_that_cancels_its_inputs_is_not_blamed_for_their_noise(tmp_path, monkeypatch, dtype, error):
    assert not faults(report_for(tmp_path, monkeypatch, centre, uniform(2 * error), dtype, error, 1.0))
