"""Shadow checks and comparisons of MindSpore models."""

import pytest

from tests.support.project import blamed

SHADOW = """
def function(x, y, images):
    return {}

def test(msprobe):
    given = [randn(*shape, dtype=ms.{}) for shape in [(8, 16), (8, 16), (2, 4, 8, 8)]]
    with msprobe.shadow():
        ms.grad(function, (0, 1, 2))(*given)
"""


@pytest.mark.parametrize(
    "model", ["ports.ConvNet().set_train(), ports.images()", "ports.Transformer(), ports.tokens()"]
)
def test_sound_models_pass(project, model):
    report = project.write(
        f"""
        def test(msprobe):
            model, batch = {model}
            with msprobe.shadow(model):
                step(model, batch)()
        """
    ).passes()
    assert report["coverage"]["compared"] == report["coverage"]["calls"] > 20


@pytest.mark.parametrize("dtype", ["float32", "float16"])
@pytest.mark.parametrize(
    "expression",
    [
        "ops.bmm(images[0], images[1])",
        "images[:, 0] * images[:, 1]",
        "(lambda a, b: a.exp() * b)(mint.narrow(x, 1, 0, 8), mint.narrow(x, 1, 8, 8))",
        "(lambda a, b: a.exp() * b.sin() + y[:, :8])(*(mint.narrow(x * 0, 1, n, 8) for n in (0, 8)))",
        "(lambda z: (lambda a, b: a * y[:, :8] + b)(z[:, :8], z[:, 8:]))(x * 0)",
        "images.swapaxes(2, 3) * images.permute(0, 1, 2, 3)",
        "(lambda a, b: a * b.exp())(*mint.chunk(x, 2, 1))",
        "x * x + x",
        "ops.cross_entropy(x, ms.Tensor(np.arange(8, dtype='i4')))",
        "ops.topk(x, 3)[0]",
        "ops.log_softmax(x[:, :3] * 0.3).square()",
    ],
)
def test_each_gradient_goes_to_its_own_call(project, expression, dtype):
    project.write(SHADOW.format(expression, dtype)).passes()


def test_a_stock_kernel_that_is_off(project):
    """From 5 on, the CPU's tanh is 1, which is 1e-4 too much."""
    report = project.write(SHADOW.format("ops.tanh(x * 0.1 + 5.2)", "float32")).check()
    assert blamed(report)[0] == ("tanh", "forward")


@pytest.mark.parametrize("op", ["zeros", "ones"])
def test_an_op_with_no_input(project, op):
    source = f"""
        def test(msprobe):
            with when_changed(plant({op!r})), msprobe.shadow():
                ops.{op}((3, 4))
        """
    project.write(source).passes()
    assert blamed(project.check(changed=True)) == [(op, "forward")]


def test_lstm(project):
    source = """
        def test(msprobe):
            model, x = nn.LSTM(4, 6, 2), randn(5, 3, 4)
            with when_changed(plant("lstm")), msprobe.shadow(model):
                ms.grad(lambda: model(x)[0].square().sum(), None, model.trainable_params())()
        """
    rows = project.write(source).passes()["ops"]
    assert {row["status"] for row in rows if (row["op"], row["phase"]) == ("lstm", "backward")} == {"passed"}
    assert blamed(project.check(changed=True))[0] == ("lstm", "forward")


def test_what_has_no_reference_is_not_compared(project):
    report = project.write(SHADOW.format("ops.rand((8, 16)) * x", "float32")).passes()
    [gap] = report["coverage"]["not_compared"]
    assert "uniform" in gap["op"]


def test_a_reference_of_your_own(project):
    source = """
        class Mine:
            @staticmethod
            def swish(x):
                return x * (x * (1.01 if CHANGED else 1)).sigmoid()

        def test(msprobe):
            msprobe.register_op(Mine, "swish")
            msprobe.register_reference("swish", lambda x: x / (1 + (-x).exp()))
            with msprobe.shadow():
                ms.grad(Mine.swish)(randn(8, 16))
        """
    project.write(source).passes()
    assert blamed(project.check(changed=True))[0] == ("swish", "forward")


def test_compare_with_float16(project):
    source = """
        def test(msprobe):
            model = MLP()
            before = model.up.weight.asnumpy().copy()
            with when_changed(plant("tanh", lambda a: a * 1.05 if a.dtype == "f2" else a)):
                msprobe.compare(model, (randn(16, 32),), target=ms.float16, backward=True)
            assert (model.up.weight.asnumpy() == before).all()
        """
    assert "backward" in {row["phase"] for row in project.write(source).passes()["ops"]}
    assert blamed(project.check(changed=True))[0] == ("tanh", "forward")


def test_compare_with_a_rewrite(project):
    source = """
        def test(msprobe):
            rewrite = lambda x: x * (x * (1.01 if CHANGED else 1)).sigmoid()
            msprobe.compare(rewrite, (randn(16, 32),), reference=nn.SiLU(), backward=True)
        """
    project.write(source).passes()
    assert not project.check(changed=True)["passed"]


def test_an_absent_ascend(project):
    project.write("def test(msprobe):\n    msprobe.compare(MLP(), (randn(4, 32),), target='npu')")
    result = project.run("-rs")
    result.assert_outcomes(skipped=1)
    result.stdout.fnmatch_lines(["*cannot load its Ascend plugin: install CANN*"])
    project.error("*cannot load its Ascend plugin*", arguments=["--msprobe-device=npu"])


def test_the_device_fixture(project):
    project.write(
        """
        def test(msprobe, msprobe_device):
            with msprobe.shadow():
                randn(8).sin()
        """
    )
    project.run("--msprobe-device=cpu").assert_outcomes(passed=1)


def test_a_loss_scaler_is_no_fault(project):
    project.write("""
        def test(msprobe):
            scaler = ms.amp.DynamicLossScaler(16, 2, 100)
            with msprobe.shadow():
                ms.grad(lambda x: scaler.scale(x.square().sum()))(randn(4))
                ops.assign(ms.Parameter(ms.Tensor(2.0)), ms.Tensor(0.0))
    """).passes()
