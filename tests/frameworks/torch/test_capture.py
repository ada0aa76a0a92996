"""Levels, stores, filters and the other options of a check."""

import pytest

from fixtures.faults import aten
from fixtures.small import scaled
from tests.support.project import ops

STEP = """
    import re

    def test(msprobe):
        model, x = nn.Sequential(MLP(), MLP()), torch.randn(8, 32, requires_grad=True)
        with when_changed(scaled(aten.{fault}.default)), msprobe.golden(model, {options}):
            model(x).square().sum().backward()
"""


def step(options="", fault="gelu"):
    return STEP.format(options=options, fault=fault)


def names(report, kind):
    return {row["name"] for row in report["ops"] if row["kind"] == kind}


@pytest.mark.parametrize("store", ["fingerprint", "tensor", "checksum"])
@pytest.mark.parametrize("level", ["module", "api", "mix", "kernel", "L0", "L1", "L2"])
def test_forward_fault_at_every_level(project, level, store):
    report = project.blames(
        step(f"level={level!r}, store={store!r}"), op="gelu", module="0.act", phase="forward", cause="kernel"
    )
    assert report["culprit"]["location"].startswith("fixtures/small.py:")
    assert {fault["name"] for fault in report["other_faults"]} <= {"1.act/gelu"}
    assert ("add" in ops(report)) == (level not in ("module", "L0"))
    assert bool(names(report, "module")) == (level in ("module", "L0", "mix"))


@pytest.mark.parametrize("store", ["fingerprint", "tensor"])
@pytest.mark.parametrize("level", ["module", "api", "mix", "kernel"])
def test_backward_fault_at_every_level(project, level, store):
    source = step(f"level={level!r}, store={store!r}", "gelu_backward")
    report = project.blames(source, op="gelu", module="1.act", phase="backward", cause="kernel")
    project.reproduces(report, scaled(aten.gelu_backward.default))


def test_what_is_recorded(project):
    report = project.passes(step())
    assert {"0.fc1.weight.grad", "1.norm.bias.grad", "input0.grad"} <= names(report, "gradient")
    assert names(report, "output") == {"output"}
    assert {"0.output", "1.act.output"} <= names(report, "module")
    assert report["modules"]["1.norm"] == "LayerNorm"
    assert ops(report, "backward")[:4] == ["sum", "square", "add", "linear"]


def test_structure_store_sees_shapes_and_ops_but_no_values(project):
    project.write(step("store='structure'")).record()
    project.passes(changed=True)
    project.write(step("store='structure'").replace("square()", "square().abs()"))
    assert project.check()["culprit"]["op"] == "abs"
    project.write(step("store='structure'").replace("randn(8,", "randn(9,"))
    assert project.check()["culprit"]["cause"] == "inputs"


def test_checksum_store_allows_no_rounding(project):
    source = step("store={!r}").replace("aten.gelu.default", "aten.gelu.default, 1 + 2**-22")
    project.write(source.format("fingerprint")).record()
    project.passes(changed=True)
    assert "another checksum" in project.blames(source.format("checksum"), op="gelu")["text"]


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ("ops='gelu'", {"0.act/gelu", "1.act/gelu"}),
        ("ops=['g?lu', 'sum']", {"0.act/gelu", "1.act/gelu", "sum"}),
        ("ops=re.compile('norm$'), modules='1'", {"1.norm/layer_norm"}),
        ("modules='*.fc1'", {"0.fc1/linear", "1.fc1/linear"}),
        (r"modules=re.compile(r'^0\\.(act|norm)')", {"0.act/gelu", "0.norm/layer_norm"}),
        ("between=('0.fc2', '1.act')", {"0.fc2/linear", "0/add", "1.fc1/linear", "1.act/gelu"}),
        ("between=('1/add', 'square')", {"1/add", "square"}),
    ],
)
def test_filters(project, options, expected):
    report = project.passes(step(options.replace("\\\\", "\\")))
    assert names(report, "op") == expected | {f"{name}.backward" for name in expected}


