"""msprobe.finite: the first op that makes NaN or infinity, or that raises."""

import gc
import json
import sys
import textwrap

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from fixtures import originals
from fixtures.faults import aten, plant
from fixtures.parallel import nan_in_gelu
from fixtures.small import MLP
from pytest_msprobe import MsprobeError, NumericalMismatch
from tests.frameworks.torch.test_simulated_npu import ON_DEVICE
from tests.support.project import blamed

INF, NAN = float("inf"), float("nan")
KEEP = torch.ones(4, 4).tril()
PASSED_IN = torch.full((4, 4), -INF).triu(1)
LOWEST = torch.finfo(torch.float32).min


def finite(project, body, setup=""):
    """The report of a check on a few lines. `x` is a batch, and `model` an MLP."""
    project.write(
        "def test(msprobe):\n"
        "    model, x = MLP(), torch.randn(64, 32, requires_grad=True)\n"
        f"{textwrap.indent(textwrap.dedent(setup), ' ' * 4)}\n"
        "    with msprobe.finite(model):\n"
        f"{textwrap.indent(textwrap.dedent(body), ' ' * 8)}"
    )
    return project.check("--tb=native")  # other styles parse the source of every frame


@pytest.fixture
def fault(msprobe):
    """The culprit of a function that must fail, as a dict with the repro."""

    def run(function, model=None, **options):
        with pytest.raises(NumericalMismatch) as failure, msprobe.finite(model, **options):
            function()
        report = failure.value.report.to_dict()
        assert report["culprit"]["cause"] == "non-finite"
        return report["culprit"] | {"repro": report["repro"], "text": str(failure.value)}

    return run


def train(model, batch, steps, scaler=None, extra=None, **adam):
    optimizer = torch.optim.AdamW(model.parameters(), **adam)
    scaler = scaler or torch.amp.GradScaler("cpu", enabled=False)
    for _ in range(steps):
        optimizer.zero_grad()
        with torch.autocast("cpu", torch.float16, enabled=scaler.is_enabled()):
            output = model(batch)
        loss = output.float().square().mean() + (extra(output) if extra else 0)
        scaler.scale(loss).backward()
        scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        scaler.step(optimizer)
        scaler.update()


@pytest.mark.parametrize(
    "build",
    [
        lambda: (originals.Transformer(16, 8), torch.randint(100, (2, 8))),
        lambda: (originals.ConvNet(), torch.randn(2, 3, 16, 16)),
    ],
)
def test_healthy_training_passes_and_keeps_its_bits(msprobe, build):
    def run(watched):
        torch.manual_seed(0)
        model, batch = build()
        if watched:
            with msprobe.finite(model) as check:
                train(model, batch, 2)
            assert check.report.compared > 200
        else:
            train(model, batch, 2)
        return [tensor.numpy().tobytes() for tensor in (*model.state_dict().values(), torch.rand(1))]

    assert run(True) == run(False)


def test_float16_overflow_in_attention(project):
    setup = """
        from fixtures import originals

        class Plain(originals.Attention):
            def forward(self, x):
                scores = self.query(x) @ self.key(x).mT / 4
                return self.output(scores.softmax(-1) @ self.value(x))

        model = originals.Transformer(16, 8)
        model.blocks[1].attention = attention = Plain(16)
        attention.query.weight.data *= 400
        attention.key.weight.data *= 400
        optimizer, scaler = torch.optim.AdamW(model.parameters()), torch.amp.GradScaler("cpu")
    """
    body = """
        with torch.autocast("cpu", torch.float16):
            loss = model(torch.randint(100, (2, 8))).float().square().mean()
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
    """
    report = finite(project, body, setup)
    assert blamed(report) == [("matmul", "forward")]
    assert report["culprit"]["module"] == "blocks.1.attention"
    assert "overflow: in float64 the result reaches" in report["text"]
    project.run(report["repro"]).stdout.fnmatch_lines(["E *elements are NaN or infinite"])
    [file] = (project.path / report["repro"]).glob("*.py")
    file.write_text(file.read_text().replace("torch.float16", "torch.bfloat16"))
    project.run(report["repro"]).assert_outcomes(passed=1)


def test_wrong_kernel(project):
    with nan_in_gelu():
        report = finite(project, "F.gelu(model(x)).sum().backward()")
    assert blamed(report) == [("gelu", "forward")]
    assert "the kernel is wrong" in report["text"]
    project.reproduces(report, nan_in_gelu())


