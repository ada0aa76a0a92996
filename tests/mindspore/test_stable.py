"""The stability check, on MindSpore."""

import itertools

import numpy as np
import pytest

from fixtures.mindspore_faults import plant
from tests.support.project import blamed

SOURCE = """
from tests.mindspore.test_stable import unsteady

def one_pass(x):
    return (x * x).mean(-1, keep_dims=True) - x.mean(-1, keep_dims=True) ** 2

def two_pass(x):
    return (x - x.mean(-1, keep_dims=True)).square().mean(-1, keep_dims=True)

class Ops:
    def variance(x):
        return one_pass(x.float())

class Norm(nn.Cell):
    def __init__(self, variance):
        super().__init__()
        self.variance = variance

    def construct(self, x):
        x = x + 300
        return (x - x.mean(-1, keep_dims=True)) * ops.rsqrt(self.variance(x) + 1e-5)

def test(msprobe):
    model, x = ports.Transformer(16, 8), randn(16, 64)
    {}
    with {}, msprobe.stable(model, {}):
        {}
"""
STEP = "step(model, ports.tokens(length=8))()"


def check(project, body, setup="", options="", fault="nullcontext()"):
    return project.write(SOURCE.format(setup, fault, options, body)).check()


def unsteady(op):
    calls = itertools.count()
    return plant(op, lambda array: np.nextafter(array, 2 * array) if next(calls) % 2 else array)


def test_a_variance_by_hand(project):
    report = check(
        project,
        STEP,
        "model.blocks[0].norm2, model.norm = Norm(two_pass), Norm(one_pass)",
        "modules=['norm', 'blocks.0']",
    )
    assert blamed(report) == [("sub", "forward")]
    assert [report["culprit"][key] for key in ("module", "cause", "count")] == ["norm", "unstable", 1]
    project.run(report["repro"]).assert_outcomes(failed=1)


@pytest.mark.parametrize(
    ("body", "op"),
    [
        ("one_pass((x + 30).half())", "sub"),
        ("one_pass((x[:1] * 0.01 + 64).half())", "sub"),  # both terms have the same bits
        ("Ops.variance(x + 1000)", "variance"),
        ("ops.matmul((x * 100).half(), (x * 100).half().T)", "matmul"),
    ],
)
def test_unstable_ops(project, body, op):
    report = check(project, body, "msprobe.register_op(Ops, 'variance')")
    assert blamed(report) == [(op, "forward")]
    assert report["culprit"]["cause"] == "unstable"


def test_a_nondeterministic_kernel(project):
    report = check(project, "ops.sigmoid(x).sum()", fault="unsteady('sigmoid')")
    assert blamed(report) == [("sigmoid", "forward")]
    assert report["culprit"]["cause"] == "nondeterministic"
    project.reproduces(report, unsteady("sigmoid"))


def test_a_half_accumulator(project):
    fault = "plant('mean', lambda array: array.astype('f2').astype('f4'))"
    assert blamed(check(project, "x.mean(-1)", options="perturb='swap'", fault=fault)) == [
        ("mean", "forward")
    ]


def test_healthy_training(project):
    setup = "model = ports.ConvNet().set_train(); optimizer = nn.Adam(model.trainable_params())"
    body = "optimizer(step(model, ports.images())()[1]), x - x, one_pass(x), ops.dropout(x), ops.rand(4)"
    report = check(project, body, setup, "perturb=['repeat', 'precision', 'noise', 'bit', 'swap']")
    assert report["passed"]
    assert report["coverage"]["compared"] > 20