def test_faults_and_filters(project):
    project.blames(step("modules='1'", "gelu_backward"), op="gelu", module="1.act", phase="backward")
    project.blames(step("ops='layer_norm'"), op="layer_norm", cause="inputs")
    project.write(step("modules='0.fc1', phase='forward'")).record()
    project.passes(changed=True)


@pytest.mark.parametrize("level", ["mix", "kernel"])
@pytest.mark.parametrize(("phase", "fault"), [("forward", "gelu"), ("backward", "gelu_backward")])
def test_phase(project, phase, fault, level):
    report = project.blames(step(f"phase={phase!r}, level={level!r}", fault), op="gelu", phase=phase)
    assert {row["phase"] for row in report["ops"]} == {phase}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("ops='gleu'", "ops='gleu' matches nothing*Did you mean 'gelu'?"),
        ("modules=['0', '0.fc3']", "modules='0.fc3' matches nothing*"),
        ("between=('1.act', '0.act')", "between='0.act' matches nothing that ran after the first name*"),
        ("tensors='softmax'", "tensors='softmax' matches nothing*"),
        ("tokens=(3, 4)", "the model was called 1 times*"),
        ("levle='api'", "Unknown option 'levle'. Did you mean 'level'?"),
        ("level='modules'", "Unknown level 'modules'. Did you mean 'module'?"),
        ("store='tensors'", "Did you mean 'tensor'?"),
        ("phase='both'", "Choose from 'backward', 'forward'."),
        ("ops=[]", "ops= takes a glob*"),
        ("between='0'", "a first and a last name*"),
        ("tokens=(4, 2)", "tokens= takes the first and last token*"),
        ("dropout='off'", "dropout= takes True or False*"),
        ("tensors='gelu', store='checksum'", "tensors= needs store='fingerprint'*"),
        ("name=3", "name= takes some text*"),
    ],
)
def test_bad_options(project, options, message):
    project.write(step(options)).error(f"*MsprobeError: *{message}", arguments=["--msprobe-golden"])
    assert not project.goldens()


def test_model_must_be_a_module(project):
    project.write("def test(msprobe):\n    msprobe.wrap('encoder')")
    project.error("*must be a torch.nn.Module*not str*", arguments=["--msprobe-golden"])


def test_full_tensors_for_chosen_ops(project):
    report = project.blames(step("tensors='gelu'"), op="gelu")
    exact = {
        row["op"]
        for row in report["ops"]
        if row["cosine"] is not None and row["tensor"] == "out" and row["kind"] == "op"
    }
    assert exact == {"gelu", "sum"}  # a small tensor is always kept whole
    assert report["culprit"]["error"] == pytest.approx(0.01, rel=1e-4)


@pytest.mark.parametrize(
    ("models", "module"),
    [("[first, second]", "MLP1.act"), ("{'a': first, 'b': second}", "b.act"), ("None", "MLP.act")],
)
def test_several_models_or_none(project, models, module):
    source = f"""
        def test(msprobe):
            first, second = MLP(), MLP()
            with msprobe.golden({models}):
                hidden = first(torch.randn(8, 32))
                with when_changed(scaled(aten.gelu.default)):
                    second(hidden)
    """
    project.blames(source, op="gelu", module=module)


def test_wrap_fails_the_test_itself(project):
    source = """
        @pytest.fixture
        def model(msprobe):
            with when_changed(scaled(aten.gelu.default)):
                yield msprobe.wrap(MLP(), level="api")

        def test(model):
            assert isinstance(model, MLP)
            model(torch.randn(8, 32))
    """
    project.blames(source, op="gelu", module="act")
    project.run(changed=True).assert_outcomes(failed=1, errors=0)


def test_wrap_gives_way_to_the_tests_own_failure(project):
    project.write("""
        def test(msprobe):
            first, second = msprobe.wrap(MLP()), msprobe.wrap(MLP())
            second(first(torch.randn(8, 32) * (1 + CHANGED)))
            assert not CHANGED, "my own"

        def test_after():
            assert not torch.overrides.has_torch_function([torch.ones(1)])
    """).record()
    project.run().assert_outcomes(passed=2)
    result = project.run(changed=True)
    result.assert_outcomes(passed=1, failed=1)
    assert "NumericalMismatch" not in result.stdout.str()


