"""Who gets the blame, for what cause, and who does not."""

from fnmatch import fnmatch

import numpy as np
import pytest
import torch

from fixtures.architectures import PRETRAINED
from fixtures.faults import KERNELS, aten, plant
from fixtures.scenarios import SCENARIOS
from fixtures.small import scaled

SMALL = [scenario for scenario in SCENARIOS if scenario.architecture not in PRETRAINED]


@pytest.mark.parametrize("scenario", SMALL, ids=lambda scenario: scenario.name)
def test_known_faults(project, scenario):
    source = f"""
        from fixtures.architectures import ARCHITECTURES
        from fixtures.scenarios import Scenario

        def test(msprobe):
            scenario = {scenario!r}
            model, step = ARCHITECTURES[scenario.architecture](getattr(torch, scenario.dtype))
            with when_changed(scenario.planted(model)), msprobe.golden(model):
                step()
    """
    report = project.blames(source, op=scenario.op, phase=scenario.phase, cause=scenario.cause)
    assert fnmatch(report["culprit"]["module"], scenario.module)
    if scenario.fault in KERNELS:
        assert len(project.reproduces(report, KERNELS[scenario.fault]()).splitlines()) < 50
    else:
        assert report["repro"] is None


def test_healthy_models_pass_on_other_kernels(project):
    project.write("""
        from fixtures.architectures import ARCHITECTURES

        @pytest.mark.parametrize("level", ["module", "mix", "kernel"])
        @pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
        @pytest.mark.parametrize("name", ["convnet_adamw", "bert", "mixtral", "gru"])
        def test(msprobe, name, dtype, level):
            model, step = ARCHITECTURES[name](dtype)
            with msprobe.golden(model, level=level):
                step()
    """).record()
    other = {"ATEN_CPU_CAPABILITY": "default", "ONEDNN_MAX_CPU_ISA": "AVX2", "MKL_CBWR": "COMPATIBLE"}
    project.run(separately=True, **other).assert_outcomes(passed=24)


def edited(old, new, options="", dtype="float32"):
    """A model whose forward is `old` when it is recorded and `new` afterwards."""
    return f"""
        class Net(MLP):
            def forward(self, x):
                h = self.fc1(x)
                if CHANGED:
                    {new}
                else:
                    {old}
                return self.fc2(h)

        def test(msprobe):
            model, x = nn.Sequential(Net(), MLP()).to(torch.{dtype}), torch.randn(64, 32).to(torch.{dtype})
            with msprobe.golden(model, {options}):
                model(x).square().mean().backward()
    """


HARMLESS = [
    ("h = h + h.sin()", "h = (h + 0.0) + h.sin()"),
    ("h = h * 0.3 + 1", "h = (h + 0.0) * 0.3 + 0.0 + 1"),
    ("h = h.clone().contiguous().relu()", "h = h.relu()"),
    ("h = self.act(h)", "h = 0.5 * h * (1 + torch.erf(h / 2**0.5))"),
    ("h = h * h.sigmoid()", "h = F.silu(h)"),
    ("h = (h * 0.3) @ h.t() @ h", "h = (h @ h.T) * 0.3 @ h"),
    ("h = h.softmax(-1)", "h = torch.softmax(input=h, dim=1)"),
    ("h = h.view(64, -1).tanh()", "h = h.view(-1, 64).tanh()"),
    ("a = h.sin(); b = h.cos(); h = a * b", "b = h.cos(); a = h.sin(); h = a * b"),
    ("h = h.relu()", "h.mean().item(); h = h.relu()"),
    (
        "h = self.norm(h).relu()",
        "h = torch.utils.checkpoint.checkpoint(self.norm, h, use_reentrant=False).relu()",
    ),
    (
        "h = self.norm(h).relu()",
        "h = torch.utils.checkpoint.checkpoint(self.norm, h, use_reentrant=True).relu()",
    ),
]