def test_wrong_backward_kernel(project):
    def broken():
        return plant(aten.tanh_backward.default, lambda sound, *args: sound(*args) / 0)

    with broken():
        report = finite(project, "x.tanh().sum().backward()")
    assert blamed(report) == [("tanh", "backward")]
    project.reproduces(report, broken())


@pytest.mark.parametrize(
    ("function", "op", "phase", "text"),
    [
        (lambda x: (x - 9).sqrt(), "sqrt", "forward", "outside the op's domain"),
        (lambda x: x.relu().log(), "log", "forward", "outside the op's domain"),
        (lambda x: (x.relu() * x.relu().log()).sum(), "log", "forward", "infinite values"),
        (lambda x: torch.zeros(3).log(), "log", "forward", "3 infinite values"),
        (lambda x: (x * 0).abs().sqrt().sum().backward(), "sqrt", "backward", "No loss scale would help"),
        (lambda x: (x * 1e6).half(), "half", "forward", "an input reaches"),
        (lambda x: (x.abs().half() - 2e4) * 4, "mul", "forward", "float16 ends at 65504"),
        (lambda x: (x.bfloat16() + 99).exp(), "exp", "forward", "bfloat16 ends at"),
        (lambda x: (x + KEEP.tril(-1).log()).softmax(-1), "softmax", "forward", "masked completely"),
        (lambda x: (x + PASSED_IN).sum(), "sum", "forward", "that was no mask"),
        (lambda x: x.masked_fill(KEEP == 0, INF).mean(), "mean", "forward", "that was no padding"),
        (lambda x: (x * 1).mul_(1e30).mul_(1e30), "mul_", "forward", "overflow"),
    ],
)
def test_births(fault, function, op, phase, text):
    x = torch.randn(4, 4, requires_grad=True)
    culprit = fault(lambda: function(x))
    assert (culprit["op"], culprit["phase"]) == (op, phase)
    assert text in culprit["text"]
    assert culprit["repro"]


@pytest.mark.parametrize("level", ["mix", "kernel"])
@pytest.mark.parametrize(
    "masked",
    [
        lambda x: x.masked_fill(KEEP == 0, -INF),
        lambda x: x + torch.full((4, 4), -INF).triu(1),
        lambda x: x + (torch.ones(4, 4) * -INF).triu(1),
        lambda x: x + KEEP.log(),
        lambda x: x + (1 - KEEP) * LOWEST + (1 - KEEP) * LOWEST,
        lambda x: (x + (1 - KEEP) * -1e9).half(),
        lambda x: (x + PASSED_IN) / 2,
        lambda x: torch.where(KEEP > 0, x, torch.tensor(-INF).to(torch.float64)),
        lambda x: -(x.masked_fill(KEEP == 0, INF) + 1),
        lambda x: F.scaled_dot_product_attention(x, x, x, PASSED_IN),
    ],
)
def test_masks_pass(msprobe, masked, level):
    x = torch.randn(1, 4, 4, requires_grad=True)
    with msprobe.finite(level=level):
        masked(x).softmax(-1).square().sum().backward()


def test_unwritten_memory_counts_only_when_it_is_computed_with(msprobe, fault):
    cache = torch.full((4, 4), NAN)  # as torch.empty may leave it
    with msprobe.finite(deterministic=True):  # which fills empty tensors with NaN
        fresh = torch.empty(4, 4).double()
        fresh[:2], cache[:2] = 1, 2
        (fresh[:2] + cache[:2]).sum()
        cache.nan_to_num().sum()
    assert "nothing has written" in fault(lambda: torch.empty(4) + 1, deterministic=True)["detail"]


def test_a_logarithm_of_zero_that_is_thrown_away(msprobe, fault):
    distance = torch.arange(4.0)
    with msprobe.finite():
        torch.where(distance < 2, distance, (distance.log() * 8).long())
        distance.log().clamp(min=-100).sum()
    assert fault(lambda: (distance.log().clamp(min=-100), (2 * distance).log2()))["op"] == "log2"


def test_a_logarithm_of_zero_that_is_replaced_for_one_use_only(fault):
    assert fault(lambda: ((logs := torch.arange(4.0).log()).max(), logs.sum()))["op"] == "log"


