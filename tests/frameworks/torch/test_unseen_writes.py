"""A write that no op makes is an op of its module, and memory that nothing wrote raises no alarm."""

import ctypes
import inspect

import numpy as np
import pytest
import torch
from torch import nn

from fixtures.faults import aten, plant
from fixtures.small import scaled
from pytest_msprobe import MsprobeError
from tests.support.in_process import against, faults, judged, op_names, report_of, through_an_address
from tests.support.project import ROOT

X = torch.linspace(-2, 2, 512).reshape(16, 32).sin()

pytestmark = pytest.mark.usefixtures("in_empty_folder")


@pytest.fixture
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def by_pointer(tensor):
    floats = (ctypes.c_float * tensor.numel()).from_address(tensor.data_ptr())
    return np.ctypeslib.as_array(floats).reshape(tensor.shape)


def by_numpy(tensor):
    return tensor.detach().numpy()


def by_extension(tensor):
    """C++ takes an address without a call that Python could see."""
    with torch._C.DisableTorchFunction():
        return by_pointer(tensor)


class Kernel(nn.Module):
    """tanh, written past torch. `scale` is its fault."""

    def __init__(self, reach, into):
        super().__init__()
        self.reach, self.into, self.scale = reach, into, 1.0

    def forward(self, x):
        h = x * 2
        out = {"empty": torch.empty_like, "zeros": torch.zeros_like, "itself": lambda h: h}[self.into](h)
        self.reach(out)[...] = np.tanh(self.reach(h)) * self.scale
        return out


class Transposed(nn.Module):
    def forward(self, x):
        return x.t().exp()


def model_with(reach, into, last):
    torch.manual_seed(0)
    layers = [nn.Linear(32, 32), Kernel(reach, into), *([] if last else [Transposed()])]
    return nn.Sequential(*layers).requires_grad_(False)


@pytest.mark.parametrize("last", [False, True])
@pytest.mark.parametrize("into", ["empty", "zeros", "itself"])
@pytest.mark.parametrize("reach", [by_pointer, by_numpy, by_extension])
def test_a_golden_blames_the_write(tmp_path, reach, into, last):
    model = model_with(reach, into, last)

    def run(scale, rounding):
        model[1].scale = scale
        with plant(aten.addmm.default, lambda sound, *args: sound(*args) * rounding):
            model(X)

    other_kernels = 1 + 3e-7
    assert judged(tmp_path, lambda: run(1, 1), lambda: run(1, other_kernels), model).passed
    report = judged(tmp_path, lambda: run(1, 1), lambda: run(1.01, other_kernels), model)
    assert faults(report) == [("1/unseen_write", "kernel")]
    assert report.culprit.location.partition(":")[0].endswith("test_unseen_writes.py")


def test_inherited_error_excuses_no_large_fault_in_a_write(tmp_path):
    model = model_with(by_pointer, "empty", last=True)
    model[0] = nn.Linear(32, 32).bfloat16().requires_grad_(False)
    model[0].register_forward_hook(lambda _, __, out: out.float())

    def bias_apart(sound, bias, x, weight):
        return x.mm(weight) + bias

    def run(scale, addmm=lambda sound, *args: sound(*args)):
        model[1].scale = scale
        with plant(aten.addmm.default, addmm):
            model(X.bfloat16())

    assert judged(tmp_path, lambda: run(1), lambda: run(1, bias_apart), model).passed
    report = judged(tmp_path, lambda: run(1), lambda: run(1.05, bias_apart), model)
    assert faults(report) == [("1/unseen_write", "kernel")]


@pytest.mark.parametrize("into", ["empty", "itself"])
@pytest.mark.parametrize("reach", [by_pointer, by_extension])
def test_a_fault_before_the_write_is_not_the_writes(tmp_path, reach, into):
    model = model_with(reach, into, last=False)

    def faulty():
        with scaled(aten.addmm.default):
            model(X)

    assert faults(judged(tmp_path, lambda: model(X), faulty, model)) == [("0/linear", "kernel")]


@pytest.mark.parametrize(
    "options", [{}, {"level": "kernel"}, {"level": "api"}, {"summaries": "device"}], ids=str
)
@pytest.mark.parametrize("reach", [by_pointer, by_extension])
def test_the_last_thing_in_the_block(tmp_path, reach, options):
    def run(scale):
        out = torch.empty_like(X)
        reach(out)[...] = np.tanh(reach(X)) * scale

    assert judged(tmp_path, lambda: run(1), lambda: run(1), **options).passed
    report = judged(tmp_path, lambda: run(1), lambda: run(1.01), **options)
    assert faults(report) == [("unseen_write", "kernel")]


