"""A fault in each of the most used ops is blamed on it, and its repro runs."""

import re

import pytest

from fixtures.mindspore_faults import plant, plant_backward
from tests.support.project import blamed

# x and y are [8, 16], and images are [2, 4, 8, 8].
OPS = {
    "add": "x + y",
    "sub": "x - y",
    "mul": "x * y",
    "div": "x / (y.abs() + 1)",
    "pow": "ops.pow(x, 3)",
    "neg": "-x",
    "abs": "x.abs()",
    "square": "ops.square(x)",
    "sqrt": "ops.sqrt(x * x + 1)",
    "rsqrt": "ops.rsqrt(x * x + 1)",
    "exp": "mint.exp(x)",
    "log": "ops.log(x * x + 1)",
    "sin": "ops.sin(x)",
    "cos": "ops.cos(x)",
    "erf": "ops.erf(x)",
    "maximum": "ops.maximum(x, y)",
    "minimum": "ops.minimum(x, y)",
    "where": "mint.where(x > 0, x, y)",
    "masked_fill": "x.masked_fill(y > 0, 2.0)",
    "tanh": "x.tanh()",
    "sigmoid": "mint.sigmoid(x)",
    "relu": "ops.relu(x)",
    "silu": "mint.nn.functional.silu(x)",
    "gelu": "ops.gelu(x, 'tanh')",
    "softmax": "ops.softmax(x)",
    "log_softmax": "ops.log_softmax(x)",
    "sum": "x.sum(1)",
    "mean": "x.mean(1)",
    "reduce_max": "ops.amax(x, 1)",
    "cum_sum": "ops.cumsum(x, 1)",
    "matmul": "mint.matmul(x, y.T)",
    "bmm": "ops.bmm(images[0], images[1])",
    "linear": "ops.dense(x, y)",
    "bias_add": "ops.bias_add(x, y[0])",
    "layer_norm": "nn.LayerNorm((16,))(x)",
    "group_norm": "nn.GroupNorm(2, 4)(images)",
    "batch_norm": "nn.BatchNorm2d(4).set_train()(images)",
    "conv2d": "nn.Conv2d(4, 6, 3)(images)",
    "max_pool": "nn.MaxPool2d(2, 2)(images)",
    "avg_pool": "nn.AvgPool2d(2, 2)(images)",
    "adaptive_avg_pool2d": "ops.adaptive_avg_pool2d(images, 2)",
    "gather": "ops.gather(x, ms.Tensor([3, 1, 1]), 0)",
    "cat": "ops.cat([x, y], 1)",
    "stack": "ops.stack([x, y])",
    "tile": "ops.tile(x, (2, 1))",
    "triu": "ops.triu(x)",
    "transpose": "ops.transpose(x, (1, 0))",
    "cast": "x.astype(ms.float16)",
}
SOURCE = """
def function(x, y, images):
    return {}

def test(msprobe):
    given = randn(8, 16), randn(8, 16), randn(2, 4, 8, 8)
    with {}, msprobe.shadow():
        ms.grad(function, (0, 1, 2))(*given)
"""


@pytest.mark.parametrize("op", OPS)
def test_forward(project, op):
    report = project.write(SOURCE.format(OPS[op], f"plant({op!r})")).check()
    assert blamed(report) == [(op, "forward")]
    assert "pytest_msprobe" not in project.reproduces(report, plant(op))


@pytest.mark.parametrize("op", OPS)
def test_backward(project, op):
    report = project.write(SOURCE.format(OPS[op], f"plant_backward({op!r})")).check()
    assert blamed(report) == [(op, "backward")]
    project.reproduces(report, plant_backward(op))


def test_a_golden_gives_a_repro_too(project):
    report = project.blames(
        """
        def test(msprobe):
            model = ports.Transformer()
            with when_changed(plant("softmax")), msprobe.golden(model):
                step(model, ports.tokens())()
        """,
        op="softmax",
        module="blocks.0.attention",
        cause="kernel",
    )
    assert report["culprit"]["location"].split(":")[0].endswith("ports.py")
    assert len(project.reproduces(report, plant("softmax")).splitlines()) < 50


@pytest.mark.parametrize(
    ("op", "fault"), [("sin", plant), ("matmul", plant), ("conv2d", plant), ("layer_norm", plant_backward)]
)
def test_shrinking(project, op, fault):
    report = project.shrinking().write(SOURCE.format(OPS[op], f"{fault.__name__}({op!r})")).check()
    before, after = re.search(r"shrunk +from ([\d,]+) elements to ([\d,]+)", report["text"]).groups()
    assert 4 * int(after.replace(",", "")) <= int(before.replace(",", ""))
    assert len(list((project.path / report["repro"]).glob("*.py"))) == 3
    project.reproduces(report, fault(op))


def test_own_op_without_a_reference_gets_no_property_test(project):
    """Once the kernel is right, a search might have nothing to compare such an op with."""
    project.pytester.makepyfile(own_exp="def grow(x):\n    return x.exp()")
    project.pytester.syspathinsert()
    source = """
        import own_exp

        def test(msprobe):
            msprobe.register_op(own_exp, "grow")
            with plant("exp"), msprobe.shadow():
                own_exp.grow(randn(8, 16))
        """
    report = project.shrinking().write(source).check()
    assert blamed(report) == [("grow", "forward")]
    files = sorted((project.path / report["repro"]).glob("*.py"))
    assert [file.stem.endswith("_small") for file in files] == [False, True]
    project.reproduces(report, plant("exp"))


def test_a_repro_runs_in_a_new_process_without_the_plugin(project):
    report = project.write(SOURCE.format(OPS["mul"], "plant('mul')")).check()
    project.run("-p", "no:msprobe", report["repro"], separately=True).assert_outcomes(passed=1)


def test_a_cell_with_its_own_gradient_says_that_it_has_no_repro(project):
    report = project.blames(
        """
        class Double(nn.Cell):
            def construct(self, x):
                return x * 2

            def bprop(self, x, out, dout):
                return (dout * (2.1 if CHANGED else 2),)

        def test(msprobe):
            model = nn.SequentialCell(nn.Dense(32, 8), Double(), nn.Dense(8, 8))
            with msprobe.golden(model):
                step(model, randn(4, 32))()
        """,
        op="double",
        module="1",
        phase="backward",
    )
    assert report["repro"] is None
    assert "none: it is a whole cell" in report["text"]


def test_fuzz(project):
    source = """
        def tail_unwritten(array):
            return np.where(np.arange(array.size).reshape(array.shape) < array.size // 8 * 8, array, 0)

        def test(msprobe):
            with when_changed(plant("sin", tail_unwritten)):
                msprobe.fuzz(ops.Sin(), randn(8, 16), examples=30)
        """
    project.write(source).passes()
    assert blamed(project.check(changed=True)) == [("sin", "forward")]
