"""The three questions: did the results change, is each op right, and is it the same program?"""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from fixtures.faults import aten
from fixtures.small import scaled
from pytest_msprobe import MsprobeError, NumericalMismatch


class Code(nn.Module):
    """A module with the given forward function."""

    def __init__(self, function, **children):
        super().__init__()
        self.function = function
        for name, child in children.items():
            self.add_module(name, child)

    def forward(self, *args):
        return self.function(self, *args)


def edited(model, path, function):
    new = copy.deepcopy(model)
    new.get_submodule(path).function = function
    return new


def failure(msprobe, new, old, *args, **options):
    with pytest.raises(NumericalMismatch) as caught:
        msprobe.compare(new, args, reference=old, **options)
    return caught.value


def faults(mismatch):
    report = mismatch.report.to_dict()
    return [(f["module"], f["op"], f["cause"]) for f in [report["culprit"], *report["other_faults"]]]


def rms_norm(_, x):
    return (x.float() * torch.rsqrt(x.float().pow(2).mean(-1, keepdim=True) + 1e-5)).to(x.dtype)


def residual_model(dtype):
    def block():
        return Code(lambda m, x: x + m.linear(m.norm(x)), norm=Code(rms_norm), linear=nn.Linear(64, 64))

    return nn.Sequential(block(), block(), block(), Code(rms_norm), nn.Linear(64, 8)).to(dtype)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("outlier", [1, 24000, -24000])
def test_an_outlier_hides_no_change_to_the_other_elements(msprobe, dtype, outlier):
    model, x = residual_model(dtype), torch.randn(13, 64).to(dtype)
    x[0, 3] = outlier
    wrong = {
        "sub": lambda m, x: x - m.linear(m.norm(x)),
        "add": lambda m, x: (m.linear(m.norm(x)), x)[1],
        "stack": lambda m, x: torch.stack([x, -m.linear(m.norm(x))]).sum(0),
    }
    for op, function in wrong.items():
        [(module, blamed, cause)] = faults(failure(msprobe, edited(model, "1", function), model, x))
        assert (module, cause) == ("1", "structure")
        assert blamed == op or (op, blamed) == ("stack", "neg")
    harmless = edited(model, "1", lambda m, x: torch.stack([x, m.linear(m.norm(x)) / 3 * 3]).sum(0))
    assert "results agree" in msprobe.compare(harmless, (x,), reference=model).notes[0]


@pytest.mark.slow
def test_a_small_change_early_in_a_long_chain(msprobe):
    def chain(factor):
        def run(x):
            for number in range(100):
                x = (x * (factor if number == 5 else 1.0001)).sin()
            return x

        return run

    assert failure(msprobe, chain(1.01), chain(1.0001), torch.randn(128)).report.culprit.name == "mul#5"


def attention(fill=-1e4, shift=False, scale=0.25):
    def run(_, x):
        scores = (x @ x.T * scale).masked_fill(torch.ones(8, 8).triu(1).bool(), fill)
        return (scores - scores.amax(-1, keepdim=True) if shift else scores).softmax(-1) @ x

    return Code(run)


@pytest.mark.parametrize("change", [{"fill": -torch.inf}, {"fill": -1e9}, {"shift": True}], ids=str)
def test_a_difference_that_a_later_op_absorbs_passes(msprobe, change):
    x = torch.randn(8, 16)
    with scaled(aten.mm.default, 1 + 2**-22):  # only the float32 side's bits change
        assert msprobe.compare(attention(**change), (x,), reference=attention()).passed
    assert faults(failure(msprobe, attention(**change, scale=0.251), attention(), x))[0][1:] == (
        "mul",
        "arguments",
    )


def test_a_change_that_another_module_makes_up_for(msprobe):
    def model(first, second):
        return nn.Sequential(
            Code(lambda _, x: x * first), nn.Identity(), Code(lambda _, x: x.relu() * second)
        )

    x = torch.randn(8, 16)
    assert msprobe.compare(model(0.3, 10.0), (x,), reference=model(3.0, 1.0)).passed
    assert faults(failure(msprobe, model(0.3, 10.1), model(3.0, 1.0), x))[0] == ("0", "mul", "arguments")


