"""The check of an op on its own inputs, which a golden and a shadow share."""

import pytest
import torch
import torch.nn.functional as F

from fixtures.faults import aten
from fixtures.small import scaled
from pytest_msprobe.frameworks.torch.replay.plain import forms
from tests.judge.call.kernel_cases import CASES, FAULTS, HALF, randn

EVERY_CASE = """
    from pytest_msprobe import NumericalMismatch
    from tests.judge.call.kernel_cases import CASES

    @pytest.mark.parametrize("name", CASES)
    def test(msprobe, name):
        case = CASES[name]
        step = case.program()
        expected = pytest.raises(NumericalMismatch) if CHANGED and case.blamed else nullcontext()
        with expected as caught, when_changed(case.planted()), msprobe.{}():
            step()
        if caught:
            assert caught.value.report.culprit.name == case.blamed
            assert caught.value.report.culprit.cause == "kernel"
            assert case.says in str(caught.value)
            assert caught.value.report.repro
"""
ONE_CASE = """
    from tests.judge.call.kernel_cases import CASES, LONG_SUMS, SHARED

    def test(msprobe):
        case = {}
        step = case.program()
        with when_changed(case.planted()), msprobe.golden():
            step()
"""


@pytest.mark.parametrize("check", ["golden", "shadow"])
def test_faults_down_to_rounding_and_sound_kernels(project, check):
    project.write(EVERY_CASE.format(check))
    if check == "golden":
        project.record().assert_outcomes(passed=len(CASES))
    project.run(changed=True).assert_outcomes(passed=len(CASES))


@pytest.mark.parametrize(
    "name", ["offset below rounding", "six bits, within a sum's own error", "beside outliers"]
)
def test_the_repro_makes_the_test_that_failed(project, name):
    project.write(ONE_CASE.format(f"CASES[{name!r}]")).record()
    project.reproduces(project.check(changed=True), FAULTS[name].planted())


def test_a_run_that_is_better_than_its_golden_passes(project):
    project.write(ONE_CASE.format("LONG_SUMS"))
    project.record(changed=True)
    assert "mm (forward): this run is right in float64, and the golden is not" in project.passes()["notes"]


def test_a_golden_sees_a_fault_in_a_product_that_float64_shares(project):
    project.blames(ONE_CASE.format("SHARED"), op="mm", cause="kernel")


def test_a_changed_function_does_not_confirm_itself(project):
    source = """
        class Product(torch.autograd.Function):
            @staticmethod
            def forward(ctx, a, b):
                return a @ b * (1.04 if CHANGED else 1.0)

        def test(msprobe):
            a, b = torch.randn(2, 256, 256).bfloat16()
            with msprobe.golden():
                Product.apply(a, b)
    """
    project.blames(source, op="Product", cause="kernel")


def test_a_fault_that_the_golden_has_too_is_not_blamed(project):
    project.passes("""
        def test(msprobe):
            x = torch.randn(64, 64)
            other_bits = when_changed(scaled(aten.exp.default, 1 + 2e-7))
            with scaled(aten.tanh.default), other_bits, msprobe.golden():
                (40 * x.div(4).exp()).sin().tanh()
    """)
    assert project.check(changed=True)["passed"]


@pytest.mark.parametrize("used", [True, False], ids=["it reaches a result", "nothing uses it"])
def test_a_wrong_op_with_no_partner(project, used):
    project.write(f"""
        class Scaled(nn.Module):
            def forward(self, x):
                if not CHANGED:
                    return x / (1 + x.square()).sqrt()
                scaled = x * (1 + x.square()).rsqrt()
                return scaled if {used} else x / (1 + x.square()).sqrt()

        def test(msprobe):
            model, x = Scaled(), torch.randn(64, 64).bfloat16()
            wrong = lambda sound, x: (sound(x.double()) * 1.004).to(x.dtype)
            with plant(aten.rsqrt.default, wrong), msprobe.golden(model):
                model(x)
    """).record()
    culprit = project.check(changed=True)["culprit"]
    assert (culprit and (culprit["op"], culprit["cause"])) == (("rsqrt", "kernel") if used else None)


@pytest.mark.parametrize("dtype", [torch.float32, HALF], ids=str)
def test_an_ill_conditioned_input_is_no_fault(msprobe, dtype):
    with msprobe.shadow():
        for rows in (1, 1, 2, 3) * 4:
            x = (torch.randn(rows, 1) * 5 + torch.randn(rows, 2) / 30).to(dtype).requires_grad_()
            F.layer_norm(x, [2]).backward(torch.randn(rows, 2).to(dtype))


