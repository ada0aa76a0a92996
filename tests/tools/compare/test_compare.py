"""Two dtypes, or a rewrite and its reference. tests/test_conformance.py compares devices."""

import copy

import pytest
import torch
from torch import nn

from fixtures.architectures import ARCHITECTURES
from fixtures.faults import KERNELS, aten
from fixtures.small import MLP, scaled
from pytest_msprobe import NumericalMismatch
from tests.support.project import blamed

REWRITE = """
    class Rewrite(nn.Module):
        def __init__(self, original):
            super().__init__()
            self.up, self.scale, self.down = map(copy.deepcopy, (original.fc1, original.norm, original.fc2))

        def forward(self, x):
            hidden = self.up(x)
            hidden = {activation}
            return self.down(self.scale(hidden)) + x

    def test(msprobe):
        original = MLP()
        rewrite = Rewrite(original)
        {edit}
        names = {names}
        msprobe.compare(
            rewrite, (torch.randn(8, 32),), target="cpu", reference=original, mapping=names, backward=True
        )
"""


def rewrite(project, activation="F.gelu(hidden)", edit="", names=None):
    names = names or {"up": "fc1", "scale": "norm", "down": "fc2"}
    return project.write(
        "\n    import copy\n" + REWRITE.format(activation=activation, edit=edit, names=names)
    )


def comparing(project, arguments, fault="nullcontext()"):
    return project.write(f"""
        def test(msprobe):
            model, x = MLP(), torch.randn(256, 32)
            with {fault}:
                msprobe.compare({arguments})
    """)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["bfloat16", torch.float16, ("cpu", "fp64")], ids=str)
@pytest.mark.parametrize("name", ["convnet", "llama_eager_padded", "bert", "lstm"])
def test_healthy_in_another_dtype(msprobe, name, dtype):
    model, step = ARCHITECTURES[name](torch.float32)
    calls = []
    with model.register_forward_pre_hook(lambda _, *call: calls.append(call), with_kwargs=True):
        step()
    report = msprobe.compare(model, *calls[0], target=dtype, backward=True)
    table = report.to_dataframe()
    gradients = table[table.kind == "gradient"]
    assert len(gradients) == len(list(model.parameters()))
    # The gradient of a bias before a norm or a softmax is nothing but rounding.
    assert set(gradients[gradients.limit < 0.5].status) == {"passed"}
    assert (gradients.status == "passed").mean() > 0.75


def test_fault_beneath_the_inherited_error(project):
    fault = "scaled(aten.native_layer_norm.default, 1.02, dtypes=[torch.bfloat16])"
    report = comparing(project, "model, (x,), target=torch.bfloat16, backward=True", fault).check()
    assert blamed(report) == [("layer_norm", "forward")]
    assert "cpu in bfloat16 against cpu" in report["text"]


def test_repro(project):
    fault = "KERNELS['tail_unwritten'](dtypes=[torch.float16])"
    report = comparing(project, "model, x, target='float16'", fault).check()
    assert report["culprit"]["module"] == "act"
    project.reproduces(report, KERNELS["tail_unwritten"]())


def test_overflow_in_the_narrower_dtype(project):
    report = comparing(project, "lambda x: (x * 300).square().mean(), x, target='float16'").check()
    assert (report["culprit"]["op"], report["culprit"]["cause"]) == ("square", "non-finite")


def test_the_model_is_left_as_it_was(msprobe):
    model = nn.Sequential(nn.ReLU(inplace=True), MLP(), nn.BatchNorm1d(32), nn.Dropout())
    model[1].fc1.weight.grad = torch.ones(64, 32)
    x = torch.randn(16, 32)
    before = copy.deepcopy((model.state_dict(), x, torch.get_rng_state()))
    assert msprobe.compare(model, (x,), target=torch.bfloat16, backward=True).compared > 20
    torch.testing.assert_close((model.state_dict(), x, torch.get_rng_state()), before, rtol=0, atol=0)
    assert [name for name, p in model.named_parameters() if p.grad is not None] == ["1.fc1.weight"]
    assert model[1].fc1.weight.grad.eq(1).all()