def test_a_change_that_reaches_no_result_passes(msprobe):
    def model(scale):
        return Code(lambda m, x: (m.unused(x), x.tanh())[1], unused=Code(lambda _, x: x * scale))

    report = msprobe.compare(model(2), (torch.randn(8, 16),), reference=model(3))
    assert report.notes == ["arguments changed and the results agree: unused/mul"]
    assert "failed" not in set(report.to_dataframe().status)


def test_an_op_with_another_shape_from_other_inputs_is_no_wrong_kernel(msprobe):
    def present(position):
        return position.new_ones((), dtype=torch.bool) & (position > 0)

    new, old = (Code(lambda _, x, f=f: x * f(torch.arange(4))) for f in (present, torch.vmap(present)))
    assert msprobe.compare(new, (torch.randn(4),), reference=old).passed


def stages(activation=F.gelu, eps=1e-5, scale=0.5, last=torch.tanh):
    torch.manual_seed(1)
    layers = [nn.Linear(16, 16), Code(lambda _, x: activation(x) * scale), nn.LayerNorm(16, eps=eps)]
    return nn.Sequential(*layers, Code(lambda _, x: last(x)))


@pytest.mark.parametrize(
    ("later", "fault"),
    [
        ({"eps": 1e-3}, ("2", "layer_norm", "arguments")),
        ({"scale": 0.55}, ("1", "mul", "arguments")),
        ({"last": F.softsign}, ("3", "softsign", "structure")),
    ],
)
def test_one_change_hides_no_other(msprobe, later, fault):
    x, new, rule = torch.randn(8, 16), stages(F.silu, **later), {"op": "silu", "rel_l2": 0.9}
    assert faults(failure(msprobe, new, stages(), x)) == [("1", "silu", "structure"), fault]
    assert faults(failure(msprobe, new, stages(), x, tolerance=rule, backward=True)) == [fault]
    assert msprobe.compare(stages(F.silu), (x,), reference=stages(), tolerance=rule, backward=True).passed


def test_an_accepted_change_hides_no_rewrite_that_cannot_be_tested(msprobe):
    new, rule = stages(F.silu, last=lambda x: 2.02 * (2 * x).sigmoid() - 1), {"op": "silu", "ignore": True}
    assert faults(failure(msprobe, new, stages(), torch.randn(8, 16), tolerance=rule))[0][0] == "3"


def returning(**outputs):
    return Code(lambda _, x: {key: function(x) for key, function in outputs.items()})


def test_outputs_that_are_renamed_added_or_lost(msprobe):
    x, old = torch.randn(8, 16), returning(logits=torch.tanh, hidden=torch.sin)
    assert msprobe.compare(returning(states=torch.sin, scores=torch.tanh), (x,), reference=old).passed
    more = returning(logits=torch.tanh, hidden=torch.sin, extra=torch.cos)
    assert "only this run has output.extra" in msprobe.compare(more, (x,), reference=old).notes
    failure(msprobe, returning(logits=torch.sin, hidden=torch.tanh), old, x)
    failure(msprobe, returning(logits=torch.tanh, states=torch.cos), old, x)
    fewer = returning(logits=torch.tanh)
    assert 'op = "output.hidden"' in str(failure(msprobe, fewer, old, x))
    assert msprobe.compare(
        fewer, (x,), reference=old, tolerance={"op": "output.hidden", "ignore": True}
    ).passed


def test_a_cache_that_only_one_side_returns(msprobe):
    def model(returns):
        return Code(lambda _, x: {"logits": (keys := x.sin()).tanh()} | dict.fromkeys(returns, keys))

    x = torch.randn(8, 16)
    report = msprobe.compare(model([]), (x,), reference=model(["past_key_values"]))
    assert report.notes == ["only the reference has output.past_key_values"]
    failure(msprobe, model([]), model(["hidden"]), x)


