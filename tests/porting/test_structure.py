"""Ports whose mistakes, or harmless differences, lie between the layers or in their weights."""

import pytest

SOURCE = """
import torch
import torch.nn.functional as F

class Module(torch.nn.Module):
    def __init__(self, function, **parts):
        super().__init__()
        self.function = function
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, x):
        return self.function(self, x)

class Cell(nn.Cell):
    def __init__(self, function, **parts):
        super().__init__()
        self.function = function
        for name, part in parts.items():
            setattr(self, name, part)

    def construct(self, x):
        return self.function(self, x)

def theirs(code, names="ab", **parts):
    layers = {{name: torch.nn.Linear(8, 8) for name in names}}
    return Module(eval("lambda s, x: " + code), **layers, **parts)

def ours(code, names="ab", **parts):
    return Cell(eval("lambda s, x: " + code), **{{name: nn.Dense(8, 8) for name in names}}, **parts)

def norm():
    return nn.LayerNorm((8,), epsilon=1e-5)

def with_table(module):
    module.register_buffer("table", torch.arange(8.0).sin(), persistent=False)
    return module

def table(function):
    return ms.Parameter(function(ops.arange(8.0)), requires_grad=False)

def tied(module):
    module.b.weight = module.a.weight
    return module

PADDING = np.array([[[0, 0, 0, -1e9, -1e9]], [[0, 0, 0, 0, 0]]], "f")

def test(msprobe):
    msprobe.compare({port}, (randn(*{shape}),), reference={original}, backward={backward})
"""
ATTENTION = "s.b({}.softmax(s.a(x) @ x.swapaxes(1, 2) + {}(PADDING), {}) @ x * 1e-3)"
# The original; the port, with a gap for each of the right and the wrong code; the module to blame.
MISTAKES = {
    "no residual": (
        "theirs('s.n(x + s.a(x))', 'a', n=torch.nn.LayerNorm(8))",
        ("ours({!r}, 'a', n=norm())", "s.n(x + s.a(x))", "s.n(s.a(x))"),
        "",
    ),
    "no scale": ("theirs('s.b(s.a(x) * 2)')", ("ours({!r})", "s.b(s.a(x) * 2)", "s.b(s.a(x))"), ""),
    "the softmax axis behind a padding mask": (
        f"theirs({ATTENTION.format('torch', 'torch.tensor', -1)!r})",
        ("ours({!r})", *(ATTENTION.format("ops", "ms.Tensor", axis) for axis in (-1, 1))),
        "",
    ),
    "a table that no checkpoint holds": (
        "with_table(theirs('s.b(s.a(x) + s.table)'))",
        ("ours('s.b(s.a(x) + s.table)', table=table({}))", "ops.sin", "ops.cos"),
        "",
    ),
    "new norms swapped": (
        "theirs('s.n(s.a(s.m(x)))', 'a', m=torch.nn.LayerNorm(8), n=torch.nn.LayerNorm(8))",
        ("ours({!r}, 'a', m=norm(), n=norm())", "s.n(s.a(s.m(x)))", "s.m(s.a(s.n(x)))"),
        "m",
    ),
    "a weight of zeros left out": (
        "theirs('s.b(s.a(x) + s.shift)', shift=torch.nn.Parameter(torch.zeros(8)))",
        ("ours({!r}, shift=ms.Parameter(ops.zeros(8)))", "s.b(s.a(x) + s.shift)", "s.b(s.a(x))"),
        "",
    ),
    "dropout in inference": (
        "theirs('s.b(F.dropout(s.a(x), 0.5, s.training))').eval()",
        ("ours('s.b(ops.dropout(s.a(x), 0.5, {}))')", "s.training", "True"),
        "",
    ),
    "keep_prob for p": (
        "theirs('s.b(s.drop(s.a(x)))', drop=torch.nn.Dropout(0.1))",
        ("ours('s.b(s.drop(s.a(x)))', drop=nn.Dropout({}))", "p=0.1", "0.1"),
        "drop",
    ),
    "outputs swapped": (
        "theirs('(s.a(x), s.b(x))')",
        ("ours({!r})", "(s.a(x), s.b(x))", "(s.b(x), s.a(x))"),
        "",
    ),
}


def write(project, original, port, shape=(2, 5, 8), backward=True):
    return project.write(SOURCE.format(original=original, port=port, shape=shape, backward=backward))


@pytest.mark.parametrize("backward", [False, True])
@pytest.mark.parametrize("mistake", MISTAKES)
def test_mistake(project, mistake, backward):
    original, (port, right, wrong), module = MISTAKES[mistake]
    write(project, original, port.format(right), backward=backward).passes()
    culprit = write(project, original, port.format(wrong), backward=backward).check()["culprit"]
    assert culprit["module"] == module
    assert culprit["cause"] != "drift"
    assert "nothing and" not in culprit["detail"]


def test_a_stop_gradient_on_a_skip_connection(project):
    original = "theirs('s.block(s.a(x))', 'a', block=theirs('s.b(x) + x', 'b'))"
    port = "ours('s.block(s.a(x))', 'a', block=ours('s.b(x) + ops.stop_gradient(x)', 'b'))"
    assert write(project, original, port).check()["culprit"]["module"] == "block"


@pytest.mark.parametrize(
    ("original", "port", "shape"),
    [
        ("theirs('dict(p=s.a(x), q=s.b(x))')", "ours('dict(q=s.b(x), p=s.a(x))')", (2, 5, 8)),
        ("theirs('s.b(s.a(x.transpose(0, 1))).transpose(0, 1)')", "ours('s.b(s.a(x))')", (2, 2, 8)),
        (
            "theirs('s.d(s.a(x))', 'a', d=torch.nn.Dropout2d(0.5))",
            "ours('s.d(s.a(x))', 'a', d=nn.Dropout2d(0.5))",
            (2, 4, 8, 8),
        ),
        ("torch.nn.BatchNorm3d(2)", "nn.BatchNorm3d(2)", (2, 2, 3, 3, 3)),
        (
            "torch.nn.BatchNorm2d(4, track_running_stats=False)",
            "nn.BatchNorm2d(4, use_batch_statistics=True)",
            (2, 4, 6, 6),
        ),
        ("tied(theirs('s.b(s.a(x))'))", "tied(ours('s.b(s.a(x))'))", (2, 5, 8)),
    ],
)
def test_harmless(project, original, port, shape):
    write(project, original, port, shape).passes()


def test_weights_that_would_train_apart(project):
    pair = "tied(theirs('s.b(s.a(x))'))", "ours('s.b(s.a(x))')"
    write(project, *pair).error("*The reference ties a.weight and b.weight*")
    write(project, *pair, backward=False).passes()
