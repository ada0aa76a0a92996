"""Shrinking, the property test of a repro, and msprobe.fuzz."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from numpy.lib.stride_tricks import as_strided
from safetensors.numpy import load_file

from fixtures.faults import KERNELS
from fixtures.small import scaled
from pytest_msprobe.repro.sample import StridePattern
from tests.support.project import blamed


@pytest.fixture
def project(project):
    return project.shrinking()


def tensors(project, report, name):
    return load_file(project.path / report["repro"] / f"{name}.safetensors")


def spoiled(change):
    """Set-up for an `exp` whose result `y`, from `x`, is changed by a statement."""
    return f"def faulty(sound, x):\n    y = sound(x)\n    {change}\n    return y\n"


@pytest.mark.parametrize("shape", [(65536,), (256, 256), (4, 16, 32, 32)], ids=str)
def test_tail_tile(project, shape):
    report = project.shadow("F.gelu(y)", setup=f"y = torch.randn{shape}", fault="KERNELS['tail_unwritten']()")
    assert tensors(project, report, "tensors")["x0"].size == 65536
    assert tensors(project, report, "small")["x0"].tolist() == [1]
    assert "from 65,536 elements to 1" in report["text"]
    project.reproduces(report, KERNELS["tail_unwritten"]())
    assert len(list((project.path / report["repro"]).glob("test_*.py"))) == 3


@pytest.mark.parametrize(
    ("change", "size"),
    [
        ("y[:, 40:] = 0", 41),
        ("y[20:, 3:] = 0", 21 * 4),
        ("y[x == x.new_tensor(0.123)] = 0", 1),
    ],
)
def test_shrinks_to_the_edge_of_the_fault(project, change, size):
    setup = spoiled(change) + "z = torch.randn(96, 200); z[70, 131] = 0.123"
    report = project.shadow("z.exp()", setup=setup, fault="plant(aten.exp.default, faulty)")
    assert size <= tensors(project, report, "small")["x0"].size <= 2 * size


def test_layout_is_kept_where_it_matters(project):
    project.configure("[tool.pytest-msprobe]\nshrink_seconds = 60")  # a busy machine needs more than 10
    fault = "KERNELS['pool_gradient_shifted']()"
    setup = "y = torch.randn(4, 16, 24, 24).to(memory_format=torch.channels_last).requires_grad_()"
    report = project.shadow("F.avg_pool2d(y, 3, 1, 1).square().sum().backward()", setup=setup, fault=fault)
    assert tensors(project, report, "small")["x0"].size <= 64
    project.reproduces(report, KERNELS["pool_gradient_shifted"]())


def test_sizes_among_the_arguments_follow(project):
    report = project.shadow("model(x)", fault="scaled(aten.native_layer_norm.default)")
    assert tensors(project, report, "small")["x0"].size <= 2


def test_the_fault_of_a_golden_check_is_shrunk_too(project):
    source = """
        def test(msprobe):
            with when_changed(KERNELS["tail_unwritten"]()), msprobe.golden():
                F.silu(torch.randn(256, 256))
    """
    report = project.blames(source, op="silu")
    assert tensors(project, report, "small")["x0"].size == 1
    project.reproduces(report, KERNELS["tail_unwritten"]())


def test_no_budget_keeps_the_original_alone(project):
    project.configure("[tool.pytest-msprobe]\nshrink_seconds = 0")
    report = project.shadow("model(x)", fault="scaled(aten.gelu.default)")
    assert len(list((project.path / report["repro"]).glob("test_*.py"))) == 1


def test_spent_budget_keeps_the_original_and_the_search(project):
    project.configure("[tool.pytest-msprobe]\nshrink_seconds = 1e-9")
    report = project.shadow("model(x)", fault="KERNELS['tail_unwritten']()")
    assert not list((project.path / report["repro"]).glob("*small*"))
    project.reproduces(report, KERNELS["tail_unwritten"]())


def fuzzing(project, call, setup="", fault="nullcontext()"):
    body = "".join(f"    {line}\n" for line in setup.splitlines())
    return project.write(f"def test(msprobe):\n{body}    with {fault}:\n        msprobe.fuzz({call})")


@pytest.mark.parametrize(
    "change",
    [
        "y.view(-1)[y.numel() // 16 * 16 :] *= y.numel() < 16",
        "y *= x.is_contiguous()",
        "y *= not x.storage_offset()",
        "y[x > 10] = 0",
    ],
)
def test_fuzz_finds_what_the_example_hides(project, change):
    setup = spoiled(change.replace("y.view(-1)", "y.as_strided([y.numel()], [1])"))
    report = fuzzing(
        project, "torch.exp, torch.randn(4, 16)", setup, "plant(aten.exp.default, faulty)"
    ).check()
    assert blamed(report) == [("exp", "forward")]
    assert report["coverage"]["calls"] > 1
    assert tensors(project, report, "small")["x0"].size <= 40


@pytest.mark.parametrize(
    "call",
    [
        "F.layer_norm, torch.randn(4, 16, requires_grad=True), [16], kwargs={'eps': 1e-3}",
        "F.layer_norm, torch.tensor([[1.0, 2.0]]), [2], torch.tensor([1.0, 2.0]), torch.tensor([1.0, 2.0])",
        "torch.matmul, torch.randn(3, 5).bfloat16(), torch.randn(5, 7).bfloat16().requires_grad_()",
        "F.embedding, torch.tensor([3, 9, 0]), torch.randn(10, 4, requires_grad=True)",
        "torch.Tensor.mul_, torch.randn(5, requires_grad=True), torch.randn(5)",
        "torch.ops.aten.cumsum.default, torch.randn(4, 6), 1",
    ],
)
def test_fuzz_passes_sound_ops(project, call):
    report = fuzzing(project, call).check()
    assert report["passed"]
    assert report["coverage"]["compared"] > 30


def test_fuzz_backward(project):
    call = "torch.tanh, torch.randn(3, 8, requires_grad=True)"
    report = fuzzing(project, call, fault="KERNELS['tanh_gradient_linear']()").check()
    assert blamed(report) == [("tanh", "backward")]
    project.reproduces(report, KERNELS["tanh_gradient_linear"]())


def test_fuzz_own_function_against_its_reference(project):
    project.pytester.makepyfile(
        tiled_sums="""
        def tiled_sum(x):
            return x[..., : x.shape[-1] // 4 * 4].sum(-1)

        def plain_sum(x):
            return x.sum(-1)
        """
    )
    project.pytester.syspathinsert()
    call = "tiled_sums.tiled_sum, torch.randn(2, 8), reference=tiled_sums.plain_sum"
    report = fuzzing(project, call, "import tiled_sums").check()
    assert blamed(report) == [("tiled_sum", "forward")]
    project.run(report["repro"]).assert_outcomes(failed=3)
    project.pytester.makepyfile(tiled_sums="tiled_sum = plain_sum = lambda x: x.sum(-1)")
    project.run(report["repro"], separately=True).assert_outcomes(passed=3)


def test_own_op_without_a_reference_gets_no_property_test(project):
    """Once the kernel is right, a search might have nothing to compare such an op with."""
    project.pytester.makepyfile(
        own_exp="""
        import torch

        @torch.library.custom_op("own_exp::grow", mutates_args=())
        def grow(x: torch.Tensor) -> torch.Tensor:
            return x.exp()
        """
    )
    project.pytester.syspathinsert()
    report = project.shadow(
        "own_exp.grow(x.detach())", setup="import own_exp", fault="scaled(aten.exp.default)"
    )
    assert blamed(report) == [("grow", "forward")]
    files = sorted((project.path / report["repro"]).glob("*.py"))
    assert [file.stem.endswith("_small") for file in files] == [False, True]
    project.reproduces(report, scaled(torch.ops.aten.exp.default))


def test_fuzz_leaves_its_example_alone(msprobe):
    x = torch.ones(3, 4)
    assert msprobe.fuzz(torch.Tensor.exp_, x, examples=5).compared > 1
    assert x.eq(1).all()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        ("torch.ones(2), torch.exp", "*takes the op first*"),
        ("nn.GELU(), torch.ones(2)", "*Check a module with msprobe.shadow*"),
        ("torch.exp, torch.ones(2), examples=0", "*examples= takes a whole number*"),
        ("torch.exp, torch.ones(2), reference=lambda: 0", "*was compared: its reference raised TypeError*"),
    ],
)
def test_fuzz_mistakes(project, call, message):
    fuzzing(project, call).error(message)


@given(st.data(), st.lists(st.integers(2, 4), max_size=4))
def test_an_arrangement_survives_being_stored(data, shape):
    axes = range(len(shape))
    gaps = data.draw(st.frozensets(st.sampled_from(axes))) if shape else frozenset()
    arrangement = StridePattern(
        tuple(data.draw(st.permutations(axes))), gaps, offset=data.draw(st.integers(0, 9))
    )
    values = np.random.default_rng(0).random(shape)
    memory, stride = arrangement.store(values)
    assert np.array_equal(as_strided(memory[arrangement.offset :], shape, [8 * n for n in stride]), values)
    assert StridePattern.of(tuple(shape), stride, arrangement.offset) == arrangement