def test_a_module_that_returns_another_tensor(msprobe):
    model = nn.Sequential(Code(lambda _, x: (x.sin(), x.cos())[0]), nn.Linear(16, 4))
    new = edited(model, "0", lambda _, x: (x.sin(), x.cos())[1])
    assert failure(msprobe, new, model, torch.randn(8, 16)).report.culprit.module == "0"


def test_a_backward_fault_is_blamed_on_the_backward_op(msprobe):
    class Tanh(torch.autograd.Function):
        forward = staticmethod(lambda context, x: x.tanh())
        backward = staticmethod(lambda context, grad: grad / 2)

    old, x = nn.Sequential(nn.Linear(16, 16), Code(lambda _, x: x.sinh() / x.cosh())), torch.randn(8, 16)
    culprit = failure(
        msprobe, edited(old, "1", lambda _, x: Tanh.apply(x)), old, x, backward=True
    ).report.culprit
    assert (culprit.op, culprit.phase) == ("Tanh", "backward")


def test_checkpointing_with_a_leaf_of_the_model_s_own(msprobe):
    def plain(m, ids):
        return m.layers(m.embed(ids))

    def checkpointed(m, ids):
        return checkpoint(m.layers, m.embed(ids).requires_grad_(), use_reentrant=False)

    layers = nn.Sequential(nn.Linear(8, 8), nn.GELU(), nn.Linear(8, 8))
    model = Code(plain, embed=nn.Embedding(9, 8).requires_grad_(False), layers=layers)
    for new, old in ((edited(model, "", checkpointed), model), (model, edited(model, "", checkpointed))):
        assert msprobe.compare(new, (torch.arange(4),), reference=old, backward=True).passed


def test_rules_that_ignore_everything_compare_nothing(msprobe):
    with pytest.raises(MsprobeError, match="compared nothing"):
        msprobe.compare(
            stages(last=torch.neg),
            (torch.randn(8, 16),),
            reference=stages(),
            tolerance={"op": "*", "ignore": True},
        )


def test_many_results_that_are_computed_another_way(project):
    project.write("""
        def test(msprobe):
            pairs = torch.randn(600, 2, 128)
            with msprobe.golden():
                for number, (x, y) in enumerate(pairs):
                    wrong = number == int(os.environ.get("WRONG", -1))
                    x.dot(x if wrong else y) if CHANGED else (x * y).sum()
    """).record()
    project.passes(changed=True)
    assert project.check(changed=True, WRONG="500")["culprit"]["name"] == "dot#500"


def test_changed_labels_are_blamed_where_they_are_used(project):
    source = """
        def test(msprobe):
            model, x = nn.Linear(4, 9), torch.randn(2, 3, 4)
            ids = [torch.tensor([1, 2, 0]), torch.tensor([3, 0, 0])]
            labels = ids if CHANGED else [row.masked_fill(row == 0, -100) for row in ids]
            with msprobe.golden(model):
                torch.stack(ids)
                wanted = torch.stack(labels)
                F.cross_entropy(model(x).flatten(0, 1), wanted.flatten()).backward()
    """
    assert "it comes in through stack" in project.blames(source, op="cross_entropy", cause="inputs")["text"]


def test_bookkeeping_in_a_method_is_no_result(project):
    project.write("""
        class Generator(nn.Embedding):
            def generate(self, ids):
                for _ in range(3):
                    (ids.max() > 5) if CHANGED else torch.ones_like(ids).cumsum(0)
                    token = self(ids[-1:]).argmax(-1) + int(os.environ.get("SHIFT", 0)) * (len(ids) == 3)
                    ids = torch.cat([ids, token])
                return ids

        def test(msprobe):
            model = Generator(9, 8)
            with msprobe.golden(model):
                model.generate(torch.tensor([1]))
    """).record()
    project.passes(changed=True)
    assert project.check(changed=True, SHIFT="1")["culprit"]["name"] == "add#2"