@pytest.mark.parametrize("options", [{}, {"dtype": "bfloat16"}, {"options": "level='module'"}], ids=str)
@pytest.mark.parametrize(("old", "new"), HARMLESS)
def test_harmless_refactor_passes_with_a_note(project, old, new, options):
    project.write(edited(old, new, **options)).record()
    report = project.passes(changed=True)
    same_ops = "b = h.cos(); a" in new or "use_reentrant=False" in new
    assert same_ops or "changed and the results agree" in report["text"]
    assert {row["status"] for row in report["ops"] if row["kind"] in ("gradient", "output")} == {"passed"}


def test_strict_fails_a_harmless_refactor(project):
    project.blames(edited("pass", "h = h + 0.0", "strict=True"), op="add", module="0", cause="structure")


@pytest.mark.parametrize("level", ["mix", "module"])
@pytest.mark.parametrize(
    ("old", "new", "op", "cause"),
    [
        ("pass", "h = h + 1e-4", "add", "structure"),
        ("h = h + h.sin()", "h = (h + 0.0) * 1.0001 + h.sin()", "mul", "structure"),
        ("h = h.relu()", "pass", "relu", "structure"),
        ("h = h.relu()", "h = h.abs()", "abs", "structure"),
        ("pass", "h = h.t()", "t", "structure"),
        ("pass", "h = h.half().float()", "half", "structure"),
        ("pass", "h = h.detach()", "detach", "structure"),
        ("h = h - h.sin()", "h = h.sin() - h", "sub", "structure"),
        ("h = h.softmax(1)", "h = h.softmax(0)", "softmax", "arguments"),
        ("h = h.permute(1, 0)", "h = h.permute(0, 1)", "permute", "arguments"),
        ("h = h.permute(0, 1)", "h = h.permute(1, 0)", "permute", "arguments"),
        ("h = F.gelu(h)", "h = F.gelu(h, approximate='tanh')", "gelu", "arguments"),
        (
            "h = F.dropout(h)",
            "torch.default_generator.manual_seed(9); h = F.dropout(h)",
            "dropout",
            "randomness",
        ),
    ],
)
def test_harmful_edit(project, old, new, op, cause, level):
    report = project.blames(edited(old, new, f"level={level!r}"), op=op, cause=cause)
    assert report["culprit"]["module"].startswith("0")
    assert not report["other_faults"]


def test_changed_argument_below_the_rounding_of_bfloat16(project):
    source = edited("h = F.gelu(h)", "h = F.gelu(h, approximate='tanh')", dtype="bfloat16")
    report = project.blames(source, op="gelu", cause="arguments")
    assert "approximate: (not given) -> 'tanh'" in report["text"]


@pytest.mark.parametrize("moved", ["nn.Sequential(*layers)", "nn.Identity(), nn.Identity(), *layers"])
def test_layers_under_other_names(project, moved):
    project.write(f"""
        def test(msprobe):
            layers = [nn.Linear(32, 32), nn.Tanh(), nn.Linear(32, 32)]
            model = nn.Sequential({moved}) if CHANGED else nn.Sequential(*layers)
            with msprobe.golden(model):
                model(torch.randn(8, 32)).square().sum().backward()
    """).record()
    project.passes(changed=True)


@pytest.mark.parametrize(
    ("old", "new", "passes"),
    [
        ("x.exp() * 2", "x.exp() + x.exp()", True),
        ("x.exp()", "x.exp() + 0.0", True),
        ("x.exp()", "x.exp().mean()", True),
        ("x.exp() * 2", "x.exp() * 3", False),
        ("x.exp()", "x.exp() * 2", False),
        ("x.exp() * 2", "x.exp()", False),
        ("x.exp().sum(0)", "x.exp().sum(1)", False),
        ("x.exp(), x.sin()", "x.exp()", False),
        ("x.exp().sum().backward()", "x.exp().sum()", False),
        ("x.exp()", "None", False),
    ],
)
def test_final_results_of_plain_functions(project, old, new, passes):
    project.write(f"""
        def test(msprobe):
            x = torch.randn(20, 30, requires_grad=True)
            with msprobe.golden():
                ({new}) if CHANGED else ({old})
    """).record()
    assert project.check(changed=True)["passed"] == passes


