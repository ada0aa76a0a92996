"""Goldens of MindSpore's eager mode."""

import pytest

from tests.support.project import ops

GOLDEN = """
def test(msprobe):
    model = {model}
    with {fault}, msprobe.golden(model, {options}):
        step(model, {batch})()
"""
MODELS = {
    "mlp": {"model": "MLP()", "batch": "randn(16, 32)"},
    "convnet": {"model": "ports.ConvNet().set_train()", "batch": "ports.images()"},
    "transformer": {"model": "ports.Transformer()", "batch": "ports.tokens()"},
}


def golden(fault="nullcontext()", options="", model="mlp"):
    return GOLDEN.format(fault=f"when_changed({fault})", options=options, **MODELS[model])


@pytest.mark.parametrize("level", ["mix", "api", "module", "kernel"])
@pytest.mark.parametrize("model", MODELS)
def test_other_rounding_passes(project, model, level):
    project.passes(golden("rounded_otherwise()", f"level={level!r}", model))
    assert any(row["error"] for row in project.passes(changed=True)["ops"])


@pytest.mark.parametrize("model", MODELS)
def test_watching_changes_no_bit_and_leaves_nothing_behind(project, model):
    source = """
        def run(context):
            np.random.seed(0), ms.set_seed(0), ms.manual_seed(0)
            model = nn.SequentialCell({model}, nn.Dropout(p=0.5).set_train())
            with context(model):
                loss, grads = step(model, {batch})()
            return [t.asnumpy().tobytes() for t in (loss, *grads, *model.get_parameters(), ops.randn(4))]

        def test(msprobe):
            patched = lambda: (nn.Cell.__call__, ms.Tensor.__getitem__, ms.MsDispatchMode.__enter__)
            before, plain = patched(), run(nullcontext)
            assert run(msprobe.golden) == run(msprobe.shadow) == plain
            assert patched() == before
        """
    project.write(source.format(**MODELS[model])).record(separately=model == "convnet")
    project.run().assert_outcomes(passed=1)


@pytest.mark.parametrize(
    ("model", "fault", "op", "module", "phase"),
    [
        ("mlp", "plant", "layer_norm", "norm", "forward"),
        ("mlp", "plant_backward", "tanh", "act", "backward"),
        ("convnet", "plant", "max_pool", "pool", "forward"),
        ("convnet", "plant_backward", "batch_norm", "down.norm", "backward"),
        ("transformer", "plant", "erf", "blocks.0.act", "forward"),
        ("transformer", "plant_backward", "softmax", "blocks.1.attention", "backward"),
    ],
)
def test_blame(project, model, fault, op, module, phase):
    source = golden(f"{fault}({op!r})", model=model)
    project.blames(source, op=op, module=module, phase=phase, cause="kernel")


def test_blame_at_the_module_level(project):
    project.blames(golden("plant('tanh')", "level='module'"), op="tanh", module="act")


def test_names(project):
    report = project.passes(golden())
    names = {row["name"] for row in report["ops"]}
    assert {"norm/layer_norm", "norm/layer_norm.backward", "act.output", "output", "norm.gamma.grad"} <= names
    assert report["modules"]["up"] == "Dense"


def test_every_way_to_call_an_op(project):
    report = project.passes(
        """
        def test(msprobe):
            x = randn(4, 8)
            with msprobe.golden():
                ops.Sin()(x), ops.cos(x), mint.exp(x), x.tanh(), x * x, x[1:], x.sum()
        """
    )
    assert ops(report) == ["sin", "cos", "exp", "tanh", "mul", "getitem", "sum"]


@pytest.mark.parametrize(
    "call",
    [
        "ms.grad(f)(x)",
        "ms.value_and_grad(f)(x)",
        "ms.grad(lambda x: (f(x), x * 2), has_aux=True)(x)",
        "ops.GradOperation(get_all=True)(f)(x)",
        "ms.vjp(f, x)[1](ms.Tensor(1.0))",
        "ms.grad(lambda x: ms.grad(f)(x).square().sum())(x)",
    ],
)
def test_every_way_to_take_a_gradient(project, call):
    source = f"""
        def f(x):
            return ops.sin(x * x).sum()

        def test(msprobe):
            x = randn(4, 8)
            with when_changed(plant_backward("sin")), msprobe.golden():
                {call}
        """
    project.blames(source, op="sin", phase="backward")


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        ("model.norm.gamma.set_data(model.norm.gamma * 1.01)", {"cause": "parameters", "module": "norm"}),
        ("x = x * 1.01", {"cause": "inputs"}),
        ("model.norm.layer_norm = ops.LayerNorm(-1, -1, 1e-2)", {"cause": "arguments", "op": "layer_norm"}),
        ("model.act = nn.Sigmoid()", {"cause": "structure", "module": "act"}),
    ],
)
def test_causes(project, change, expected):
    source = f"""
        def test(msprobe):
            model, x = MLP(), randn(16, 32)
            if CHANGED:
                {change}
            with msprobe.golden(model):
                step(model, x)()
        """
    project.blames(source, **expected)


