"""The shadow check, with the CPU as both device and baseline."""

import gc
import sys
from fnmatch import fnmatch

import pytest
import torch

from fixtures.architectures import ARCHITECTURES, PRETRAINED
from fixtures.faults import KERNELS, aten
from fixtures.scenarios import SCENARIOS
from fixtures.small import MLP, same_bits, scaled
from tests.support.project import blamed

STEP = "model(x).square().sum().backward()"
FAULTS = {s.fault: s for s in SCENARIOS[::-1] if s.fault in KERNELS and s.architecture not in PRETRAINED}
# Those that hang on a layout, a write or a NaN. benchmarks/baseline.py shrinks them all.
SHRUNK = (
    "inplace_skips_strided",
    "offset_ignored",
    "pool_gradient_shifted",
    "overwrites_input",
    "nan_sorted_first",
)


@pytest.mark.parametrize("scenario", FAULTS.values(), ids=FAULTS)
def test_known_faults(project, scenario):
    if scenario.fault in SHRUNK:
        project.shrinking()
    report = project.write(f"""
        from fixtures.architectures import ARCHITECTURES

        def test(msprobe):
            model, step = ARCHITECTURES[{scenario.architecture!r}](torch.float32)
            with KERNELS[{scenario.fault!r}](), msprobe.shadow(model):
                step()
    """).check()
    culprit = report["culprit"]
    assert (culprit["op"], culprit["phase"], culprit["cause"]) == (
        scenario.op,
        scenario.phase,
        scenario.cause,
    )
    assert fnmatch(culprit["module"], scenario.module)
    project.reproduces(report, KERNELS[scenario.fault]())