@pytest.mark.parametrize(
    ("change", "module", "cause", "named"),
    [
        ("x[3, 4] += 0.01", "fc1", "inputs", "an input"),
        ("x = x[:4]", "fc1", "inputs", "float32[4, 32], where the golden has float32[8, 32]"),
        ("x = x.flip(0)", "fc1", "inputs", "an input"),
        ("model.fc2.weight.data *= 1.0001", "fc2", "parameters", "parameter 'fc2.weight'"),
        ("model.fc2.bias.requires_grad_(False)", "fc2", "structure", "fc2.bias.grad"),
        ("model.norm.bias.data[0] = torch.nan", "norm", "parameters", "has 1 NaN; the golden has none"),
    ],
)
def test_what_was_different_from_the_start(project, change, module, cause, named):
    source = f"""
        def test(msprobe):
            model, x = MLP(), torch.randn(8, 32)
            if CHANGED:
                {change}
            with msprobe.golden(model):
                model(x).sum().backward()
    """
    report = project.blames(source, module=module, cause=cause)
    assert named in report["text"]
    assert not report["other_faults"]


def test_independent_second_fault_is_listed(project):
    source = """
        def test(msprobe):
            model, x = MLP(), torch.randn(8, 32)
            first = when_changed(scaled(aten.gelu.default, 1.0001))
            after = when_changed(scaled(aten.sin.default, 1.1))
            beside = when_changed(scaled(aten.exp.default))
            with first, after, beside, msprobe.golden(model):
                model(x).sin().sum().backward()
                x.exp()
    """
    report = project.blames(source, op="gelu")
    assert [fault["op"] for fault in report["other_faults"]] == ["sin", "exp"]
    assert "a separate fault in exp" in report["text"]


NUDGED = """
    def test(msprobe):
        x = {}
        if CHANGED:  # what another instruction set does to a seeded input
            x = x * (1 + 2e-7 * torch.randn(x.shape, generator=torch.Generator().manual_seed(1)))
        x.requires_grad_()
        with msprobe.golden():
            {}
"""


@pytest.mark.parametrize(
    ("make", "code"),
    [
        ("torch.randn(4000)", "(x - x.mean()).sum()"),
        ("torch.randn(4000) + 1000", "(x.square().mean() - x.mean().square()) * x"),
        ("torch.randn(4000) + 1e4", "x.sin().sum().backward()"),
        ("torch.ones(4000)", "(x - 1).relu().sum().backward()"),
        ("torch.randn(40, 100).round()+9", "F.max_pool1d(x, 4).sum().backward()"),
        ("torch.randn(40, 100).round()+9", "F.embedding(x.argmax(-1), torch.randn(100, 8)).tanh()"),
        ("torch.randn(40, 100).round()+9", "x.topk(5).values.square().sum().backward()"),
        ("torch.randn(4000).round()", "x[x > 1].sum() * 2"),
        ("torch.randn(4000).round()", "x.floor() + (x >= 1)"),
        ("torch.randn(4000)", "x / x.norm().item() - x.max().item()"),
        ("torch.randn(30, 30) * 1e-4 + 1", "torch.linalg.inv(x)"),
    ],
)
def test_ill_conditioned_is_not_wrong(project, make, code):
    project.write(NUDGED.format(make, code)).record()
    report = project.passes(changed=True)
    assert any(row["error"] for row in report["ops"])


def test_fault_at_a_near_tie_op_is_still_caught(project):
    source = NUDGED.format(
        "torch.randn(4000)",
        "with when_changed(scaled(aten.threshold_backward.default, 1.001)): x.relu().sum().backward()",
    )
    project.blames(source, op="relu", phase="backward", cause="kernel")


def test_slow_drift_meets_the_ceiling(project):
    source = """
        class Doubling(nn.Module):
            def forward(self, x):
                for _ in range(16):
                    x = x * x
                    x = x / x.new_tensor(1.0)
                return x

        def test(msprobe):
            model, x = Doubling(), 1 + torch.rand(500) * 1e-5
            with when_changed(scaled(aten.div.Tensor, 1 + 2**-22)), msprobe.golden(model):
                model(x)
    """
    assert "the ceiling on a model's outputs" in project.blames(source, cause="drift")["text"]


