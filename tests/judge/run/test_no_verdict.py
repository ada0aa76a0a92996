"""An op that computes part of a result, and that nothing judges, leaves the check without a verdict."""

from contextlib import suppress

import pytest
import torch
from torch import nn

from fixtures.faults import aten, plant
from pytest_msprobe import MsprobeError, NumericalMismatch
from tests.check.test_ranks import spawned, verdict


@pytest.fixture(scope="module")
def vendor():
    """An op that is 10% off in every dtype, as a vendor's kernel can be."""
    with torch.library._scoped_library("vendor_of_gaps", "DEF") as library:
        library.define("double(Tensor x) -> Tensor")
        library.impl("double", lambda x: x * 2.2, "CPU")
        torch.library.register_autograd("vendor_of_gaps::double", lambda _, grad: grad * 2, lib=library)
        torch.library.register_fake("vendor_of_gaps::double", torch.empty_like, lib=library)
        yield torch.ops.vendor_of_gaps.double


class Model(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.layer, self.inner = nn.Linear(8, 8), inner

    def forward(self, x):
        return self.inner(self, self.layer(x))


def test_the_failure_says_which_op_and_what_to_do(project):
    project.write("""
        library = torch.library.Library("vendor_of_a_project", "FRAGMENT")
        if not hasattr(torch.ops.vendor_of_a_project, "twice"):
            library.define("twice(Tensor x) -> Tensor")
            library.impl("twice", lambda x: x * 2.2, "CPU")

        class Twice(nn.Module):
            def forward(self, x):
                return torch.ops.vendor_of_a_project.twice(x)

        def test(msprobe):
            model = nn.Sequential(nn.Tanh(), Twice())
            with msprobe.shadow(model):
                model(torch.randn(4, 8))
    """)
    report = project.check()
    assert not report["passed"]
    assert report["culprit"] is None
    assert [(one["name"], one["calls"]) for one in report["unverified"]] == [("1/twice", 1)]
    lines = [line.partition("E ")[2].strip() for line in report["text"].splitlines() if line.startswith("E ")]
    assert lines[0].endswith("The check has no verdict: twice (forward) was neither verified nor compared.")
    assert {"module       1 (Twice)", 'msprobe.register_reference("twice", reference)'} < set(lines)
    assert any(line.startswith("source       test_model.py:") for line in lines)
    assert "has no verdict" in (project.path / "out/report.html").read_text()
    project.configure("\n".join(lines[lines.index("[[tool.pytest-msprobe.tolerance]]") :]))
    assert project.check()["passed"]


@pytest.mark.parametrize(
    "waiver", [{"exclude": ["double"]}, {"tolerance": {"op": "double", "phase": "forward", "ignore": True}}]
)
def test_a_waiver_covers_the_backward_too(msprobe, vendor, waiver):
    with msprobe.shadow(**waiver) as check:
        vendor(torch.randn(4, 8, requires_grad=True).tanh()).sum().backward()
    assert check.report.passed


def test_a_reference_gives_a_verdict(msprobe, vendor):
    msprobe.register_reference("double", lambda x: x * 2)
    with pytest.raises(NumericalMismatch, match="double"), msprobe.shadow():
        vendor(torch.randn(4, 8))


def test_a_fault_comes_first(msprobe, vendor):
    fault = plant(aten.tanh.default, lambda sound, x: sound(x) * 1.1)
    with pytest.raises(NumericalMismatch, match="not compared: double") as failure, fault, msprobe.shadow():
        vendor(torch.randn(4, 8)).tanh()
    assert failure.value.report.culprit.op == "tanh"


def test_fuzzing_needs_a_reference(msprobe, vendor):
    with pytest.raises(MsprobeError, match="no verdict: double"):
        msprobe.fuzz(vendor, torch.randn(4, 8), examples=2)


def test_a_comparison_has_the_other_side(msprobe, vendor):
    model = Model(lambda _, x: vendor(x))
    assert msprobe.compare(model, torch.randn(4, 8), target="bfloat16").passed


@pytest.mark.parametrize(
    ("use", "counts"),
    [
        (lambda model, x, y: x, False),
        (lambda model, x, y: (y.t().sum(), x)[1], False),
        (lambda model, x, y: x + y.view(-1).sum(), True),
        (lambda model, x, y: x * y.sum().item(), True),
        (lambda model, x, y: (setattr(model, "kept", y.exp()[0]), x)[1], True),
        (lambda model, x, y: (x[0].copy_(y[0]), x)[1], True),
    ],
    ids=["dropped", "dropped later", "returned", "read by python", "kept", "written"],
)
def test_only_ops_on_the_way_to_a_result_count(msprobe, vendor, use, counts):
    model = Model(lambda model, x: use(model, x, vendor(x)))
    with suppress(MsprobeError), msprobe.shadow(model) as check:
        for _ in range(3):
            model(torch.randn(4, 8))
    assert [one["op"] for one in check.report.unverified] == (["double"] if counts else [])
    assert check.report.passed != counts


def in_torch(x, vendor):
    return torch.empty_like(x).copy_(x * 2)


def by_a_vendor(x, vendor):
    return vendor(x)


def through_a_pointer(x, vendor):
    out = torch.empty_like(x)
    out.numpy()[:] = x.detach().numpy() * 2.2
    return out


@pytest.mark.parametrize("body", [in_torch, by_a_vendor, through_a_pointer])
def test_a_function_is_verified_as_far_as_it_is_written_in_torch(msprobe, vendor, body):
    class Double(torch.autograd.Function):
        forward = staticmethod(lambda _, x: x * 2)
        backward = staticmethod(lambda _, grad: body(grad, vendor))

    with suppress(MsprobeError), msprobe.shadow() as check:
        Double.apply(torch.randn(4, 8, requires_grad=True)).tanh().sum().backward()
    expected = [] if body is in_torch else ["Double.backward"]
    assert [one["name"] for one in check.report.unverified] == expected


def scaled_steps():
    layer = nn.Linear(8, 8)
    optimizer = torch.optim.SGD(layer.parameters(), 0.1)
    scaler = torch.amp.GradScaler("cpu", growth_interval=2)
    for size in (1.0, 1.0, torch.inf, 1.0):
        scaler.scale(layer(torch.ones(4, 8)).sum() * size).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()


def replaced_infinities():
    x = torch.tensor([1.0, torch.nan, torch.inf, -torch.inf], requires_grad=True)
    x.nan_to_num().sum().backward()
    x.detach().half().nan_to_num_(2.0, neginf=-3.0)


def grouped_products():
    if not torch._C._dispatch_has_kernel_for_dispatch_key("aten::_grouped_mm", "CompositeExplicitAutograd"):
        pytest.skip("this torch has no grouped product for the CPU")
    ends = torch.tensor([4, 4, 16], dtype=torch.int32)
    matrix, stack = torch.randn(16, 16, requires_grad=True), torch.randn(3, 16, 16, requires_grad=True)
    for operands in ((matrix, stack, ends), (stack, matrix, ends), (matrix, matrix, ends), (stack, stack)):
        torch._grouped_mm(*operands).square().sum().backward()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("program", "kernel"),
    [
        (scaled_steps, "_amp_update_scale_"),
        (replaced_infinities, "nan_to_num"),
        (grouped_products, "_grouped_mm"),
    ],
)
def test_common_ops_without_a_float64_form_are_verified(msprobe, program, kernel):
    with msprobe.shadow() as check:
        program()
    assert check.report.coverage["not_compared"] == []
    fault = plant(
        getattr(aten, kernel).default, lambda sound, *args, **kwargs: sound(*args, **kwargs).mul_(0.9)
    )
    with pytest.raises(NumericalMismatch) as failure, fault, msprobe.shadow():
        program()
    assert failure.value.report.culprit.op == kernel