@pytest.mark.slow
@pytest.mark.parametrize("level", ["mix", "kernel"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("name", ["convnet_adamw", "vit", "gru", "decoder"])
def test_healthy_models(msprobe, name, dtype, level):
    model, step = ARCHITECTURES[name](dtype)
    with msprobe.shadow(model, level=level) as check:
        step()
    assert check.report.coverage["compared"] == check.report.coverage["calls"] > 10


def test_each_faulty_op_is_listed_once(project):
    fault = "scaled(aten.gelu.default), KERNELS['norm_gradient_scaled']()"
    report = project.shadow(f"for _ in range(3): {STEP}", fault=fault)
    assert blamed(report) == [("gelu", "forward"), ("layer_norm", "backward")]
    assert report["culprit"]["count"] == report["other_faults"][0]["count"] == 3
    assert report["culprit"]["worst"]["error"] == pytest.approx(0.01, rel=1e-3)
    assert "wrong in 3 of 3; worst 1.0e-02" in report["text"]
    assert f"{report['coverage']['calls']} calls (8 operators) were redone on cpu" in report["text"]
    assert "golden" not in report["text"].partition("NumericalMismatch")[2]
    assert {row["op"] for row in report["ops"] if row["status"] == "failed"} == {"gelu", "layer_norm"}


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
def test_one_wrong_element(project, dtype):
    setup = f"""
        x = (torch.rand(512, 512) + 1).to(torch.{dtype})

        def faulty(sound, x):
            result = sound(x)
            result[77, 5] *= 1.25
            return result
    """
    report = project.shadow("x.sqrt()", setup=setup, fault="plant(aten.sqrt.default, faulty)")
    assert "1 of 262144 elements is wrong; [77, 5]" in report["text"]


@pytest.mark.parametrize(
    "body",
    [
        "F.layer_norm(x / 1000 + 100, [32]).square().sum().backward()",
        "(x * 40).softmax(-1).mul(x.detach()).sum().backward()",
        "(x + 8).tanh().sum().backward()",
        "(x - x.mean()).sum()",
        "x.round().topk(5).values.sum().backward()",
        "x.detach().div(0).nan_to_num().sign().sort()",
        "torch.linalg.svd(x, full_matrices=False).U.sum().backward()",
        "F.rms_norm(x / 1000, [32]).sum().backward()",
        "y = x.detach().repeat(8, 1); torch.mul(y, 3, out=y); y[1:].add_(y[:1])",
        "y = x.repeat(8, 1) * 2; z = y.sigmoid(); y.zero_(); z.sum().backward()",
        "y = x * 2; y[:, :4].mul_(x[:, 4:8]); y.sum().backward()",
        "torch.mul(*[x.detach().bfloat16()] * 2, out=torch.empty(64, 32))",
        "nn.BatchNorm1d(32)(x).square().sum().backward()",
        "with torch.autocast('cpu', torch.bfloat16): model(x).float().square().sum().backward()",
        "with torch.inference_mode(): model(x).view(torch.int32).sum()",
        "torch.fft.rfft(x).conj().abs().sum().backward()",
        "F.dropout(x.T, 0.3).sum().backward(); F.dropout2d(x.view(8, 8, 4, 8) * 1, inplace=True)",
        "F.scaled_dot_product_attention(*[x[None]] * 3, dropout_p=0.5).sum().backward()",
        "F.interpolate(x.repeat(2, 3)[None, None], (500, 375), mode='bilinear').square().sum().backward()",
        "F.interpolate(torch.randn(1, 1, 60, 82, requires_grad=True), (222, 222)).square().sum().backward()",
        "torch.ones(1 << 20).div(3).norm()",
        "nn.BatchNorm2d(4)(torch.randn(16, 4, 112, 112).add(3).to(memory_format=torch.channels_last))",
        "x.bfloat16()[torch.randint(4, (2048,))].mul(torch.randn(2048, 32).add(0.5)).sum().backward()",
        "torch.autograd.grad(model(x).sum(), model.fc1.bias)",
        "nn.GRU(32, 8, 2, dropout=0.3)(x[:6])[0].sum().backward(); F.gumbel_softmax(x)[0, 0].backward()",
        "torch.multinomial(torch.rand(4, 9), 2); torch.empty(9).normal_()",
    ],
)
def test_hard_but_sound(project, body):
    assert project.shadow(body)["passed"]


@pytest.mark.parametrize(
    ("body", "kernel"),
    [
        ("F.interpolate(x[None, None], (100, 75), mode='bilinear')", "upsample_bilinear2d"),
        ("F.interpolate(x[None, None], scale_factor=2)", "upsample_nearest2d"),
        ("x.norm()", "linalg_vector_norm"),
        ("nn.BatchNorm2d(4)(x.view(2, 4, 16, 16))", "native_batch_norm"),
    ],
)
def test_known_errors_of_stock_kernels_hide_no_fault(project, body, kernel):
    assert not project.shadow(body, fault=f"scaled(aten.{kernel}.default, 1.0002)")["passed"]


def test_large_negative_gradient_is_no_mask(project):
    setup = """
        norm, x, grad = nn.LayerNorm(1024).bfloat16(), torch.randn(512, 1024), 100 * torch.randn(512, 1024)
        grad[:, 0] = -24  # torch's sum of these stalls at -8192, a small error beside the other columns
    """
    body = "norm(x.bfloat16().requires_grad_()).backward(grad.bfloat16())"
    assert project.shadow(body, setup=setup)["passed"]
    fault = "scaled(aten.native_layer_norm_backward.default, 1.1)"
    report = project.shadow(body, setup=setup, fault=fault)
    assert blamed(report) == [("layer_norm", "backward")]


@pytest.mark.parametrize("mask", [-1e4, -1e9])
@pytest.mark.parametrize("count", [1, 16])
def test_masks_drown_no_fault(project, mask, count):
    setup = f"""
        mask = torch.zeros(64, 32)
        mask[0, :{count}] = {mask}
        faulty = lambda sound, a, b, **kwargs: sound(a * 1.0001, b, **kwargs)
    """
    report = project.shadow("x + mask", setup=setup, fault="plant(aten.add.Tensor, faulty)")
    assert blamed(report) == [("add", "forward")]


def test_dropout_is_redone_with_its_mask(project):
    report = project.shadow("F.dropout(x, 0.25)", fault="scaled(aten.div_.Scalar)")
    assert blamed(report) == [("dropout", "forward")]


@pytest.mark.parametrize("rows", [4, 4096], ids=["small", "large"])
def test_undeclared_write(project, rows):
    fault = "KERNELS['overwrites_input']()"
    report = project.shadow("F.silu(y)", setup=f"y = torch.randn({rows}, 8)", fault=fault)
    assert "it overwrites its argument 0" in report["text"]
    project.reproduces(report, KERNELS["overwrites_input"]())


def test_statistics_that_are_not_updated(project):
    setup = """
        def faulty(sound, x, weight, bias, mean, variance, *rest):
            return sound(x, weight, bias, mean.clone(), variance, *rest)
    """
    report = project.shadow(
        "nn.BatchNorm1d(32)(x)", "", setup, "plant(aten.native_batch_norm.default, faulty)"
    )
    assert blamed(report) == [("batch_norm", "forward")]


def test_watching_changes_no_bit(msprobe):
    def work():
        model = torch.nn.TransformerEncoderLayer(16, 2, 32, dropout=0.3)
        out = model(torch.randn(5, 2, 16))
        out.square().sum().backward()
        return out, [parameter.grad for parameter in model.parameters()]

    same_bits(msprobe.shadow(), work)


@pytest.mark.parametrize(
    ("options", "faults"),
    [
        ("ops='gelu'", [("gelu", "forward")]),
        ("ops=['linear', 'layer_norm']", []),
        ("exclude='gelu'", []),
        ("exclude='fc*'", [("gelu", "forward")]),
        ("modules='fc?'", []),
        ("tolerance={'op': 'gelu', 'rel_l2': 0.02}", []),
        ("tolerance={'op': 'gelu', 'ignore': True}", []),
    ],
)
def test_allow_and_deny(project, options, faults):
    report = project.shadow(STEP, options, fault="scaled(aten.gelu.default)")
    assert (blamed(report), report["passed"]) == (faults, not faults)


@pytest.mark.parametrize(
    ("standard", "dtype", "passing", "failing"),
    [
        ("binary", "float", 1, 1 + 2e-7),
        ("absolute", "float", 1 + 2e-7, 1 + 2e-6),
        ("ulp", "float", 1 + 2e-6, 1 + 2e-5),
        ("ulp", "half", 1, 1.002),
        ("thousandths", "float", 1.0009, 1.0011),
        ("benchmark", "float", 1, 1.001),
        ("benchmark", "bfloat16", 1, 1.05),
    ],
)
def test_standards(project, standard, dtype, passing, failing):
    options, setup = f"tolerance={{'standard': {standard!r}}}", f"y = (torch.rand(4096) + 1).{dtype}()"
    reports = [
        project.shadow("y.reciprocal()", options, setup, f"scaled(aten.reciprocal.default, {factor})")
        for factor in (passing, failing)
    ]
    assert [report["passed"] for report in reports] == [True, False]
    assert f'standard = "{standard}"' in reports[1]["text"]


OWN_OP = """
    class Cube(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return x**3

        @staticmethod
        def backward(ctx, grad):
            return grad * 2 * ctx.saved_tensors[0] ** 2
"""


def test_own_op_needs_a_reference_for_its_formula(project):
    alone = project.shadow("Cube.apply(x).sum().backward()", setup=OWN_OP)
    assert alone["passed"]
    assert "Cube: redone by the same code" in alone["notes"][0]
    setup = OWN_OP + "\n    msprobe.register_reference(Cube, lambda x: x * x * x)"
    assert blamed(project.shadow("Cube.apply(x).sum().backward()", setup=setup)) == [("Cube", "backward")]


def test_a_broken_reference_is_an_error(project):
    project.write("""
        def test(msprobe):
            msprobe.register_reference("gelu", lambda: 0)
            with msprobe.shadow():
                F.gelu(torch.ones(2).exp())
    """).error("*No call of gelu was compared: its reference raised TypeError*")


@pytest.mark.parametrize("returned", ["grad * 2, None", "None, None"])
def test_missing_gradient(project, returned):
    setup = f"""
        class Add(torch.autograd.Function):
            forward = staticmethod(lambda ctx, a, b: 2 * a + b)
            backward = staticmethod(lambda ctx, grad: ({returned}))
        msprobe.register_reference(Add, lambda a, b: 2 * a + b)
    """
    report = project.shadow("Add.apply(x, x.exp()).sum().backward()", setup=setup)
    assert blamed(report) == [("Add", "backward")]
    assert "it gives no grad." in report["text"]


@pytest.mark.parametrize(
    ("body", "kernel", "code", "fault"),
    [
        (
            "(x.tanh() + x).square().sum().backward()",
            "tanh_backward.default",
            "a[0].copy_(sound(*a))",
            "tanh",
        ),
        ("F.gelu(x).sum().backward()", "gelu_backward.default", "(sound(*a), a[1].data.mul_(2))[0]", "gelu"),
        ("torch.linalg.svd(x)", "_linalg_svd.default", "[(r := sound(*a))[0].abs(), *r[1:]]", "linalg_svd"),
        ("torch.linalg.svd(x)", "_linalg_svd.default", "[(r := sound(*a))[0], -r[1], r[2]]", "linalg_svd"),
        ("torch.arange(8.0).add(0.5).round()", "round.default", "a[0].add(0.5).floor()", "round"),
        ("F.gumbel_softmax(x)", "_softmax.default", "sound(*a) * 1.01", "gumbel_softmax"),
        ("x.exp()", "exp.default", "sound(*a) * (0.95 + a[0].view(torch.int32) % 2 / 10)", "exp"),
        (
            "F.interpolate(x[None, None], (96, 48))",
            "upsample_nearest2d.default",
            "sound(*a) * 1.01",
            "interpolate",
        ),
    ],
)
def test_faults_that_look_like_freedom_or_noise(project, body, kernel, code, fault):
    report = project.shadow(body, fault=f"plant(aten.{kernel}, lambda sound, *a, **_: {code})")
    assert report["culprit"]["op"] == fault


def test_gaps_are_reported(project):
    setup = "def declines(x, **_): raise NotImplementedError\n"
    setup += "msprobe.register_reference('gelu', declines); msprobe.register_reference('idle', abs)"
    report = project.shadow("model(x); torch.vmap(torch.sum)(x)", setup=setup)
    reasons = {gap["op"]: gap["reason"] for gap in report["coverage"]["not_compared"]}
    assert reasons == {
        "gelu": "its reference raised NotImplementedError",
        "sum": "it cannot be run again on its own",
    }
    assert "gelu (1x): its reference raised" in report["text"]
    assert [one["op"] for one in report["unverified"]] == ["gelu", "sum"]
    assert "the reference for idle was not used" in report["text"]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        ("shadow(baseline='gpu')", "*'gpu' is not a torch device*"),
        ("shadow(baseline=torch.float64)", "*baseline= takes a device*"),
        ("shadow(basline='cpu')", "*Did you mean 'baseline'?"),
        ("shadow(level='module')", "*level='module' has no meaning*"),
        ("shadow(ops='gleu')", "*ops='gleu' matches nothing*"),
        ("shadow(tolerance={'standard': 'upl'})", "*unknown standard 'upl'. Did you mean 'ulp'?"),
        ("shadow(tolerance={'ignore': True})", "*compared nothing*"),
    ],
)
def test_mistakes(project, call, message):
    project.write(f"def test(msprobe):\n    with msprobe.{call}:\n        F.gelu(torch.ones(3))").error(
        message
    )