def test_declared_precision_widens_the_limit(project):
    project.write("""
        def test(msprobe):
            model = MLP()
            torch.set_float32_matmul_precision(os.environ.get("PRECISION", "highest"))
            try:
                with when_changed(KERNELS["silent_tf32"]()), msprobe.golden(model):
                    model(torch.randn(64, 32)).square().sum().backward()
            finally:
                torch.set_float32_matmul_precision("highest")
    """).record()
    assert project.check(changed=True)["culprit"]["op"] == "linear"
    report = project.passes(changed=True, PRECISION="high")
    assert report["environment_changes"] == {"cpu matmul precision": {"golden": "float32", "now": "tf32"}}


ONE_OP = """
    {}

    def test(msprobe):
        x = torch.randn(512, 1024).to(torch.{dtype})
        with when_changed(plant(aten.{op}, faulty, **{plant})), msprobe.golden({options}):
            {call}
"""


def one_op(project, faulty, op="exp.default", call="x.exp()", dtype="float32", options="", **how):
    source = ONE_OP.format(faulty, op=op, call=call, dtype=dtype, options=options, plant=how)
    report = project.blames(source, op=op.partition(".")[0], cause="kernel")
    names = {"torch": torch, "np": np}
    exec(faulty, names)
    name, overload = op.split(".")
    return project.reproduces(report, plant(getattr(getattr(aten, name), overload), names["faulty"], **how))


@pytest.mark.parametrize("store", ["fingerprint", "tensor"])
def test_fault_that_float64_shares(project, store):
    repro = one_op(
        project, "faulty = lambda sound, x: sound(x) * 1.001", options=f"store={store!r}", dtypes=None
    )
    assert ("random projection" in repro) == (store == "fingerprint")


def test_noise_in_every_dtype_does_not_explain_itself(project):
    one_op(
        project,
        "faulty = lambda sound, x: sound(x) + x.new_tensor(np.random.default_rng().random(x.shape)) / 1e3",
        dtypes=None,
    )


@pytest.mark.parametrize("spoil", ["t()", "double()"])
def test_wrong_shape_or_dtype(project, spoil):
    one_op(project, f"faulty = lambda sound, x: sound(x).{spoil}")


def test_swapped_rows(project):
    one_op(project, "faulty = lambda sound, x: sound(x)[[1, 0, *range(2, len(x))]]")


def test_few_wrong_elements_below_the_rounding_of_bfloat16(project):
    faulty = "faulty = lambda sound, x: sound(x).flatten().index_fill_(0, torch.arange(4), 0).view(x.shape)"
    assert "wrong elements" in one_op(project, faulty, dtype="bfloat16")


def test_one_slightly_wrong_element_needs_full_tensors(project):
    faulty = "faulty = lambda sound, x: sound(x).index_put_([torch.tensor(7)] * 2, torch.tensor(1e-3), True)"
    project.write(
        ONE_OP.format(faulty, op="exp.default", call="x.exp()", dtype="float32", options="", plant={})
    ).record()
    project.passes(changed=True)
    one_op(project, faulty, options="store='tensor'")


def test_half_accumulator_in_a_half_sum(project):
    faulty = "faulty = lambda sound, x, *a, **k: sum(sound(part, *a, **k) for part in x.split(2, 1))"
    one_op(project, faulty, "sum.dim_IntList", "x.sum(1)", "float16")


@pytest.mark.parametrize(
    ("op", "call"), [("argmax.default", "x.argmax(0)"), ("cumsum.default", "(x > 0).cumsum(1)")]
)
def test_one_wrong_integer(project, op, call):
    faulty = "faulty = lambda sound, *a, **k: sound(*a, **k).put_(torch.tensor(9), torch.tensor(1), True)"
    one_op(project, faulty, op, call, dtypes=None)