def test_save(project):
    source = """
        def test(msprobe):
            model = MLP()
            with msprobe.golden(model, ops="gelu") as check:
                output = model(torch.randn(8, 32))
                check.save({"output": output, "scores": np.arange(3.0), "count": 7}, "mine")
                (output * (3 if CHANGED else 2)).sum().backward()
    """
    report = project.blames(source, name="mine.grad", phase="backward")
    assert {row["tensor"] for row in report["ops"] if row["name"] == "mine"} == {
        "value.output",
        "value.scores",
        "value.count",
    }


def test_steps(project):
    source = """
        def test(msprobe):
            model = MLP()
            optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
            with msprobe.golden(model) as check:
                for step in range(3):
                    optimizer.zero_grad()
                    with when_changed(scaled(aten.gelu.default) if step == 2 else nullcontext()):
                        model(torch.randn(8, 32)).square().mean().backward()
                    optimizer.step()
                    check.step()
    """
    assert "act/gelu, step 2" in project.blames(source, op="gelu", step=2)["text"]


def test_registered_function_is_one_op(project):
    project.pytester.makepyfile(my_ops="def swish(x, beta=1.0):\n    return x * (beta * x).sigmoid()")
    source = """
        import my_ops

        def test(msprobe):
            msprobe.register_op(my_ops, "swish")
            with when_changed(scaled(aten.sigmoid_backward.default)), msprobe.golden():
                my_ops.swish(torch.randn(8, 32, requires_grad=True), beta=1.5).sum().backward()
    """
    report = project.blames(source, op="swish", phase="backward", cause="kernel")
    assert "sigmoid" not in ops(report)
    assert "my_ops.swish(x0, beta=1.5)" in project.reproduces(report, scaled(aten.sigmoid_backward.default))


def test_registering_a_name_that_is_not_there(project):
    project.write("def test(msprobe):\n    msprobe.register_op(F, 'gleu')").error(
        "*no function named 'gleu'. Did you mean*"
    )


def test_token_range(project):
    source = """
        from fixtures.architectures import llama

        def test(msprobe):
            model, ids = llama(torch.float32)[0], torch.randint(256, (2, 5))
            with when_changed(scaled(aten.silu.default)), msprobe.golden(model, tokens=(2, 3)):
                model.generate(ids, max_new_tokens=6, min_new_tokens=6, pad_token_id=0)
    """
    assert names(project.passes(source), "output") == {"output#2", "output#3"}
    assert not project.check(changed=True)["passed"]


@pytest.mark.parametrize("level", ["mix", "kernel"])
def test_dropout_off(project, level):
    project.passes(f"""
        def test(msprobe):
            first, rnn = nn.TransformerEncoderLayer(16, 2, 32), nn.GRU(16, 16, 2, dropout=0.5)
            x, norm = torch.randn(4, 8, 16), nn.BatchNorm1d(8)
            run = lambda: F.scaled_dot_product_attention(F.dropout1d(rnn(first(x))[0]), x, x, None, 0.5)
            with msprobe.golden([first, rnn], dropout=False, level={level!r}):
                assert torch.equal(run(), run())
                norm(x)
            assert norm.running_mean.any()
            assert not torch.equal(run(), run())
    """)


def test_deterministic_mode(project):
    project.passes("""
        def test(msprobe):
            with msprobe.golden(deterministic=True):
                assert torch.are_deterministic_algorithms_enabled()
                assert torch.empty(3).isnan().all()
            assert not torch.are_deterministic_algorithms_enabled()
    """)


def test_fixtures_before_ours_are_seeded_too(project):
    project.write("""
        import random

        @pytest.fixture(scope="module")
        def model():
            return MLP()

        @pytest.fixture
        def batch():
            return torch.randn(8, 32) + np.random.rand() + random.random()

        @pytest.mark.parametrize("number", [0, 1])
        def test(model, batch, msprobe, number):
            with msprobe.golden(model):
                model(batch + torch.randn(32) + np.random.rand() + random.random())
    """).record()
    project.run("test_model.py::test[1]").assert_outcomes(passed=1)
    project.configure("[tool.pytest-msprobe]\nseed = 5")
    project.error("*environment*seed 0 -> 5*")