@pytest.mark.slow
def test_memory_does_not_grow(msprobe, request):
    """Dead tensors are forgotten in batches, so the low points are what counts."""
    model, x, blocks = MLP(), torch.randn(8, 32), []
    gc.freeze()  # so that collecting is quick
    request.addfinalizer(gc.unfreeze)
    with msprobe.shadow(model) as check:
        for _ in range(450):
            model(x).sum().backward()
            gc.collect()
            blocks.append(sys.getallocatedblocks())
    assert min(blocks[300:]) - min(blocks[150:300]) < check.report.coverage["calls"] / 3 / 2


def test_a_fault_does_not_set_its_own_limit(project):
    report = project.shadow("x.bfloat16().exp()", fault="scaled(aten.exp.default, 1.03)")
    assert blamed(report) == [("exp", "forward")]
    project.reproduces(report, scaled(aten.exp.default, 1.03))


def test_a_second_derivative_that_is_all_zeros(project):
    body = """
        [slope] = torch.autograd.grad(x.abs().sum(), x, create_graph=True)
        (slope * x).sum().backward()
    """
    assert project.shadow(body)["passed"]


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_a_half_loss_near_zero(project, dtype):
    body = f"""
        labels = torch.arange(64) % 3
        for margin in (5, 7, 9, 12):
            F.cross_entropy((x / 4 + margin * F.one_hot(labels, 32)).to(torch.{dtype}), labels).backward()
    """
    assert project.shadow(body)["passed"]