@pytest.mark.parametrize("opaque", [False, True])
def test_the_eager_form_verifies_compiled_code_but_for_opaque_ops(msprobe, vendor, opaque):
    model = Model(lambda _, x: vendor(x) if opaque else x.tanh())
    with suppress(MsprobeError), msprobe.shadow(model) as check:
        torch.compile(model, backend="eager")(torch.randn(4, 8)).sum().backward()
    assert check.report.passed != opaque
    assert all("it calls double" in one["reason"] for one in check.report.unverified)


def test_a_golden_has_no_verdict_on_what_it_cannot_read(project):
    project.write("""
        def packed(x):
            return (x * 2).to(torch.uint8).view(torch.bits8)

        def test(msprobe):
            msprobe.register_op(sys.modules[__name__], "packed")
            with msprobe.golden():
                packed(torch.rand(4, 8).exp())

        import sys
    """).record()
    report = project.check()
    assert [(one["op"], one["reason"]) for one in report["unverified"]] == [
        ("packed", "its result cannot be read")
    ]
    assert not report["passed"]


def test_all_ranks_hear_of_an_unverified_op(project):
    """All else, under DDP and autocast and with gradients that add up, is verified."""
    body = """
        model = nn.parallel.DistributedDataParallel(MLP(), gradient_as_bucket_view=True)
        with msprobe.shadow(model):
            for _ in range(2):
                with torch.autocast("cpu", torch.bfloat16):
                    (model(torch.randn(4, 32)).sum() + model.module(torch.randn(4, 32)).sum()).backward()
            if torch.distributed.get_rank() == 1:
                torch.vmap(torch.sum)(torch.ones(3, 2))
    """
    report = verdict(spawned(project, body))
    assert report["culprit"] is None
    assert [one["op"] for one in report["unverified"]] == ["sum"]
    assert "The check has no verdict: sum (forward)" in report["text"]
    assert "rank         1 of 2" in report["text"]