def test_a_large_change_is_not_undone_by_an_op_that_is_sensitive_to_rounding(msprobe):
    model, x = residual_model(torch.bfloat16), torch.randn(13, 64).bfloat16()
    x[0] *= 1000
    new = edited(model, "1", lambda m, x: m.linear(x + m.norm(x)) ** 2)
    with scaled(aten.rsqrt.default, 1 + 2**-22):
        assert failure(msprobe, new, model, x).report.culprit.module == "1"


def test_a_child_that_is_given_another_tensor_or_is_not_called(msprobe):
    def child():
        return nn.Sequential(nn.Sequential(nn.Linear(16, 16)), nn.Tanh())

    inner = Code(lambda m, x: m.second(m.first(x)), first=child(), second=child())
    model, x = nn.Sequential(inner, nn.Linear(16, 4)), torch.randn(8, 16)
    miswired = edited(model, "0", lambda m, x: (m.first(x), m.second(x))[1])
    assert failure(msprobe, miswired, model, x).report.culprit.module == "0"
    dropped = edited(model, "0", lambda m, x: m.first(x))
    assert failure(msprobe, dropped, model, x).report.culprit.module == "0.second"


def test_gradients_of_fused_weights_cannot_be_compared(msprobe):
    old = Code(
        lambda m, x: m.up(x) * m.gate(x), up=nn.Linear(8, 4, bias=False), gate=nn.Linear(8, 4, bias=False)
    )
    new = Code(lambda m, x: torch.mul(*m.both(x).chunk(2, -1)), both=nn.Linear(8, 8, bias=False))
    new.both.weight.data = torch.cat([old.up.weight.data, old.gate.weight.data])
    x = torch.randn(5, 8)
    assert msprobe.compare(new, (x,), reference=old).passed
    assert "up.weight.grad" in str(failure(msprobe, new, old, x, backward=True)).replace("gate.", "up.")
    rules = [{"op": f"{name}.*", "ignore": True} for name in ("up", "gate", "both")]
    assert msprobe.compare(new, (x,), reference=old, backward=True, tolerance=rules).passed


def test_a_near_tie_excuses_no_changed_program(project):
    project.write("""
        class Routed(nn.Module):
            def forward(self, x, scores):
                row = x[scores.tanh().argmax()]
                edit = os.environ.get("EDIT")
                row = row.sin().exp() if edit == "ops" else row.abs()
                return {"row": row} if edit == "lost" else {"row": row, "sum": x.sum(0)}

        def test(msprobe):
            model, x = Routed(), torch.randn(2, 16)
            scores = torch.tensor([0.5, 0.5 + (4e-7 if CHANGED else -4e-7)])
            with msprobe.golden(model):
                model(x, scores)
    """).record()
    assert "near tie" in project.passes(changed=True)["text"]
    assert project.check(changed=True, EDIT="ops")["culprit"]["op"] == "sin"
    assert project.check(changed=True, EDIT="lost")["culprit"]["op"] == "sum"


@pytest.mark.parametrize(
    ("old", "new", "op"),
    [
        ("assert F.mse_loss(model(x), x) > 0", "assert F.l1_loss(model(x), x) > 0", "l1_loss"),
        (
            "model.fc1.register_forward_hook(keep(torch.sum)); model(x)",
            "model.fc1.register_forward_hook(keep(torch.mean)); model(x)",
            "mean",
        ),
        (
            "(model(x) + 300).var(0, correction=0)",
            "(y := model(x) + 300).square().mean(0) - y.mean(0).square()",
            "square",
        ),
    ],
)
def test_results_that_the_model_does_not_return(project, old, new, op):
    source = f"""
        def test(msprobe):
            model, x, kept = MLP(), torch.randn(8, 32), []
            keep = lambda reduce: lambda module, args, output: kept.append(reduce(output))
            with msprobe.golden(model):
                if CHANGED:
                    {new}
                else:
                    {old}
    """
    project.blames(source, op=op)


