"""The generator of kernel faults: its stand-in is healthy, its faults are real, and its labels are right."""

import json
import random
import subprocess
import sys
from contextlib import nullcontext
from dataclasses import replace

import pytest
import torch

from fixtures.kernel_faults import CLEAR, KINDS, Fault, Gauge, generate
from fixtures.kernel_models import PRETRAINED, SMALL, Workload
from fixtures.kernel_sites import Survey
from fixtures.other_hardware import Hardware
from tests.support.project import ROOT

pytestmark = pytest.mark.skipif(
    not hasattr(torch.library, "get_kernel"), reason="this torch cannot call a kernel that has been replaced"
)


def convnet(precision="float32"):
    return Workload("development", "convnet", precision, seed=0)


def gradients(work, kernels=None):
    work.reset()
    with kernels or nullcontext():
        work.step()
    return torch.cat([parameter.grad.flatten() for parameter in work.model.parameters()])


def test_the_halves_share_no_model():
    development, report = (SMALL[half].keys() | PRETRAINED[half].keys() for half in ("development", "report"))
    assert not development & report


@pytest.mark.parametrize("way", ["split", "reversed", "exact"])
@pytest.mark.parametrize("model", ["convnet", "torch_transformer"])
def test_other_hardware_has_other_bits_and_the_same_results(model, way):
    work, hardware = Workload("development", model, "float32", seed=0), Hardware(way, way, ulps=2)
    stock, other = gradients(work), gradients(work, hardware.installed())
    assert 0 < (other - stock).norm() / stock.norm() < 1e-5
    assert torch.equal(other, gradients(work, hardware.installed()))
    assert torch.equal(stock, gradients(work))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_transcendentals_are_off_by_as_many_units_as_asked(dtype):
    x = torch.linspace(0.01, 0.6, 500)  # every result lies between 1 and 2, where a unit is eps
    exact = x.to(dtype).double().exp()
    with Hardware(ulps=2, ulps_of_output=True).installed():
        result, wide = x.to(dtype).exp(), x.to(dtype).double().exp()
    assert (result - exact.to(dtype)).abs().max() == 2 * torch.finfo(dtype).eps
    assert torch.equal(wide, exact)


@pytest.mark.parametrize("precision", ["float32", "bfloat16", "autocast"])
@pytest.mark.parametrize("kind", KINDS)
def test_a_fault_follows_from_its_seed(kind, precision):
    work, hardware = convnet(precision), Hardware.from_seed(1)
    sites = Survey(work.model, work.step).sites
    fault, label = generate(sites, random.Random(3), hardware, kind=kind)
    assert (fault, label) == generate(sites, random.Random(3), hardware, kind=kind)
    assert label.error >= CLEAR * label.rounding


def first_site(work, kernel):
    return next(site for site in Survey(work.model, work.step).sites if site.kernel == kernel)


@pytest.mark.parametrize("kind", KINDS)
def test_a_fault_changes_the_unwatched_step_the_same_way_each_time(kind):
    work = convnet()
    fault = Fault(first_site(work, "native_group_norm"), kind, 0.3)
    faulty = gradients(work, fault.planted())
    assert torch.equal(faulty, gradients(work, fault.planted()))
    assert not torch.equal(faulty, gradients(work))


def test_a_fault_below_three_roundings_does_not_count():
    site = first_site(convnet("bfloat16"), "convolution")
    small, large = (Gauge(site).label(Fault(site, "scale", size)) for size in (0.002, 0.02))
    assert large.rounding == pytest.approx(2**-7 / 4.7, rel=0.2)
    assert large.error == pytest.approx(0.02, rel=0.1)
    assert (small.counts, large.counts) == (False, True)


def test_float64_is_sound_unless_it_shares_the_fault():
    site = first_site(convnet(), "silu")
    fault, [exact] = Fault(site, "scale", 0.1), site.run(float64=True)
    with fault.planted():
        assert torch.equal(site.run(float64=True)[0], exact)
    with replace(fault, in_float64=True).planted():
        torch.testing.assert_close(site.run(float64=True)[0], 1.1 * exact)


@pytest.mark.parametrize(
    ("kernel", "name"),
    [
        ("silu", "block.2/silu"),
        ("_log_softmax", "cross_entropy"),
        ("convolution_backward", "block.0/conv2d.backward"),
        ("gradient sum", "block.0/conv2d.backward"),
    ],
)
def test_a_site_has_the_name_of_its_op(kernel, name):
    assert first_site(convnet(), kernel).name == name


@pytest.mark.slow
def test_the_benchmark_runs_the_cases_that_it_is_given(tmp_path):
    out = tmp_path / "cases.jsonl"
    cells = ["--cells=float32-same", "--cells=float32-[oh]*", "--models=convnet"]
    command = [sys.executable, ROOT / "benchmarks/planted.py", "--faults=26", "--healthy=78", f"--out={out}"]
    result = subprocess.run([*command, *cells], capture_output=True, text=True, check=False)
    assert "| float32 | 2 of 2 | 2 of 2 | - |" in result.stdout, result.stdout + result.stderr
    assert "False alarms: 0 in 2 healthy runs." in result.stdout
    for case in map(json.loads, out.read_text().splitlines()):
        assert (case["culprit"] or {}).get("name") == (case["fault"] or {}).get("name")