def test_write_outside_the_view(project):
    source = """
        def overrun(sound, x):
            x.as_strided((1,), (1,), x.storage_offset() + x.numel()).zero_()
            return sound(x)

        def test(msprobe):
            with when_changed(plant(aten.exp_.default, overrun)), msprobe.golden():
                x = torch.randn(4, 100)
                x[1].exp_()
                x.sum(0)
    """
    project.blames(source, op="exp_")


def test_fault_that_needs_its_surroundings_is_not_called_reproduced(project):
    source = """
        def test(msprobe):
            first = iter([1.01])
            once = plant(aten.exp.default, lambda sound, x: sound(x) * next(first, 1))
            with when_changed(once), msprobe.golden():
                torch.randn(500).exp()
    """
    report = project.blames(source, op="exp", cause="kernel")
    assert report["repro"] is None
    assert "passes when it is run on its own" in report["text"]
    assert not list(project.path.glob("out/repros/*/*.py"))


def test_repro_keeps_aliasing(project):
    source = """
        def test(msprobe):
            x = torch.randn(300)
            with when_changed(scaled(aten.atan2.default)), msprobe.golden():
                torch.atan2(x[:200], x[100:])
    """
    repro = project.reproduces(project.blames(source, op="atan2"), scaled(aten.atan2.default))
    assert "x1 = shared0.as_strided((200,), (1,), 100)" in repro
    assert "pytest_msprobe" not in repro


@pytest.mark.parametrize("level", ["mix", "module"])
@pytest.mark.parametrize(
    ("old", "new", "op"),
    [
        ("model(x)", "model(x).relu()", "relu"),
        ("model(x).sum().backward()", "model(x).sum().backward(), model.fc1.bias.grad.zero_()", "zero_"),
        ("model(x).softmax(0)", "model(x).softmax(1)", "softmax"),
        ("model(x).std(0, unbiased=True) / 3", "model(x).std(0, unbiased=False) / 3", "std"),
        ("torch.zeros_like(x), model(x)", "torch.zeros_like(x[0]), model(x)", "zeros_like"),
    ],
)
def test_changes_after_the_model(project, old, new, op, level):
    source = f"""
        def test(msprobe):
            model, x = MLP(), torch.randn(8, 32)
            with msprobe.golden(model, level={level!r}):
                ({new}) if CHANGED else ({old})
    """
    assert project.blames(source, op=op)["culprit"]["cause"] in ("structure", "arguments")


@pytest.mark.parametrize("level", ["mix", "module"])
@pytest.mark.parametrize(
    ("old", "new", "op"),
    [
        ("return h.softmax(0).tolist()", "return h.softmax(1).tolist()", "softmax"),
        ("self.aux = h.mean() * 2", "self.aux = h.mean() * 3", "mul"),
        ("self.aux = h.mean()", "self.aux = h.sum()", "sum"),
        ("cache[:64] = h.detach()", "cache[1:] = h.detach()", "setitem"),
        ("cache[:64] = h.detach()", "pass", "setitem"),
    ],
)
def test_results_that_leave_a_module_by_a_side_door(project, old, new, op, level):
    source = f"""
        class Net(MLP):
            def forward(self, x, cache):
                h = self.fc1(x)
                if CHANGED:
                    {new}
                else:
                    {old}
                return self.fc2(h)

        def test(msprobe):
            model, x, cache = Net(), torch.randn(64, 32), torch.zeros(65, 64)
            with msprobe.golden(model, level={level!r}):
                model(x, cache)
    """
    project.blames(source, op=op, module="")


def test_fault_in_the_loss_at_the_module_level(project):
    source = """
        def test(msprobe):
            model, x = MLP(), torch.randn(8, 32)
            with when_changed(scaled(aten.mse_loss.default)), msprobe.golden(model, level="module"):
                F.mse_loss(model(x), x).item()
    """
    project.blames(source, op="mse_loss", cause="kernel")


def test_gradient_left_over_from_before_the_check(project):
    source = """
        def test(msprobe):
            model = MLP()
            model.fc1.bias.grad = torch.full([64], 3.0 if CHANGED else 2.0)
            with msprobe.golden(model):
                model(torch.randn(8, 32)).sum().backward()
    """
    project.blames(source, name="fc1.bias.grad", cause="inputs")


