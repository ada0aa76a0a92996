"""Run by test_triton.py, since Triton chooses its interpreter when it is imported."""

import functools
import importlib
import sys

import pytest
import torch
from torch import nn

from fixtures.faults import aten, plant
from tests.support.in_process import faults, judged, op_names, report_of

X, Y = torch.linspace(-2, 2, 512).reshape(2, 8, 32).sin()


@pytest.fixture
def kernels(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return importlib.import_module("fixtures.triton_kernels")


def with_fault(kernels, block, scale=1.01):
    def run():
        kernels.FAULT["scale"] = scale
        try:
            return block()
        finally:
            kernels.FAULT["scale"] = 1.0

    return run


def test_triton_that_is_first_imported_inside_the_check(tmp_path):
    for name in [name for name in sys.modules if name.partition(".")[0] == "triton"]:
        if not name.startswith("triton._C"):  # torch's compiler has imported it
            del sys.modules[name]

    def run():
        importlib.import_module("fixtures.triton_kernels").run_axpy(X, Y)

    assert op_names(judged(tmp_path, run, run)) == ["empty_like", "axpy"]
    assert not hasattr(sys.modules["triton"].runtime.JITFunction.run, "__wrapped__")


class Block(nn.Module):
    def __init__(self, launch):
        super().__init__()
        self.launch = launch

    def forward(self, x):
        return self.launch(x)


@pytest.mark.parametrize("options", [{}, {"level": "kernel"}, {"summaries": "device"}], ids=str)
@pytest.mark.parametrize("how", ["new", "in place", "tuned"])
def test_a_golden_blames_the_kernel(tmp_path, kernels, how, options):
    launch, name = {
        "new": (lambda x: kernels.run_axpy(x, Y), "axpy"),
        "in place": (lambda x: kernels.run_axpy(x, Y, out=x), "axpy"),
        "tuned": (kernels.run_square, "tuned_square"),
    }[how]
    model = nn.Sequential(nn.Linear(32, 32), Block(launch), nn.Tanh()).requires_grad_(False)

    def on_other_kernels():
        with plant(aten.addmm.default, lambda sound, *args: sound(*args) * (1 + 3e-7)):
            model(X)

    report = judged(tmp_path, lambda: model(X), on_other_kernels, model, **options)
    assert report.passed
    assert {op for op in op_names(report) if op.startswith("1/")} - {"1/empty_like"} == {f"1/{name}"}
    report = judged(tmp_path, lambda: model(X), with_fault(kernels, on_other_kernels), model, **options)
    assert faults(report) == [(f"1/{name}", "kernel")]
    assert "triton_kernels.py" in report.culprit.location


def test_another_scalar_is_another_argument(tmp_path, kernels):
    report = judged(tmp_path, lambda: kernels.run_axpy(X, Y), lambda: kernels.run_axpy(X, Y, 2.01))
    assert faults(report) == [("axpy", "arguments")]


def test_tuning_is_no_fault(tmp_path, kernels):
    assert judged(
        tmp_path, lambda: kernels.run_axpy(X, Y), lambda: kernels.run_axpy(X, Y, num_warps=8)
    ).passed
    rows = torch.randn(4, 512, generator=torch.Generator().manual_seed(0))
    rows -= 0.99 * rows.mean(1, keepdim=True)  # the sums cancel, which magnifies their rounding
    narrow, wide = (functools.partial(kernels.run_row_sums, rows, block) for block in (512, 16))
    assert not torch.equal(narrow(), wide())
    assert judged(tmp_path, narrow, wide).passed
    assert [name for name, _ in faults(judged(tmp_path, narrow, with_fault(kernels, wide)))] == ["row_sums"]


def test_an_output_from_outside_may_hold_garbage(tmp_path, kernels):
    def run(scale):
        out = outs.pop()
        with_fault(kernels, lambda: kernels.run_axpy(X, Y, out=out), scale)().sum()

    outs = [torch.full_like(X, torch.nan), torch.randn_like(X)]
    assert judged(tmp_path, lambda: run(1), lambda: run(1 + 2e-7)).passed
    outs = [torch.full_like(X, torch.nan), torch.randn_like(X)]
    assert judged(tmp_path, lambda: run(1), lambda: run(1.01)).culprit.op == "axpy"


def test_an_output_that_holds_the_result_of_a_warm_up(tmp_path, msprobe, kernels):
    def warm(scale):
        run = with_fault(kernels, functools.partial(kernels.run_axpy, X, Y, out=torch.empty_like(X)), scale)
        run()
        return run

    assert faults(judged(tmp_path, warm(1), warm(1.01)))[0][0] == "axpy"
    msprobe.register_reference("axpy", writing)
    assert faults(report_of(msprobe.shadow(), warm(1.01))) == [("axpy", "kernel")]


def writing(x, y, out, alpha, n):
    out.copy_(alpha * x + y)


def returning(x, y, out, alpha, n, BLOCK):
    return alpha * x + y


@pytest.mark.parametrize("reference", [writing, returning])
@pytest.mark.parametrize("in_place", [False, True])
def test_a_shadow_check_uses_the_reference(msprobe, kernels, reference, in_place):
    def run():
        x = X.half()
        kernels.run_axpy(x, Y.half(), out=x if in_place else None, num_warps=2).sum()

    msprobe.register_reference(kernels.axpy, reference)
    report = report_of(msprobe.shadow(), run)
    assert report.passed
    assert not report.coverage["not_compared"]
    assert faults(report_of(msprobe.shadow(), with_fault(kernels, run))) == [("axpy", "kernel")]


def test_the_repro_launches_the_kernel(msprobe, kernels):
    msprobe.register_reference(kernels.tuned_square, lambda x, out, n: x * x)
    report = report_of(msprobe.shadow(), with_fault(kernels, lambda: kernels.run_square(X)))
    assert faults(report) == [("tuned_square", "kernel")]
    [repro] = report.repro.glob("*.py")  # it was tried, and failed
    assert "tuned_square.fn.fn[(16,)], EVEN=True, BLOCK=16" in repro.read_text()
    assert pytest.main([str(repro), "-q", "-p", "no:cacheprovider"]) == 0


@pytest.mark.parametrize("wrapper", ["none", "function", "registered", "library"])
def test_without_a_reference_it_is_launched_once(msprobe, kernels, wrapper):
    launches = []

    def launch(x: torch.Tensor) -> torch.Tensor:
        launches.append(x.dtype)
        return kernels.run_axpy(x, x)

    class Fused(torch.autograd.Function):
        forward = staticmethod(lambda _, x: launch(x))
        call = staticmethod(launch)

    if wrapper == "registered":
        msprobe.register_op(Fused, "call")
    call, name = {
        "none": lambda: (launch, "axpy"),
        "function": lambda: (Fused.apply, "Fused"),
        "registered": lambda: (lambda x: Fused.call(x), "call"),
        "library": lambda: (torch.library.custom_op("kernels::fused", launch, mutates_args=()), "fused"),
    }[wrapper]()
    report = report_of(msprobe.shadow(), lambda: call(X.exp()).sum())
    assert [gap["op"] for gap in report.coverage["not_compared"]] == [name]
    assert [one["op"] for one in report.unverified] == [name]
    assert launches == [torch.float32]