def test_the_first_nan(project):
    source = golden("plant('tanh', lambda array: np.where(array > 0.9, np.nan, array))")
    project.blames(source, op="tanh", cause="non-finite")


def test_wrap(project):
    source = """
        def test(msprobe, request):
            fault = when_changed(plant("tanh"))
            fault.__enter__()
            request.addfinalizer(lambda: fault.__exit__(None, None, None))
            msprobe.wrap(MLP())(randn(16, 32))
        """
    project.blames(source, op="tanh", module="act")


@pytest.mark.parametrize(
    ("options", "forward", "backward"),
    [
        ("ops='tanh'", {"tanh"}, {"tanh"}),
        ("modules='norm'", {"layer_norm"}, {"layer_norm"}),
        ("modules=['norm', 'act'], exclude='tanh'", {"layer_norm"}, {"layer_norm"}),
        ("between=('norm', 'act')", {"layer_norm", "tanh"}, {"layer_norm", "tanh"}),
        ("ops='tanh', phase='forward'", {"tanh"}, set()),
        ("ops='tanh', phase='backward'", set(), {"tanh"}),
    ],
)
def test_filters(project, options, forward, backward):
    project.passes(golden("rounded_otherwise()", options))
    report = project.passes(changed=True)
    assert (set(ops(report)), set(ops(report, "backward"))) == (forward, backward)


@pytest.mark.parametrize(("store", "passes"), [("tensor", False), ("checksum", False), ("structure", True)])
def test_stores(project, store, passes):
    project.passes(golden("plant('tanh')", f"store={store!r}"))
    report = project.check(changed=True)
    assert report["passed"] if passes else report["culprit"]["op"] == "tanh"


TRAINING = """
def test(msprobe):
    model = nn.SequentialCell(MLP(), nn.Dropout(p=0.5)).set_train()
    optimizer = {optimizer}
    with {fault}, msprobe.golden(model, {options}) as check:
        for number in range(3):
            loss, grads = step(model, randn(16, 32))()
            check.save(loss, "loss")
            {change}
            optimizer(grads)
            check.step()
"""


def training(optimizer="nn.Adam(model.trainable_params())", fault="nullcontext()", options="", change="pass"):
    return TRAINING.format(optimizer=optimizer, fault=fault, options=options, change=change)


@pytest.mark.parametrize(
    "optimizer",
    [
        "nn.Adam(model.trainable_params())",
        "nn.AdamWeightDecay(model.trainable_params())",
        "nn.Momentum(model.trainable_params(), 0.1, 0.9)",
        "nn.SGD(model.trainable_params())",
    ],
)
def test_training(project, optimizer):
    project.passes(training(optimizer, "when_changed(rounded_otherwise())"))
    report = project.passes(changed=True)
    states = [(row["step"], row["name"]) for row in report["ops"] if row["kind"] == "state"]
    assert {(step, "0.up.weight") for step in range(3)} <= set(states)


def test_a_fault_in_a_later_step(project):
    change = "if CHANGED and number == 1: grads = (*grads[:-1], -grads[-1])"
    project.blames(training(change=change), op="neg", step=1)


def test_another_learning_rate(project):
    optimizer = "nn.Adam(model.trainable_params(), 1e-3 * (1 + CHANGED))"
    report = project.blames(training(optimizer), op="adam", cause="arguments", step=0)
    assert "learning_rate: 0.001 -> 0.002" in report["text"]


def test_another_setting_of_the_optimizer(project):
    optimizer = "nn.Adam(model.trainable_params(), beta2=0.99 if CHANGED else 0.999)"
    assert "beta2" in project.blames(training(optimizer), op="adam", cause="arguments")["text"]


def test_the_dropout_of_the_stock_attention_is_seeded(project):
    project.passes(
        """
        def test(msprobe):
            model = nn.TransformerEncoderLayer(8, 2, 16, dropout=0.5).set_train()
            with msprobe.golden(model):
                step(model, randn(6, 2, 8))()
        """
    )


def test_steps(project):
    rows = project.passes(training(options="steps=1"))["ops"]
    assert {row["step"] for row in rows if row["kind"] == "op"} == {1}
    assert {row["step"] for row in rows if row["op"] == "grad"} == {0, 1, 2}


def test_dropout_off(project):
    project.passes(training(options="dropout=False", change="CHANGED and ms.set_seed(number)"))
    project.write(
        """
        def test(msprobe):
            x = randn(64)
            with msprobe.golden(dropout=False):
                assert (nn.Dropout(p=0.5).set_train()(x) == x).all()
        """
    ).record()