@pytest.mark.parametrize(
    ("function", "op"),
    [
        (lambda x: (PASSED_IN - x * 1000).half(), "half"),
        (lambda x: torch.addmm(PASSED_IN.half(), x.half(), -x.half()), "addmm"),
    ],
)
def test_a_mask_hides_no_overflow_beside_it(fault, function, op):
    culprit = fault(lambda: function(torch.full((4, 4), 300.0)))
    assert (culprit["op"], bool(culprit["repro"])) == (op, True)
    assert "into 10 infinite values" in culprit["detail"]
    assert "overflow" in culprit["detail"]


def test_nan_from_outside_is_named(msprobe, fault):
    model, x = MLP(), torch.randn(2, 32)
    for value, sort in ((NAN, "NaN"), (INF, "infinity")):
        x[0, 0] = value
        culprit = fault(lambda: model(x.view(1, 2, 32)), model)
        assert (culprit["op"], culprit["detail"]) == ("linear", f"is given {sort} in an input")
    name, weight = list(model.named_parameters())[-1]
    weight.data[0] = NAN
    assert fault(lambda: model(x[1]), model)["detail"] == f"is given NaN in the parameter {name}"
    assert "by masked_fill at" in fault(lambda: KEEP.masked_fill(KEEP == 0, NAN).exp())["detail"]
    with msprobe.finite(padding := nn.ConstantPad1d(1, NAN)) as check:
        padding(KEEP)
    assert check.report.notes[0].startswith("the model returns NaN that was filled in by pad")
    assert "as an argument" in fault(lambda: KEEP * NAN)["detail"]


@pytest.mark.parametrize(("shared", "op"), [(lambda x: x, "grad"), (torch.neg, "neg")])
def test_overflow_in_a_sum_of_gradients(fault, shared, op):
    def run():
        y = shared(torch.zeros(2, dtype=torch.float16, requires_grad=True))
        (y * 4e4 + y * 4e4).sum().backward()

    culprit = fault(run)
    assert (culprit["op"], culprit["phase"]) == (op, "backward")
    assert "their sum overflows float16" in culprit["detail"]


@pytest.mark.parametrize(
    ("options", "adam"),
    [
        ({}, {}),
        ({}, {"fused": True}),
        ({"ops": "linear"}, {}),
        ({"phase": "backward"}, {}),
        ({"phase": "forward"}, {}),
    ],
)
def test_skipped_steps_pass(msprobe, options, adam):
    model, scaler = MLP(), torch.amp.GradScaler("cpu", 2.0**30, backoff_factor=2.0**-7)
    with msprobe.finite(model, **options) as check:
        train(model, torch.randn(4, 32), 4, scaler, **adam)
    assert 2.0**2 < scaler.get_scale() < 2.0**30
    assert check.report.repro is None
    assert options.get("phase") == "forward" or "of 4 steps, under a loss scaler" in check.report.notes[0]


def test_what_a_scaler_does_not_excuse(fault):
    model, x = MLP(), torch.randn(4, 32)
    culprit = fault(
        lambda: train(model, x, 3, torch.amp.GradScaler("cpu", 8.0), lambda y: (y * 0).sqrt().sum())
    )
    assert (culprit["op"], culprit["phase"]) == ("sqrt", "backward")
    stuck = torch.amp.GradScaler("cpu", 2.0**100)
    assert "skipped every step" in fault(lambda: train(nn.Linear(32, 1), x, 32, stuck))["detail"]

    def steps_anyway():
        optimizer, scaler = torch.optim.SGD(model.parameters()), torch.amp.GradScaler("cpu", 2.0**40)
        with torch.autocast("cpu", torch.float16):
            scaler.scale(model(x).float().sum()).backward()
        scaler.unscale_(optimizer)
        optimizer.step()

    assert "did not keep it out" in fault(steps_anyway, model)["detail"]


def test_the_suggested_rule_and_the_filters(project, msprobe, fault):
    report = finite(project, "torch.where(x > 0, x.sqrt() * 2, 0).sum()")
    rule = report["text"].partition("add to pyproject.toml:\n")[2].splitlines()[:4]
    project.configure("\n".join(rule))
    assert project.check()["passed"]
    x, ignoring = torch.randn(16), {"op": "sqrt", "ignore": True}
    assert fault(lambda: (x.sqrt(), x.log()), tolerance=ignoring)["op"] == "log"
    with msprobe.finite(exclude="sqrt"):
        x.sqrt().nan_to_num()
    assert "not watched" in fault(lambda: x.sqrt().exp(), exclude="sqrt")["detail"]


