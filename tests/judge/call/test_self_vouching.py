"""No op passes by its own word: not by its name, its own mask, or a limit that its own kernel sets."""

import ctypes
import itertools
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from fixtures.faults import aten, plant
from pytest_msprobe import MsprobeError
from tests.judge.call.kernel_cases import hidden
from tests.support.in_process import faults, report_of


@pytest.fixture(autouse=True)
def in_a_folder_of_its_own(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("pytest_msprobe.tools.compiled.follow_up._name_node", lambda *_, **__: None)
    torch.manual_seed(0)


@pytest.mark.slow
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


def doubled_by_address(x):
    """A float32 kernel, as an extension has them."""
    out, pointer = torch.empty_like(x), ctypes.POINTER(ctypes.c_float)
    source, target = (
        np.ctypeslib.as_array(ctypes.cast(t.data_ptr(), pointer), (t.numel(),)) for t in (x, out)
    )
    target[:] = 2 * source
    return out


def custom_op(name, kernel):
    op = torch.library.custom_op(f"vouching::{name}", kernel, mutates_args=(), schema="(Tensor x) -> Tensor")
    op.register_fake(torch.empty_like)
    return op


def has_no_verdict(check, step, name):
    with pytest.raises(MsprobeError, match=f"(?s)has no verdict.*{name}"), check:
        step()


@pytest.mark.parametrize("name", ["permute", "shuffle", "dropout"])
def test_a_users_op_needs_a_verdict_whatever_its_name(msprobe, name):
    x, library = torch.randn(8, 8), SimpleNamespace(**{name: doubled_by_address})
    op = custom_op(name, lambda x: x * 2)
    has_no_verdict(msprobe.shadow(name="dispatched"), lambda: op(x).sum(), name)
    msprobe.register_op(library, name)
    has_no_verdict(msprobe.shadow(), lambda: getattr(library, name)(x).sum(), name)


def test_a_users_op_does_not_get_the_built_in_reference_of_its_name(msprobe):
    x, library = torch.randn(8, 8), SimpleNamespace(fast_gelu=lambda x: F.gelu(x, approximate="tanh"))
    msprobe.register_op(library, "fast_gelu")
    assert report_of(msprobe.shadow(), lambda: library.fast_gelu(x)).passed


def test_an_overridable_function_is_not_taken_for_torchs(msprobe):
    @torch.overrides.wrap_torch_function(lambda x: (x,))
    def transpose(x):
        return doubled_by_address(x)

    has_no_verdict(msprobe.shadow(), lambda: transpose(torch.randn(8, 8)).sum(), "by address")


@pytest.mark.parametrize("way", ["alone", "function", "compiled"])
def test_a_custom_op_that_takes_addresses_is_not_given_float64(msprobe, way):
    x, op = torch.randn(8, 8), custom_op(f"double_{way}", doubled_by_address)

    class Doubling(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return op(x)

    calls = {"alone": op, "function": Doubling.apply}
    call = calls.get(way) or torch.compile(lambda x: op(x) + 1, backend="aot_eager")
    has_no_verdict(msprobe.shadow(), lambda: call(x).sum(), "")


@pytest.mark.parametrize(("factor", "blamed"), [(2, []), (3, [("by_address", "kernel")])])
def test_a_custom_op_that_takes_addresses_is_judged_by_its_reference(msprobe, factor, blamed):
    op = custom_op("by_address", doubled_by_address)
    msprobe.register_reference(op, lambda x: factor * x)
    report = report_of(msprobe.shadow(), lambda: op(torch.randn(8, 8)))
    assert (faults(report), report.passed) == (blamed, not blamed)


def without_rows(rows):
    def kernel(sound, x, other):
        result = sound(x, other)
        result[rows] = 0
        return result

    return kernel


@pytest.mark.parametrize(
    ("name", "op", "kernel"),
    [
        ("dropout", aten.mul.Tensor, without_rows(slice(None))),
        ("dropout", aten.mul.Tensor, without_rows((5, 7))),
        ("dropout", aten.mul.Tensor, without_rows((..., -1))),
        ("dropout", aten.bernoulli_.float, lambda sound, x, p, **rest: sound(x, p - 0.02, **rest)),
        ("dropout1d", aten.mul.Tensor, without_rows(slice(32, None))),
        ("dropout1d", aten.mul.Tensor, without_rows((0, ..., -1))),
    ],
)
def test_a_mask_that_does_not_fit_its_rate_fails(msprobe, name, op, kernel):
    x = torch.randn(64, 16, 64)
    with plant(op, hidden(kernel)):
        assert faults(report_of(msprobe.shadow(), lambda: getattr(F, name)(x, 0.1))) == [(name, "kernel")]


@pytest.mark.filterwarnings("ignore:dropout")
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_sound_masks_pass(msprobe, dtype):
    shapes = {
        F.dropout: [(), (1,), (0, 3), (4096, 2), (8, 8, 256)],
        torch.feature_dropout: [(4, 4, 256)],
        F.dropout1d: [(8, 256), (4, 4, 256)],
        F.dropout2d: [(8, 256), (4, 4, 256), (2, 4, 16, 16)],
        F.dropout3d: [(4, 64, 4, 4), (2, 4, 4, 8, 8)],
    }
    with msprobe.shadow() as check:
        for function, rate in itertools.product(shapes, (1e-3, 0.5, 0.999)):
            for shape in shapes[function]:
                function(torch.randn(shape, dtype=dtype), rate, True)
        F.dropout(torch.nested.nested_tensor([torch.randn(2, 99), torch.randn(70, 99)], layout=torch.jagged))
        F.dropout(torch.nested.nested_tensor([torch.randn(2, 99), torch.randn(70, 99)]))
        torch.zeros(3, device="meta")  # as the first jagged tensor of a process does
    assert check.report.passed
