"""Code under ms.jit and in graph mode. No dispatch mode reaches a graph, so the faults are in the model."""

import json

import pytest

MODEL = """
FAULT = os.environ.get("FAULT") if CHANGED else None
RATE = 1.1e-3 if FAULT == "rate" else 1e-3

class Squash(nn.Cell):
    def __init__(self):
        super().__init__()
        self.scale = 1.01 if FAULT == "cell" else 1.0

    def construct(self, x):
        return ops.sigmoid(x) * self.scale

class Double(nn.Cell):
    def __init__(self):
        super().__init__()
        self.slope = 2.02 if FAULT == "gradient" else 2.0

    def construct(self, x):
        return x * 2

    def bprop(self, x, out, dout):
        return (dout * self.slope,)

class Block(nn.Cell):
    def __init__(self):
        super().__init__()
        self.dense, self.norm = nn.Dense(32, 32), nn.LayerNorm((32,))
        self.squash, self.double = Squash(), Double()
        self.share = 0.51 if FAULT == "between" else 0.5

    def construct(self, x):
        return self.double(self.squash(self.norm(self.dense(x) + x * self.share)))

class Net(nn.Cell):
    def __init__(self):
        super().__init__()
        self.first, self.block, self.last = nn.Dense(32, 32), Block(), nn.Dense(32, 8)

    def construct(self, x):
        return self.last(self.block(self.first(x)))

class Jitted(Net):
    @ms.jit
    def construct(self, x):
        return self.last(self.block(self.first(x)))

class Loss(nn.Cell):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def construct(self, x):
        return self.model(x).square().mean()

@pytest.fixture
def graph_mode():
    ms.set_context(mode=ms.GRAPH_MODE)
    yield
    ms.set_context(mode=ms.PYNATIVE_MODE)

def batch():
    x = np.random.standard_normal((16, 32)).astype("f")
    return ms.Tensor(np.nextafter(x, 2 * x) if FAULT == "rounding" else x)

def jitted_cell():
    model = Jitted()
    return model, ms.value_and_grad(Loss(model), None, model.trainable_params())

def jitted_loss():
    model = Net()

    @ms.jit
    def loss(x):
        return model(x).square().mean()

    return model, ms.value_and_grad(loss, None, model.trainable_params())

def jitted_step():
    model = Net()
    differentiated = ms.value_and_grad(Loss(model), None, model.trainable_params())

    @ms.jit
    def whole(x):
        return differentiated(x)

    return model, whole

def graph():
    model = Net()
    return model, ms.value_and_grad(Loss(model), None, model.trainable_params())

eager = graph

def graph_training():
    model = Net()
    return model, nn.TrainOneStepCell(Loss(model), nn.Adam(model.trainable_params(), RATE))
"""
FAULTS = {
    "cell": ("block.squash", "forward"),
    "between": ("block", "forward"),
    "gradient": ("block.double", "backward"),
}


def write(project, way, options="", check="golden"):
    return project.write(
        f"""{MODEL}
def test(msprobe{", graph_mode" if way.startswith("graph") else ""}):
    model, run = {way}()
    with msprobe.{check}(model, {options}):
        run(batch())
"""
    )


def place(report):
    return report["culprit"] and (report["culprit"]["module"], report["culprit"]["phase"])


@pytest.mark.parametrize(
    ("way", "level"), [("jitted_cell", "mix"), ("jitted_step", "module"), ("graph_training", "mix")]
)
def test_cells(project, way, level):
    write(project, way, f"level={level!r}").record()
    names = {row["name"] for row in project.passes(changed=True, FAULT="rounding")["ops"]}
    assert {"block.norm.output", "block.output", "block.dense.weight.grad"} <= names
    assert {fault: place(project.check(changed=True, FAULT=fault)) for fault in FAULTS} == FAULTS
    if way == "graph_training":
        assert project.check(changed=True, FAULT="rate")["culprit"]["op"] == "update"


@pytest.mark.parametrize("way", ["jitted_cell", "jitted_step", "graph"])
def test_watching_changes_no_bit(project, way):
    project.write(
        f"""{MODEL}
def test(msprobe{", graph_mode" if way.startswith("graph") else ""}):
    (model, run), x = {way}(), batch()

    def bits():
        loss, grads = run(x)
        return [tensor.asnumpy().tobytes() for tensor in (loss, *grads)]

    before = bits()
    with msprobe.golden(model) as check:
        assert bits() == before
    assert "block.norm.output" in set(check.report.to_dataframe().name)
    assert bits() == before
"""
    ).record()


