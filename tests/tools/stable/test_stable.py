"""The stability check, on torch."""

import itertools
import random
import textwrap

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from fixtures import originals
from fixtures.faults import KERNELS, aten, plant
from fixtures.small import MLP, same_bits
from pytest_msprobe import MsprobeError, NumericalMismatch
from tests.support.project import blamed

EVERY_WAY = ["repeat", "precision", "cpu", "noise", "bit", "swap"]
TRAINING = """
from fixtures import originals
from tests.tools.stable.test_stable import train, unsteady

def one_pass(x, axes):
    return (x * x).mean(axes, keepdim=True) - x.mean(axes, keepdim=True) ** 2

class Variance(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return one_pass(x.float(), -1)

@torch.library.custom_op("stable::variance", mutates_args=())
def variance(x: torch.Tensor) -> torch.Tensor:
    return one_pass(x.float(), -1)

class Norm(nn.Module):
    def __init__(self, axes, mean):
        super().__init__()
        self.axes, self.mean = axes, mean

    def forward(self, x):
        x = x + self.mean
        return (x - x.mean(self.axes, keepdim=True)) * (one_pass(x, self.axes).abs() + 0.01).rsqrt()
"""


def train(model, dtype=torch.float32, steps=1):
    words = isinstance(model, originals.Transformer)
    optimizer = torch.optim.AdamW(model.to(dtype).parameters(), foreach=True)
    for _ in range(steps):
        batch = torch.randint(100, (2, 8)) if words else torch.randn(4, 3, 16, 16).to(dtype)
        logits = model(batch).flatten(0, -2)
        optimizer.zero_grad()
        F.cross_entropy(logits, torch.randint(10, (len(logits),))).backward()
        optimizer.step()


def unsteady(op):
    """Every other call is off in the last bit of one element, as when threads add in another order."""
    calls = itertools.count()

    def faulty(sound, *args, **kwargs):
        result = sound(*args, **kwargs)
        result.view(-1)[:1].view(torch.int32).add_(next(calls) % 2)
        return result

    return plant(op, faulty, dtypes=[torch.float32])


def one_pass_kernel():
    def faulty(sound, x, shape, weight, bias, eps):
        mean = x.mean(-1, keepdim=True)
        scale = ((x * x).mean(-1, keepdim=True) - mean * mean + eps).rsqrt()
        return (x - mean) * scale * weight + bias, mean, scale

    return plant(aten.native_layer_norm.default, faulty)


def check(project, body, setup="model = None", options="", fault="nullcontext()"):
    lines = [*textwrap.dedent(setup).splitlines(), f"with {fault}, msprobe.stable(model, {options}):"]
    lines += [f"    {line}" for line in textwrap.dedent(body).splitlines()]
    return project.write(
        TRAINING + "\ndef test(msprobe):\n" + textwrap.indent("\n".join(lines), "    ")
    ).check()


def culprit(report):
    return tuple(report["culprit"][key] for key in ("op", "phase", "module", "cause"))


@pytest.mark.parametrize(
    ("model", "path", "norm", "dtype"),
    [
        ("Transformer", "blocks.1.norm2", "Norm(-1, 300)", "float32"),
        ("ConvNet", "down.norm", "Norm((0, 2, 3), 10)", "bfloat16"),
    ],
)
def test_a_variance_by_hand(project, model, path, norm, dtype):
    setup = f"model = originals.{model}()\nmodel.set_submodule({path!r}, {norm})"
    report = check(project, f"train(model, torch.{dtype})", setup)
    assert culprit(report) == ("sub", "forward", path, "unstable")
    assert not report["other_faults"]
    assert "its terms cancel and leave the rounding of mean, mul, pow" in report["text"]
    project.run(report["repro"]).assert_outcomes(failed=1)


@pytest.mark.parametrize(
    ("formula", "op"),
    [
        ("one_pass((x + 30).half(), -1)", "sub"),
        ("one_pass((x + 1000).bfloat16(), -1)", "sub"),  # both terms have the same bits
        ("y = x + 1000; y.square().mean(1)[:, None].sub_(y.mean(1).unsqueeze(1).square())", "sub_"),
        ("ys = (x + 1000).unbind(); sum(y * y for y in ys) / 16 - (sum(ys) / 16) ** 2", "sub"),
        ("y = x + 1000; m = y.mean(1); (y * y).mean(1).addcmul(m, m, value=-1)", "addcmul"),
        ("(x * 1e-6).exp() - 1", "sub"),
        ("Variance.apply(x + 1000)", "Variance"),
        ("variance(x + 1000)", "variance"),
    ],
)
def test_formulas_that_cancel(project, formula, op):
    report = check(project, formula, "model, x = None, torch.randn(16, 64)")
    assert blamed(report) == [(op, "forward")]
    assert report["repro"]