def test_every_file_of_a_repro_passes_once_the_kernel_is_right(project):
    fault = "scaled(aten.native_layer_norm.default, 1.001)"
    report = project.shrinking().shadow("F.layer_norm(x[:, :2], [2])", fault=fault)
    assert len(list((project.path / report["repro"]).glob("*.py"))) == 3
    project.reproduces(report, scaled(aten.native_layer_norm.default, 1.001))


def with_gradient(result):
    result.backward(torch.rand_like(result))


def channels_last(*shape):
    return torch.randn(shape).add(3).to(memory_format=torch.channels_last).requires_grad_()


ROWS = torch.arange(512) % 3
STOCK_KERNELS = {
    "layer_norm_backward": lambda: with_gradient(F.layer_norm(randn(512, 8), [8], randn(8, grad=True))),
    "batch_norm": lambda: F.batch_norm(channels_last(16, 2, 64, 64) + 30, None, None, training=True),
    "batch_norm in bfloat16": lambda: [
        torch.nn.BatchNorm2d(channels).bfloat16()(randn(8, channels, 8, 8) + 1) for channels in (1, 3, 64) * 3
    ],
    "the tail of gelu": lambda: [F.gelu(torch.tensor([x], dtype=HALF)) for x in (-5.09375, -4.5, -5.5)],
    "a sparse maximum": lambda: with_gradient(
        torch.sparse.mm(randn(9, 9).relu().to_sparse_csr().requires_grad_(), randn(9, 5, grad=True), "amax")
    ),
    "attention whose first row cancels": lambda: F.scaled_dot_product_attention(
        *(torch.randn(2, 2, 32, 64).mul(size).requires_grad_() for size in (0.1, 30, 30)), is_causal=True
    ).backward(torch.randn(2, 2, 32, 64) * torch.tensor([1e4] + [1.0] * 31)[:, None]),
    "products": lambda: [with_gradient(randn(3, 5, grad=True).prod(1)) for _ in range(20)],
    "huber_loss": lambda: F.huber_loss(randn(999) * 5, randn(999) * 5, reduction="none", delta=7.3),
    "small losses": lambda: [F.cross_entropy(randn(32, 10), ROWS[:32]) for _ in range(40)],
    "vector_norm": lambda: torch.ones(1 << 20).div(3).norm(),
    "log_softmax": lambda: randn(64, 200).log_softmax(-1).mul(0) + (randn(64, 2) * 6).log_softmax(-1)[:, :1],
    "mean_loss": lambda: [F.nll_loss(-randn(200, 3).abs(), ROWS[:200]) for _ in range(12)],
    "ctc_loss": lambda: F.ctc_loss(
        torch.randn(50, 16, 20).log_softmax(2).requires_grad_(),
        torch.randint(1, 20, (16, 30)),
        [50] * 16,
        [20] * 16,
    ).backward(),
    "rounded_quotient": lambda: torch.div(randn(4096) * 40, randn(4096), rounding_mode="trunc"),
    "even_steps": lambda: (torch.arange(10000, dtype=HALF), torch.linspace(-2, 50, 50, dtype=HALF)),
    "average_pool": lambda: F.adaptive_avg_pool3d(randn(2, 8, 8, 8, 8), 3),
    "embedding_backward": lambda: with_gradient(F.embedding(ROWS, randn(3, 16, grad=True))),
    "indexed_add": lambda: (
        randn(3, 16).index_add(0, ROWS, randn(512, 16)),
        randn(3, 16).index_put_((ROWS,), randn(512, 16), accumulate=True),
        randn(3).scatter_add(0, ROWS, randn(512)),
    ),
    "resampling": lambda: with_gradient(
        F.interpolate(randn(2, 3, 9, 9, grad=True), (40, 50), mode="bicubic")
    ),
    "spreading": lambda: with_gradient(F.avg_pool2d(randn(2, 3, 16, 16, grad=True), 7, 1)),
    "attention_backward": lambda: with_gradient(
        F.scaled_dot_product_attention(*(3 * randn(2, 2, 48, 16, grad=True) for _ in "qkv"), is_causal=True)
    ),
}


@pytest.mark.parametrize("program", STOCK_KERNELS.values(), ids=STOCK_KERNELS)
def test_stock_kernels_that_round_on_the_way(msprobe, monkeypatch, program):
    """A plain form that raised would give way to a looser limit, and so must not go unnoticed."""
    raised = []

    def watched(form):
        def run(call):
            try:
                return form(call)
            except Exception as error:
                raised.append(error)
                raise

        return run

    monkeypatch.setattr(forms, "FORMS", [(name, watched(form)) for name, form in forms.FORMS])
    with msprobe.shadow():
        program()
    assert not raised