SHAPES = {
    "containers": """
        for layer in self.layers:
            x = layer(x)
        return self.stack(x)
    """,
    "a branch": """
        x = self.layers[0](x)
        if x.sum() > -1e6:
            x = self.layers[1](x=x)
        else:
            x = self.stack(x)
        return self.stack(x)
    """,
    "a loop": """
        turn = ops.zeros((), ms.int32)
        while turn < 2:
            x, turn = self.layers[1](self.layers[0](x)), turn + 1
        return self.stack(x)
    """,
}
SHAPED = """
class Net(nn.Cell):
    def __init__(self):
        super().__init__()
        self.layers = nn.CellList([nn.Dense(8, 8), nn.LeakyReLU(0.1 if CHANGED else 0.2)])
        self.stack = nn.SequentialCell(nn.Dense(8, 8), nn.Sigmoid())

    def construct(self, x):{}

def test(msprobe):
    model = Net()

    @ms.jit(capture_mode={!r})
    def loss(x):
        return model(x).square().mean()

    with msprobe.golden(model):
        for _ in range(2):
            ms.grad(loss, None, model.trainable_params())(randn(4, 8))
"""


@pytest.mark.parametrize("shape", SHAPES)
def test_cells_in_containers_and_under_control_flow(project, shape):
    project.write(SHAPED.format(SHAPES[shape], "ast")).record()
    report = project.check(changed=True)
    assert (report["culprit"]["module"], report["culprit"]["cause"]) == ("layers.1", "arguments")
    assert {"stack.1.output", "stack.0/linear.backward"} <= {row["name"] for row in report["ops"]}


@pytest.mark.parametrize("mode", ["bytecode", "trace"])
def test_other_capture_modes_run_eagerly_and_say_so(project, mode):
    report = project.blames(SHAPED.format(SHAPES["containers"], mode), module="layers.1", phase="forward")
    assert any("ran eagerly" in note for note in report["notes"])


def test_shadow(project):
    report = write(project, "jitted_loss", check="shadow").check()
    assert report["culprit"] is None
    assert {"loss", "construct"} < {one["op"] for one in report["unverified"]}
    assert "layer_norm" in {row["op"] for row in report["ops"] if row["status"] == "passed"}


def test_a_function_without_cells_is_one_op(project):
    source = """
        SCALE = 1.01 if CHANGED else 1.0

        @ms.jit
        def swish(x):
            return x * ops.sigmoid(x * SCALE)

        def test(msprobe):
            with msprobe.golden():
                ms.grad(swish)(randn(8, 16))
        """
    project.blames(source, op="swish", phase="forward")


@pytest.mark.parametrize("way", ["jitted_loss", "graph"])
def test_kernels(project, way):
    project.configure('[tool.pytest-msprobe]\nshrink_seconds = 0\nmindspore_dump = "kernels"')
    write(project, way, "level='kernel'").record(separately=True)
    report = project.passes(changed=True, FAULT="rounding", separately=True)
    places = {(row["module"], row["op"], row["phase"]) for row in report["ops"]}
    for phase in ("forward", "backward"):
        assert {("block.norm", "layer_norm", phase), ("block.squash", "sigmoid", phase)} <= places
    culprit = project.check(changed=True, FAULT="between", separately=True)["culprit"]
    assert (culprit["module"], culprit["op"]) == ("block", "mul")
    assert culprit["location"].startswith("test_model.py:")


def test_a_dump_that_is_set_up_too_late_is_an_error(project):
    project.write(
        f"""{MODEL}
def test(msprobe):
    model = Jitted()
    model(batch())
    with msprobe.golden(model, level="kernel"):
        model(batch())
"""
    )
    project.error(
        '*holds no kernel*mindspore_dump = "kernels"*', arguments=["--msprobe-golden"], separately=True
    )


def test_the_exception_dump_is_set_up(project):
    project.configure('[tool.pytest-msprobe]\nmindspore_dump = "exceptions"')
    project.write(
        """
        import shutil

        def test():
            shutil.copy(os.environ["MINDSPORE_DUMP_CONFIG"], "settings.json")
        """
    )
    project.run("--msprobe-out=out", separately=True).assert_outcomes(passed=1)
    settings = json.loads((project.path / "settings.json").read_text())["common_dump_settings"]
    assert (settings["op_debug_mode"], settings["path"]) == (4, str(project.path / "out/exceptions"))


def test_a_misspelt_dump(project):
    project.configure('[tool.pytest-msprobe]\nmindspore_dump = "kernel"')
    project.write("def test(): pass").error("*pyproject.toml*mindspore_dump cannot be 'kernel'*kernels*")
