"""A MindSpore port against its torch original, in one process."""

import textwrap

import pytest

from tests.support.project import only_rounding

PORT = """
import torch

from fixtures import originals

def test(msprobe):
    msprobe.compare(ports.{}({}), (ports.{}(),), reference=originals.{}(), backward=True, {})
"""
BATCHES = {"ConvNet": "images", "Transformer": "tokens"}
MISTAKES = [
    ("Transformer", "epsilon=1e-7", "blocks.1.norm2", "epsilon=1e-7 by default"),
    ("Transformer", "approximate=True", "blocks.1.act", "approximates by default"),
    ("Transformer", "output=ports.Untransposed", "blocks.1.attention.output", "the port has"),
    ("ConvNet", "pad_mode='same'", "down.conv", "pads with 'same'"),
    ("ConvNet", "pad_mode='valid'", "down.conv", "valid"),
    ("ConvNet", "momentum=0.1", "down.norm", "1 minus torch's"),
]


def port(model, mistake="", options=""):
    return PORT.format(model, mistake, BATCHES[model], model, options)


def custom(project, body):
    return project.write(f"import torch\n\nfrom fixtures import originals\n{textwrap.dedent(body)}")


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("model", BATCHES)
def test_a_right_port_agrees(project, model, seed):
    project.configure(f"[tool.pytest-msprobe]\nseed = {seed}")
    report = project.write(port(model)).passes()
    statuses = {
        (row["kind"], row["status"])
        for row in report["ops"]
        if row["kind"] != "op" and not only_rounding(row)
    }
    assert {("gradient", "passed"), ("output", "passed"), ("module", "passed")} <= statuses
    assert {status for _, status in statuses} == {"passed"}


@pytest.mark.parametrize("level", ["mix", "api", "module"])
@pytest.mark.parametrize(("model", "mistake", "layer", "hint"), MISTAKES)
def test_a_mistake_is_blamed_on_its_layer(project, model, mistake, layer, hint, level):
    report = project.write(port(model, mistake, f"level={level!r}")).check()
    assert report["culprit"]["module"] == layer
    assert level == "module" or hint in report["text"]
    assert not report["other_faults"]


@pytest.mark.parametrize(("op", "fault"), [("softmax", "plant"), ("layer_norm", "plant_backward")])
def test_a_wrong_kernel_is_told_from_a_wrong_port(project, op, fault):
    source = port("Transformer").replace("    msprobe.compare", f"    with {fault}({op!r}): msprobe.compare")
    culprit = project.write(source).check()["culprit"]
    assert (culprit["op"], culprit["cause"]) == (op, "kernel")


def test_a_compiled_port(project):
    body = """
        def test(msprobe):
            port = ports.Transformer(approximate=CHANGED)

            @ms.jit
            def compiled(ids):
                return port(ids)

            msprobe.compare(compiled, (ports.tokens(),), reference=originals.Transformer(), backward=True)
        """
    custom(project, body).passes()
    assert project.check(changed=True)["culprit"]["module"] == "blocks.1.act"


def test_the_other_direction(project):
    body = """
        def test(msprobe):
            reference = ports.Transformer(epsilon=1e-7 if CHANGED else 1e-5)
            ids = torch.tensor(ports.tokens(), dtype=torch.int64)
            msprobe.compare(originals.Transformer(), (ids,), reference=reference, backward=True)
        """
    custom(project, body).passes()
    assert project.check(changed=True)["culprit"]["module"] == "blocks.1.norm2"


@pytest.mark.parametrize(
    ("ours", "theirs", "shape"),
    [
        ("nn.Conv1d(4, 6, 3, pad_mode='valid', has_bias=True)", "Conv1d(4, 6, 3)", (2, 4, 9)),
        (
            "nn.Conv2dTranspose(4, 6, 2, 2, 'valid', has_bias=True)",
            "ConvTranspose2d(4, 6, 2, 2)",
            (2, 4, 5, 5),
        ),
        ("nn.GroupNorm(2, 4)", "GroupNorm(2, 4)", (2, 4, 5, 5)),
        ("nn.BatchNorm1d(4)", "BatchNorm1d(4)", (16, 4)),
        ("nn.BatchNorm2d(4)", "BatchNorm2d(4).eval()", (2, 4, 5, 5)),
        ("nn.PReLU(4)", "PReLU(4)", (16, 4)),
        ("nn.GRU(4, 6)", "GRU(4, 6)", (5, 2, 4)),
        (
            "nn.TransformerEncoderLayer(16, 2, 32, 0.0)",
            "TransformerEncoderLayer(16, 2, 32, 0.0)",
            (5, 2, 16),
        ),
    ],
)
def test_stock_layers(project, ours, theirs, shape):
    body = f"""
        def test(msprobe):
            msprobe.compare({ours}, (randn(*{shape}),), reference=torch.nn.{theirs}, backward=True)
        """
    custom(project, body).passes()


RENAMED = """
class Renamed(nn.Cell):
    def __init__(self, width=8):
        super().__init__()
        self.project, self.norm = nn.Dense(8, width), nn.LayerNorm((width,), epsilon=1e-5)

    def construct(self, x):
        return self.norm(self.project(x))

def test(msprobe):
    original = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.LayerNorm(8))
    port = Renamed({})
    before = port.project.weight.asnumpy().copy()
    msprobe.compare(port, (torch.randn(4, 8),), reference=original, {})
    assert (port.project.weight.asnumpy() == before).all()
"""


def test_mapping(project):
    custom(project, RENAMED.format("", "mapping={'project': '0', 'norm': '1'}")).passes()


@pytest.mark.parametrize(
    ("width", "options", "message"),
    [
        ("", "", "*only the port has project.weight*only the reference has 0.weight*{'project': '0'}*"),
        ("", "mapping={'project': '0'}", "*no partner: only the port has norm.gamma*"),
        ("6", "mapping={'project': '0', 'norm': '1'}", "*project.weight [[]6, 8] cannot take*0.weight*"),
        ("", "mapping={'project': '0', 'norm': '1'}, level='kernel'", "*leave out strict=, level='kernel'*"),
    ],
)
def test_bad_pairs(project, width, options, message):
    custom(project, RENAMED.format(width, options)).error(message)


def test_a_missing_bias(project):
    body = """
        def test(msprobe):
            msprobe.compare(nn.Conv2d(3, 4, 1), (ports.images(),), reference=torch.nn.Conv2d(3, 4, 1))
        """
    custom(project, body).error("*only the reference has bias*has_bias=True*")


def test_plain_functions(project):
    body = """
        def test(msprobe):
            ours = lambda x: ops.softmax(x * (1.01 if CHANGED else 1), -1)
            msprobe.compare(ours, (randn(8, 16),), reference=lambda x: torch.softmax(x, -1), backward=True)
        """
    custom(project, body).passes()
    assert not project.check(changed=True)["passed"]


def test_each_framework_keeps_its_own_checks(project):
    body = """
        def test(msprobe):
            with when_changed(plant("sin")), msprobe.golden() as check:
                torch.randn(8).cos(), randn(8).sin()
            assert set(check.report.to_dataframe().op) >= {"sin", "cos"}
        """
    custom(project, body).record()
    project.passes()
    assert project.check(changed=True)["culprit"]["op"] == "sin"
