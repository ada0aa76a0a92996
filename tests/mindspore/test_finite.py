"""msprobe.finite on MindSpore models."""

import mindspore as ms
import numpy as np
import pytest
from mindspore import amp, nn, ops

from fixtures import ports
from fixtures.mindspore_faults import plant
from pytest_msprobe import NumericalMismatch
from pytest_msprobe.frameworks.mindspore.private import executor
from tests.support.project import blamed

INF = float("inf")


def culprit_of(msprobe, function, model=None):
    with pytest.raises(NumericalMismatch) as failure, msprobe.finite(model):
        function()
    report = failure.value.report.to_dict()
    return report["culprit"] | {"repro": report["repro"]}


@pytest.mark.parametrize(
    ("kind", "batch"), [(ports.Transformer, ports.tokens), (ports.ConvNet, ports.images)]
)
def test_healthy_training_passes(msprobe, kind, batch):
    model = kind().set_train()
    step = ports.step(model, batch())
    optimizer = nn.SGD(model.trainable_params(), 0.01)
    unwatched = step()[0].asnumpy()
    with msprobe.finite(model) as check:
        loss, grads = step()
        optimizer(grads)
        step()
    assert loss.asnumpy() == unwatched
    assert check.report.compared > 100


def test_float16_overflow_in_attention(project):
    report = project.write(
        """
        def test(msprobe):
            model = ports.Transformer()
            attention = model.blocks[1].attention.to_float(ms.float16)
            for layer in (attention.query, attention.key):
                layer.weight.set_data(layer.weight * 400)
            with msprobe.finite(model):
                step(model, ports.tokens())()
        """
    ).check()
    [(op, phase)] = blamed(report)
    assert (op in ("matmul", "bmm"), phase, report["culprit"]["module"]) == (
        True,
        "forward",
        "blocks.1.attention",
    )
    assert "float16 ends at 65504" in report["text"]
    project.run(report["repro"]).stdout.fnmatch_lines(["E *elements are NaN or infinite"])


def test_wrong_kernel(project):
    def broken():
        return plant("tanh", lambda array: array * np.nan)

    project.write("def test(msprobe):\n  with msprobe.finite(model := MLP()): model(randn(4, 32))")
    with broken():
        report = project.check()
    assert blamed(report) == [("tanh", "forward")]
    assert "the kernel is wrong" in report["text"]
    project.reproduces(report, broken())


@pytest.mark.parametrize(
    "masked",
    [
        lambda x, keep: x.masked_fill(keep == 0, -INF),
        lambda x, keep: x + ops.triu(ops.full((4, 4), -INF, dtype=ms.float32), 1),
        lambda x, keep: x + keep.log(),
        lambda x, keep: x + (1 - keep) * -3e38 + (1 - keep) * -3e38,
        lambda x, keep: x + ms.Tensor(np.triu(np.full((4, 4), -INF, "f"), 1)),
    ],
)
def test_masks_pass(msprobe, masked):
    x = ports.randn(4, 4)
    keep = ms.Tensor(np.tri(4, dtype="f"))
    with msprobe.finite():
        ms.grad(lambda x: ops.softmax(masked(x, keep)).square().sum())(x)


def test_births_and_what_comes_from_outside(msprobe):
    x = ports.randn(4, 32)
    model = ports.MLP()
    culprit = culprit_of(msprobe, lambda: ops.log_softmax(x.masked_fill(x < 9, -INF)))
    assert (culprit["op"], "masked completely" in culprit["detail"]) == ("log_softmax", True)
    culprit = culprit_of(msprobe, lambda: ms.grad(lambda x: (x * 0).sqrt().sum())(x))
    assert (culprit["op"], culprit["phase"], bool(culprit["repro"])) == ("sqrt", "backward", True)
    spoiled = x * np.nan
    assert culprit_of(msprobe, lambda: model(spoiled), model)["detail"] == "is given NaN in an input"
    model.down.bias.set_data(model.down.bias * np.nan)
    assert culprit_of(msprobe, lambda: model(x), model)["detail"] == "is given NaN in the parameter down.bias"


def test_loss_scaler(msprobe):
    x = ports.randn(4, 32)

    def train(model, scaler, steps, skips=True, extra=lambda y: 0):
        optimizer = nn.SGD(model.trainable_params(), 0.01)

        def loss():
            y = model(x).astype(ms.float32)
            return scaler.scale(y.square().mean() + extra(y))

        for _ in range(steps):
            grads = scaler.unscale(ms.grad(loss, None, model.trainable_params())())
            if (finite := amp.all_finite(grads)) or not skips:
                optimizer(grads)
            scaler.adjust(finite)

    model = nn.Dense(32, 4).to_float(ms.float16)
    with msprobe.finite(model) as check:
        train(model, amp.DynamicLossScaler(2.0**30, 2**10, 100), 4)
    assert check.report.notes == ["gradients overflowed in 2 of 4 steps, under a loss scaler"]
    scaler = amp.StaticLossScaler(8.0)
    assert (
        culprit_of(msprobe, lambda: train(model, scaler, 2, extra=lambda y: (y * 0).sqrt().sum()))["op"]
        == "sqrt"
    )
    scaler = amp.StaticLossScaler(2.0**30)
    assert (
        "did not keep it out" in culprit_of(msprobe, lambda: train(model, scaler, 1, False), model)["detail"]
    )


def test_an_op_that_raises(project):
    report = project.write(
        """
        def test(msprobe):
            model = MLP()
            with msprobe.finite(model):
                with pytest.raises(ValueError):
                    ops.add(randn(2), randn(3))
                step(model, randn(4, 31))()
        """
    ).check("--tb=native")
    assert (report["culprit"]["module"], report["culprit"]["cause"]) == ("up", "exception")
    assert report["repro_command"] in report["text"]
    project.run(report["repro"], "--tb=native").stdout.fnmatch_lines([f"{report['culprit']['detail']}*"])
    assert not executor.grad_flag()