@pytest.mark.parametrize("form", ["method", "closure"])
def test_a_function_brings_copies_of_its_modules(msprobe, form):
    model, scale = nn.Sequential(MLP(), nn.BatchNorm1d(32)), torch.randn(32, 32)
    function = model.forward if form == "method" else lambda x: model(x) @ scale
    assert msprobe.compare(function, torch.randn(16, 32), target="bfloat16", backward=True).compared > 20
    assert model[1].num_batches_tracked == 0
    assert all(parameter.grad is None for parameter in model.parameters())


def test_an_inverted_mask_is_no_near_tie(msprobe):
    x = torch.randn(8, 16)
    x[0] /= 100
    with pytest.raises(NumericalMismatch):
        msprobe.compare(
            lambda x: x.exp().masked_fill(x > 0, -1e4).softmax(-1),
            x,
            target="bfloat16",
            reference=lambda x: x.exp().masked_fill(x < 0, -1e4).softmax(-1),
        )


def test_rewrite_that_works_in_chunks(msprobe):
    class Chunked(nn.Sequential):
        def forward(self, x):
            return torch.cat([self[0](part) for part in x.chunk(2)])

    layer, x = nn.Linear(8, 8), torch.randn(4, 8)
    assert msprobe.compare(
        Chunked(layer), x, target="cpu", reference=nn.Sequential(layer), backward=True
    ).passed


def test_repro_at_the_module_level(project):
    fault = "scaled(aten.gelu.default, 1.5, dtypes=[torch.bfloat16])"
    report = comparing(project, "model, x, target='bfloat16', level='module'", fault).check()
    project.reproduces(report, scaled(aten.gelu.default, 1.5))


def test_equivalent_rewrite(project):
    report = rewrite(project, "hidden * 0.5 * (1 + torch.erf(hidden / 2**0.5))").check()
    assert report["passed"]
    assert ("down.weight.grad", "passed") in [(row["name"], row["status"]) for row in report["ops"]]


@pytest.mark.parametrize(
    ("change", "op", "cause"),
    [
        ({"activation": "F.gelu(hidden, approximate='tanh')"}, "gelu", "arguments"),
        ({"activation": "F.silu(hidden)"}, "silu", "structure"),
        ({"edit": "rewrite.scale.eps = 1e-3"}, "layer_norm", "arguments"),
        ({"edit": "rewrite.down.reset_parameters()"}, "linear", "parameters"),
    ],
)
def test_wrong_rewrite(project, change, op, cause):
    report = rewrite(project, **change).check()
    assert (report["culprit"]["op"], report["culprit"]["cause"]) == (op, cause)
    assert "golden" not in report["text"].partition("NumericalMismatch")[2]


def test_mapping_with_stars(msprobe):
    reference = nn.Sequential(MLP(), MLP())
    model = nn.Sequential()
    model.add_module("layers", copy.deepcopy(reference))
    report = msprobe.compare(
        model, torch.randn(4, 32), target="cpu", reference=reference, mapping={"layers.*": "*"}, backward=True
    )
    assert "layers.1.fc2.bias.grad" in set(report.to_dataframe().query("status == 'passed'").name)


def test_mapping_the_wrong_way_round(project):
    rewrite(project, names={"fc1": "up"}).error("*the value 'up'*Keys name the model's parts*")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("model, x, target='gpu'", "*'gpu' is not a torch device*"),
        ("model, x, target=torch.int8", "*target= takes a device, a floating-point dtype or both*"),
        ("model, x, target='cpu', mapping={'a': 'b'}", "*Pass reference= too*"),
        ("model, x, target='cpu', reference=model, mapping=['a']", "*mapping= takes a dict*"),
        ("model, x, [1], target='cpu'", "*kwargs takes a dict*"),
        ("x, model, target='cpu'", "*takes a module or a function first, not Tensor*"),
        ("torch.argmax, x, target='cpu', backward=True", "*needs an output that has a gradient*"),
    ],
)
def test_mistakes(project, arguments, message):
    comparing(project, arguments).error(message)


@pytest.mark.parametrize("sides", ["swish, given, reference=nn.SiLU()", "nn.SiLU(), given, reference=swish"])
@pytest.mark.parametrize("backward", [False, True])
def test_a_function_and_a_module(project, sides, backward):
    source = f"""
        def swish(x):
            return x * (x * (1.01 if CHANGED else 1)).sigmoid()

        def test(msprobe):
            given = (torch.randn(16, 32),)
            msprobe.compare({sides}, backward={backward})
        """
    project.write(source).passes()
    assert not project.check(changed=True)["passed"]