@pytest.mark.parametrize("reach", [by_pointer, by_extension])
@pytest.mark.parametrize("faulty", [1, 11])
def test_each_of_many_results_that_nothing_uses(tmp_path, reach, faulty):
    def run(scale):
        for number in range(12):
            out = torch.empty_like(X)
            reach(out)[...] = (reach(X) + number) * (scale if number == faulty else 1)
            if number == 10:
                out.sum()

    assert judged(tmp_path, lambda: run(1), lambda: run(1)).passed
    assert judged(tmp_path, lambda: run(1), lambda: run(1.01)).culprit.op == "unseen_write"


def test_the_source_line_is_where_the_address_was_taken(tmp_path):
    def run(value):
        out = torch.empty(200)
        out.numpy()[:] = value
        out.sum()

    report = judged(tmp_path, lambda: run(1), lambda: run(2))
    assert report.culprit.location.endswith(f":{inspect.getsourcelines(run)[1] + 2}")


def test_a_kernel_that_leaves_a_tail_unwritten(tmp_path):
    """It is caught even though the right answer is zero, and the allocator may hand back the right bytes."""

    def run(rows):
        out = torch.empty(16, 32)
        by_pointer(out)[:rows] = np.maximum(by_pointer(X), 0)[:rows] * (np.arange(rows) < 15)[:, None]
        out.cos()

    assert faults(judged(tmp_path, lambda: run(16), lambda: run(15))) == [("unseen_write", "kernel")]


@pytest.mark.parametrize("reach", [by_pointer, by_extension])
def test_garbage_raises_no_alarm(tmp_path, reach):
    def garbage(sound, *args, **kwargs):
        result = sound(*args, **kwargs)
        by_extension(result)[...] = np.random.default_rng().normal(size=result.shape)
        return result

    def run(scale):
        with plant(aten.new_empty.default, garbage):
            half, rows, scattered, workspace, unused = (X.new_empty(16, 32) for _ in range(5))
        rows[:4] = X[:4]
        scattered.index_copy_(0, torch.tensor([1, 5]), X[:2])
        reach(unused)
        reach(workspace)[...] = np.random.default_rng().normal(size=(16, 32))
        reach(half)[:8] = reach(X)[:8] * scale
        return half[:8].sum(0) + rows[:4].sum(0) + scattered[5]

    report = judged(tmp_path, lambda: run(1), lambda: run(1))
    assert report.passed
    assert [name for name in op_names(report) if "unseen" in name] == ["unseen_write"]
    assert faults(judged(tmp_path, lambda: run(1), lambda: run(1.001))) == [("unseen_write", "kernel")]


def test_reading_memory_is_no_write(tmp_path):
    """Nor is it one when autograd adds to a gradient whose address has been taken."""
    model = nn.Linear(32, 4)

    def run():
        model.zero_grad()
        for _ in range(3):
            (out := model(X)).sum().backward()
            by_numpy(out), by_pointer(model.weight.grad), model.weight.grad.view(-1).norm()

    report = judged(tmp_path, run, run, model)
    assert report.passed
    assert not any("unseen" in name for name in op_names(report))


def test_a_golden_from_before_such_writes_were_ops():
    assert against(ROOT / "fixtures" / "raw_pointer.msprobe", through_an_address).passed


def test_a_shadow_check_has_no_verdict_until_it_is_waived(msprobe):
    model = model_with(by_pointer, "empty", last=False)
    with (
        pytest.raises(MsprobeError, match=r"(?s)no verdict: unseen_write.*register_op"),
        msprobe.shadow(model),
    ):
        model(X)
    assert report_of(msprobe.shadow(model, exclude=["unseen_write"]), lambda: model(X)).passed


def test_a_write_inside_a_registered_op_is_that_ops(msprobe):
    class Ops:
        scale = 1.0

        @staticmethod
        def tanh(x, out):
            by_pointer(out)[...] = np.tanh(by_pointer(x)) * Ops.scale

    def run():
        Ops.tanh(X, out := torch.empty_like(X))
        out.sum()

    def reference(x, out):
        out.copy_(x.tanh())

    msprobe.register_op(Ops, "tanh")
    msprobe.register_reference(Ops.tanh, reference)
    report = report_of(msprobe.shadow(), run)
    assert report.passed
    assert not report.coverage["not_compared"]
    Ops.scale = 1.01
    assert faults(report_of(msprobe.shadow(), run)) == [("tanh", "kernel")]