def test_clipping_that_does_not_clip(project):
    project.write("""
        def test(msprobe):
            model = MLP()
            with msprobe.golden(model):
                model(torch.randn(8, 32)).sum().backward()
                if CHANGED:
                    nn.utils.clip_grad_norm_(model.parameters(), float(os.environ.get("NORM", 1e9)))
    """).record()
    project.passes(changed=True)
    assert not project.check(changed=True, NORM="1")["passed"]


@pytest.mark.parametrize("change", ["weight", "operand"])
def test_an_accepted_change_hides_no_other_weight_or_tensor(msprobe, change):
    def model(activation, change=None):
        def run(m, x):
            near = x + 0.05 * m.linear(x)
            return (x if change == "operand" else near) + near

        torch.manual_seed(1)
        last = Code(run, linear=nn.Linear(16, 16))
        last.linear.weight.data *= 1.3 if change == "weight" else 1
        return nn.Sequential(nn.Linear(16, 16), activation(), last)

    new, rule = model(nn.SiLU, change), {"op": "silu", "rel_l2": 0.5}
    assert (
        failure(msprobe, new, model(nn.GELU), torch.randn(8, 16), tolerance=rule).report.culprit.module[0]
        == "2"
    )


def test_an_accepted_change_hides_no_other_tensor_being_returned(msprobe):
    def model(activation, chosen):
        torch.manual_seed(1)
        last = Code(lambda m, x: (near := m.linear(x), near + 0.2 * x)[chosen], linear=nn.Linear(16, 16))
        return nn.Sequential(activation(), last)

    failure(
        msprobe,
        model(nn.SiLU, 0),
        model(nn.GELU, 1),
        torch.randn(8, 16),
        tolerance={"op": "silu", "rel_l2": 0.5},
    )


def test_a_cache_that_has_lost_a_layer(msprobe):
    def model(layers):
        return Code(
            lambda _, x: {"cache": (keys := [x.sin(), x.cos()])[:layers], "logits": keys[0] + keys[1]}
        )

    assert "output.cache.1" in str(failure(msprobe, model(1), model(2), torch.randn(8, 16)))


def test_huge_masks_hide_no_score_that_is_as_large_as_a_small_mask(msprobe):
    def model(scale):
        mask = torch.full((16, 16), torch.finfo().min).triu(1)
        return nn.Sequential(Code(lambda _, x: x * scale), Code(lambda _, x: x + mask))

    assert failure(msprobe, model(2e4), model(1.0), torch.randn(16, 16)).report.culprit.op == "mul"


def test_a_call_with_the_same_bits_does_not_turn_a_near_tie_into_a_fault(project):
    project.write("""
        class Choice(nn.Module):
            def forward(self, x):
                return (x.swapaxes(1, 0) if CHANGED else x.transpose(0, 1)).tanh().argmax(0)

        def test(msprobe):
            model, x = Choice(), torch.tensor([[0.5, 0.5 + (4e-7 if CHANGED else -4e-7)], [0.1, 0.2]])
            with msprobe.golden(model):
                model(x)
    """).record()
    assert "near tie" in project.passes(changed=True)["text"]


def test_a_changed_program_is_not_taken_for_a_wrong_kernel(msprobe):
    def router(scale):
        return nn.Sequential(Code(lambda _, x: (logits := x * scale, logits.softmax(-1).cumsum(-1))))

    x = torch.randn(8, 16)
    assert faults(failure(msprobe, router(2), router(3), x)) == [("0", "mul", "arguments")]

    def clamp(choose):
        return Code(lambda _, x: choose(x.abs() + 1, torch.zeros_like(x)).exp().sum(0))

    assert failure(msprobe, clamp(torch.maximum), clamp(torch.minimum), x).report.culprit.cause == "structure"