@pytest.mark.parametrize(
    ("layer", "op", "position", "factor"),
    [
        ("LayerNorm(32)", "native_layer_norm_backward.default", 1, 2),
        ("Linear(32, 32)", "sum.dim_IntList", 0, 1.2),
    ],
)
def test_summed_gradient_in_bfloat16_that_float64_gets_wrong_too(project, layer, op, position, factor):
    source = f"""
        def faulty(sound, *args, **kwargs):
            result = sound(*args, **kwargs)
            (result[{position}] if isinstance(result, tuple) else result).mul_({factor})
            return result

        def test(msprobe):
            model, x = nn.{layer}.bfloat16(), torch.randn(2, 4096, 32).bfloat16()
            with when_changed(plant(aten.{op}, faulty, dtypes=None)), msprobe.golden(model):
                model(x[0]).backward(x[1])
    """
    project.blames(source, phase="backward", cause="kernel")


def test_optimizer_step_below_the_rounding_of_bfloat16(project):
    source = """
        def test(msprobe):
            model, x = nn.Linear(32, 32).bfloat16(), torch.randn(8, 32).bfloat16()
            optimizer = torch.optim.Adam(model.parameters(), lr=1e-4)
            skipped = plant(aten.addcdiv_.default, lambda sound, self, *args, **kwargs: self)
            with when_changed(skipped), msprobe.golden(model):
                model(x).square().sum().backward()
                optimizer.step()
    """
    report = project.blames(source, op="addcdiv_", cause="kernel")
    project.reproduces(report, plant(aten.addcdiv_.default, lambda sound, self, *args, **kwargs: self))


def test_float64_model_from_float32_numbers(project):
    project.write("""
        def test(msprobe):
            model, x = MLP(), torch.randn(8, 32)
            model.fc1.weight.data *= 1 + CHANGED * 2**-23
            model.double().fc2.weight.data *= 1 + float(os.environ.get("NUDGE", 0))
            with msprobe.golden(model):
                model(x.double()).sum().backward()
    """).record()
    project.passes(changed=True)
    assert project.check(NUDGE="1e-9")["culprit"]["cause"] == "parameters"


@pytest.mark.parametrize(("factor", "passes"), [(-1, True), (-1.1, False)])
def test_eigenvectors_may_have_either_sign(project, factor, passes):
    project.write(f"""
        def flipped(sound, *args, **kwargs):
            values, vectors = sound(*args, **kwargs)
            vectors[:, ::2] *= {factor}
            return values, vectors

        def test(msprobe):
            x = torch.randn(12, 12)
            with when_changed(plant(aten._linalg_eigh.default, flipped)), msprobe.golden():
                values, vectors = torch.linalg.eigh(x + x.T)
                vectors * values @ vectors.T
    """).record()
    assert project.check(changed=True)["passed"] == passes


@pytest.mark.parametrize(
    ("call", "context", "kernel"),
    [
        ("nn.LSTMCell(16, 16)(x[0])[0]", "nullcontext()", "tanh_backward"),
        ("sum(nn.LSTMCell(16, 16)(x[0]))", "nullcontext()", "sigmoid_backward"),
        ("nn.LSTM(16, 16)(x)[0]", "torch.backends.mkldnn.flags(enabled=False)", "tanh_backward"),
        ("F.scaled_dot_product_attention(*[x[None]] * 3)", "sdpa_kernel(SDPBackend.MATH)", "bmm"),
        (
            "torch._weight_norm(x.bfloat16(), x[:, :1, :1].bfloat16())",
            "nullcontext()",
            "_weight_norm_interface",
        ),
    ],
)
def test_awkward_repros(project, call, context, kernel):
    source = f"""
        from torch.nn.attention import SDPBackend, sdpa_kernel

        def test(msprobe):
            x = torch.randn(4, 8, 16, requires_grad=True)
            with when_changed(scaled(aten.{kernel}.default, 1.1)), {context}, msprobe.golden():
                {call}.square().sum().backward()
    """
    project.reproduces(project.blames(source, cause="kernel"), scaled(getattr(aten, kernel).default, 1.1))