def picked(x):
    sums, squares = (torch.cat([x.sum(0), (x * x).sum(0)]) / len(x)).chunk(2)
    return squares - sums * sums


def one_flat_row(x):
    x = torch.cat([x, x[:1] * 1e-3 + 1])
    return ((x * x).mean(1) - x.mean(1) ** 2 + 1e-6).rsqrt()


@pytest.mark.parametrize(
    ("formula", "op"),
    [
        (lambda x: picked(x + 1000), "sub"),
        (one_flat_row, "sub"),
        (lambda x: ((x + 1e-5).exp() - x.exp()) / 1e-5, "sub"),
        (lambda x: (1 - (x + 12).sigmoid()).clamp(min=1e-9).log(), "rsub"),
    ],
)
def test_cancellation_that_is_packed_or_shows_later(msprobe, formula, op):
    with pytest.raises(NumericalMismatch) as failure, msprobe.stable():
        formula(torch.randn(16, 64))
    assert failure.value.report.culprit.op == op
    assert failure.value.report.repro


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_a_loss_near_zero(msprobe, dtype):
    x, labels = torch.randn(16, 64).to(dtype), torch.arange(16)
    logits = (x + 12 * torch.eye(16, 64, dtype=dtype)).requires_grad_()
    with msprobe.stable():
        (logits.logsumexp(-1) - logits.diagonal()).sum() / 16
        (1 - F.cosine_similarity(x, x + x.flip(0) / 100)).mean()
        for reduction in ("mean", "sum"):
            F.cross_entropy(logits, labels, reduction=reduction).backward()


def test_a_wrong_gradient_of_a_loss_is_not_near_zero(msprobe):
    """Each element is tiny, as there are many rows."""
    logits = torch.randn(256, 16).bfloat16().requires_grad_()
    fault = plant(aten._log_softmax_backward_data.default, lambda sound, *args: sound(*args) * 1.2)
    with pytest.raises(NumericalMismatch), fault, msprobe.stable():
        F.cross_entropy(logits, torch.randint(16, (256,))).backward()


def test_a_loss_scaler_may_overflow(msprobe):
    model, x = torch.nn.Sequential(torch.nn.Linear(8, 4)), torch.randn(16, 8)

    def backward(scale):
        with torch.autocast("cpu", torch.float16):
            scale(model(x).float().sum()).backward()

    with msprobe.stable(model, modules="0"):
        backward(torch.amp.GradScaler("cpu", 2.0**15).scale)
    with pytest.raises(NumericalMismatch, match="leaves the range"), msprobe.stable(model, name="unscaled"):
        backward(lambda loss: loss * 2.0**15)


def test_the_suggested_rule_accepts_it(project):
    text = check(project, "one_pass(torch.randn(16, 64) + 300, -1)")["text"]
    project.configure("\n".join(text.split("pyproject.toml:\n")[1].replace("E ", "").splitlines()[:4]))
    project.passes()


def test_a_variance_inside_a_kernel(project):
    setup = "from tests.tools.stable.test_stable import one_pass_kernel\nmodel = originals.Transformer()\n"
    report = check(
        project, "train(model)", f"{setup}model.positions.data += 300", "phase='forward'", "one_pass_kernel()"
    )
    assert culprit(report) == ("layer_norm", "forward", "blocks.0.norm1", "unstable")
    project.reproduces(report, one_pass_kernel())


@pytest.mark.parametrize(
    ("kernel", "phase", "options"),
    [("gelu", "forward", "modules='blocks.1'"), ("gelu_backward", "backward", "perturb='no_change'")],
)
def test_a_nondeterministic_kernel(project, kernel, phase, options):
    fault = f"unsteady(aten.{kernel}.default)"
    report = check(project, "train(model)", "model = originals.Transformer()", options, fault)
    assert blamed(report) == [("gelu", phase)]
    assert report["culprit"]["cause"] == "nondeterministic"
    project.reproduces(report, unsteady(getattr(aten, kernel).default))


def test_a_half_accumulator_in_training(project):
    setup, fault = (
        "model = originals.Transformer()\nmodel.norm = Norm(-1, 0)",
        "KERNELS['half_accumulator']()",
    )
    report = check(project, "train(model)", setup, "modules='norm'", fault)
    assert culprit(report) == ("mean", "forward", "norm", "unstable")
    assert not report["other_faults"]
    project.reproduces(report, KERNELS["half_accumulator"]())


@pytest.mark.parametrize("perturb", ["add_noise", "bit_noise", "change_value", "to_cpu"])
def test_a_half_accumulator(project, perturb):
    body, fault = "torch.rand(4, 512).mean(-1)", "KERNELS['half_accumulator']()"
    report = check(project, body, options=f"perturb={perturb!r}", fault=fault)
    assert culprit(report) == ("mean", "forward", "", "unstable")
    if perturb == "change_value":
        project.reproduces(report, KERNELS["half_accumulator"]())