def test_another_seed_is_randomness(project):
    source = """
        def test(msprobe):
            x = randn(64)
            ms.set_seed(1 + CHANGED)
            with msprobe.golden():
                ops.randn(64) + x
        """
    project.blames(source, cause="randomness")


def test_save(project):
    source = """
        def test(msprobe):
            def function(x):
                check.save({"hidden": (hidden := x.sin()), "scale": 2 + CHANGED}, "mine")
                return hidden.square().sum()

            with msprobe.golden(ops="sin") as check:
                ms.grad(function)(randn(4, 8))
        """
    report = project.blames(source, name="mine")
    assert "mine.grad" in {row["name"] for row in report["ops"]}


def test_seeding(project):
    project.write(
        """
        drawn = []

        @pytest.mark.parametrize("turn", range(2))
        def test(msprobe, turn):
            dropped = nn.Dropout(p=0.5).set_train()(ops.ones(64))
            tensors = nn.Dense(4, 4).weight, ops.randn(4), ops.rand(4), dropped
            drawn.append([tensor.asnumpy().tobytes() for tensor in tensors])
            assert drawn[0] == drawn[-1]

        def test_restored():
            assert ms.get_seed() is None
        """
    )
    project.run(separately=True).assert_outcomes(passed=3)


def test_a_test_may_import_mindspore_and_choose_its_device(project):
    project.pytester.makepyfile(
        test_model="""
        def test(msprobe):
            import mindspore as ms

            ms.set_device("CPU")
            model = ms.nn.Dense(8, 8)
            with msprobe.golden(model):
                model(ms.ops.randn(4, 8) + 1)
        """
    )
    project.record(separately=True)
    assert "Traceback" not in project.passes(separately=True)["text"]


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float64"])
def test_dtypes(project, dtype):
    report = project.passes(
        f"""
        def test(msprobe):
            x = randn(16, 32).astype(ms.{dtype})
            with msprobe.golden():
                ms.grad(lambda x: (x * x + x).astype(ms.float32).sum())(x)
        """
    )
    assert {row["dtype"] for row in report["ops"] if row["op"] == "mul"} == {dtype}


def test_ops_of_your_own(project):
    source = """
        class Cube(ms._Function):
            @staticmethod
            def forward(ctx, x):
                ctx.x = x
                return x * x * x

            @staticmethod
            def backward(ctx, grad):
                return grad * ctx.x * ctx.x * (2.9 if CHANGED else 3)

        class Mine:
            @staticmethod
            def swish(x):
                return x * x.sigmoid()

        def test(msprobe):
            msprobe.register_op(Mine, "swish")
            with msprobe.golden():
                ms.grad(lambda x: Mine.swish(Cube.apply(x)).sum())(randn(4, 8))
        """
    assert ops(project.blames(source, op="Cube", phase="backward")) == ["Cube", "swish", "sum"]


@pytest.mark.parametrize("fault", ["plant", "plant_backward"])
def test_recompute(project, fault):
    source = f"""
        def test(msprobe):
            model = nn.SequentialCell(nn.Dense(32, 32), MLP())
            model[1].recompute()
            with when_changed({fault}("tanh")), msprobe.golden(model):
                step(model, randn(16, 32))()
        """
    project.blames(source, op="tanh", module="1.act")


def test_two_checks_at_once(project):
    project.write(
        """
        def test(msprobe):
            model = MLP()
            with when_changed(plant("tanh")), msprobe.golden(model), msprobe.shadow(model):
                step(model, randn(16, 32))()
        """
    ).record()
    project.run().assert_outcomes(passed=1)
    project.run(changed=True).stdout.fnmatch_lines(["*NumericalMismatch: tanh (forward)*"])


def test_an_error_of_the_model_is_its_own(project):
    project.write(
        """
        def test(msprobe):
            model = MLP()
            with pytest.raises((ValueError, RuntimeError)), msprobe.shadow(model):
                model(randn(16, 31))
            with msprobe.golden(model):
                step(model, randn(16, 32))()
        """
    ).record()
    project.passes()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("summaries='device'", "*summaries='device' works for torch only*"),
        ("kernel_dump='tanh'", "*kernel_dump= works for torch only*"),
        ("ops='tahn'", "*tahn*"),
    ],
)
def test_bad_options(project, options, message):
    project.write(golden(options=options)).error(message, arguments=["--msprobe-golden"])


def test_an_empty_capture_is_an_error(project):
    project.write("def test(msprobe):\n    with msprobe.golden(MLP()):\n        pass")
    project.error("*recorded nothing*", arguments=["--msprobe-golden"])