@pytest.mark.parametrize(
    ("options", "text"),
    [
        ({"level": "module"}, "Use modules="),
        ({"tolerance": {"rtol": 1}}, "no use for rtol"),
        ({"ops": "ex"}, "matches nothing"),
    ],
)
def test_bad_options(msprobe, options, text):
    with pytest.raises(MsprobeError, match=text), msprobe.finite(**options):
        KEEP.exp()


def test_memory_does_not_grow(msprobe):
    model, blocks = nn.Linear(4, 4), []
    with msprobe.finite(model):
        for _ in range(3):  # Python 3.10 still fills caches of its own in the second round
            for _ in range(150):
                model(torch.randn(4)).tanh().sum().backward()
            gc.collect(1)
            blocks.append(sys.getallocatedblocks())
    assert blocks[2] - blocks[1] < 6000  # to keep the records of 150 steps takes over twice that


@pytest.mark.parametrize(("op", "phase"), [("tanh", "forward"), ("tanh_backward", "backward")])
def test_an_op_that_raises(project, op, phase):
    def refuse(*_):
        raise ArithmeticError("token=hunter2")

    with plant(getattr(aten, op).default, refuse):
        report = finite(project, "model(x).tanh().sum().backward()")
        project.run(report["repro"], "--tb=native").stdout.fnmatch_lines(["ArithmeticError*"])
    assert (blamed(report), report["culprit"]["cause"]) == ([("tanh", phase)], "exception")
    assert "\nArithmeticError: token=hunter2" in report["text"]
    assert report["repro_command"] in report["text"]
    assert not any(
        b"hunter2" in file.read_bytes() for file in project.path.glob("out/**/*.[jph]*") if file.is_file()
    )
    project.run(report["repro"]).assert_outcomes(passed=1)


def test_exceptions_stay_the_users_own(msprobe):
    model = MLP()
    with msprobe.finite(model):
        with pytest.raises(RuntimeError):
            model(KEEP)
        model(torch.ones(32))
    with pytest.raises(RuntimeError, match="shapes"), msprobe.finite(model) as check:
        model(KEEP)
    assert (check.report.culprit.op, check.report.repro.exists()) == ("linear", True)
    with pytest.raises(KeyError) as unrelated, msprobe.finite(model):
        raise KeyError(model(torch.ones(32)))
    assert not hasattr(unrelated.value, "__notes__")
    with pytest.raises(RuntimeError, match="probability"), msprobe.finite() as check:
        (-KEEP).sqrt().multinomial(1)
    assert blamed(check.report.to_dict()) == [("sqrt", "forward"), ("multinomial", "forward")]


def test_the_rank_where_it_was_born(project):
    project.write(
        """
        from fixtures.parallel import Net, nan_in_gelu, on_rank

        def run(msprobe):
            model = nn.parallel.DistributedDataParallel(Net())
            optimizer = torch.optim.SGD(model.parameters())
            with on_rank(1, nan_in_gelu()), msprobe.finite(model):
                for _ in range(2):
                    model(torch.randn(4, 24)).sum().backward()
                    optimizer.step()

        def test(msprobe):
            msprobe.spawn(run)
        """
    ).run("--msprobe-out=out").stdout.fnmatch_lines(["*0: no fault of its own"])
    reports = [json.loads(file.read_text()) for file in project.path.glob("out/reports/*.json")]
    assert [(blamed(r), r["culprit"]["rank"]) for r in reports] == [([("gelu", "forward")], 1)] * 2


class TestSaturation:
    """test_npu_checks.py starts it, along with its own."""

    __test__ = ON_DEVICE

    def test_a_clamped_result(self, msprobe, fault, monkeypatch):
        monkeypatch.setenv("INF_NAN_MODE_FORCE_DISABLE", "1")
        x = torch.full((4,), 6e4, dtype=torch.float16).npu()
        culprit = fault(lambda: (x.neg() * 2).abs())
        assert (culprit["op"], "clamps" in culprit["detail"], bool(culprit["repro"])) == ("mul", True, True)
        with msprobe.finite():
            x.masked_fill(x > 0, -65504) - 100
        torch.npu.clear_npu_overflow_flag()