def test_an_overflow_in_attention(project):
    setup = """
        class Eager(originals.Attention):
            def forward(self, x):
                scores = self.query(x * 300) @ self.key(x * 300).mT / 8
                return self.output(scores.softmax(-1) @ self.value(x))

        model = originals.Transformer()
        model.blocks[1].attention = Eager(64)
    """
    report = check(project, "train(model, torch.float16)", setup)
    assert culprit(report) == ("matmul", "forward", "blocks.1.attention", "unstable")
    assert not report["other_faults"]
    assert "elements overflow float16" in report["text"]
    project.run(report["repro"]).assert_outcomes(failed=1)


def test_a_fault_that_only_a_swap_shows(project):
    """The kernel takes its input to be sorted, and this one is."""
    body, fault = "torch.arange(8.0).amax(0)", "plant(aten.amax.default, lambda _, x, *rest: x[-1].clone())"
    assert check(project, body, fault=fault)["passed"]
    report = check(project, body, options="perturb=['bit', 'swap']", fault=fault)
    assert "with the first and last element of each input swapped" in report["culprit"]["detail"]


@pytest.mark.parametrize(("limit", "passed"), [(0.5, True), (1e-3, False)])
def test_a_rule_sets_the_limit(project, limit, passed):
    options = f"tolerance=[{{'op': 'sub', 'rel_l2': {limit}}}, {{'op': 'gelu', 'rel_l2': 1e-6}}]"
    body = "one_pass(F.gelu(torch.randn(16, 64)) + 300, -1)"
    assert check(project, body, options=options, fault="unsteady(aten.gelu.default)")["passed"] == passed


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("build", [originals.Transformer, originals.ConvNet])
def test_healthy_training(msprobe, build, dtype):
    model = build()
    with msprobe.stable(model) as check:
        train(model, dtype)
    assert check.report.coverage["compared"] == check.report.coverage["calls"] > 20


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_steps_that_undo_each_other(msprobe, dtype):
    weights = [torch.zeros(size, dtype=dtype, requires_grad=True) for size in (1, 16)]
    optimizer = torch.optim.Adam(weights)
    with msprobe.stable():
        for factor in (1, -50, 1):
            for weight in weights:
                weight.grad = torch.linspace(0.02, 0.1, len(weight)).mul(factor).to(dtype)
            optimizer.step()


class TwoPass(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return (x - x.mean(-1, keepdim=True)).square().mean(-1)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
def test_healthy_cancellation(msprobe, dtype):
    x, weight = torch.randn(8, 32).to(dtype).requires_grad_(), torch.randn(32, 32).to(dtype)
    teacher = weight * 1.001
    with msprobe.stable(perturb=EVERY_WAY) as check:
        far, places = x + (1e4 if dtype == torch.float32 else 100), torch.arange(200, 232).to(dtype)
        (far - far.mean(-1, keepdim=True)).square().mean(), TwoPass.apply(far.detach())
        F.batch_norm(far.detach(), None, None, training=True)
        (x * x).mean(-1) - x.mean(-1) ** 2
        x - x, x.exp() - x.exp(), x.sigmoid() - 1 / (1 + (-x).exp()), places[1:] - places[:-1]
        x @ weight - x @ teacher, 1 - (x > 0).to(dtype), x + (x.round() - x).detach()
        (x.detach() > 0).float().mul(-1e9).to(dtype) + x, torch.empty(9), F.dropout(x), torch.randn(4)
        ties = x.round()
        (ties.relu().max(-1).values.sum() + ties.topk(3).values.sum() + x.softmax(-1).sum()).backward()
    assert check.report.coverage["compared"] > 40


def test_the_run_is_untouched(msprobe):
    class Jitter(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x + random.random() + np.random.rand() + torch.rand(())

    def work():
        model = MLP()
        random.seed(0), np.random.seed(0)
        model(F.dropout(Jitter.apply(torch.randn(4, 32)))).square().sum().backward()
        return [*(p.grad for p in model.parameters()), torch.tensor([random.random(), np.random.rand()])]

    same_bits(msprobe.stable(perturb=EVERY_WAY), work)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"perturb": "nois"}, "perturb: unknown name 'nois'. Did you mean 'noise'"),
        ({"perturb": ["swap", 3]}, "perturb: unknown name 3. Choose from"),
        ({"perturb": []}, "perturb takes a name or a list of names"),
        ({"level": "module"}, "stability check judges ops"),
    ],
)
def test_bad_options(msprobe, options, message):
    with pytest.raises(MsprobeError, match=message):
        msprobe.stable(**options)
