"""Ops on subclassed, sparse and nested tensors are verified, and a tensor that cannot be read is an error."""

import warnings
from contextlib import contextmanager, suppress

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from fixtures.faults import aten, plant
from fixtures.small import scaled
from fixtures.subclasses import Backend, Dequantizing, Dynamic, Int8, Tagged
from pytest_msprobe import MsprobeError, NumericalMismatch

pytestmark = pytest.mark.filterwarnings("ignore:.*(prototype|beta|[Ss]parse invariant)")
LEVELS = ["mix", "kernel"]


@pytest.fixture
def shadow(msprobe):
    """`work` passes with every call verified and no bit changed. Returns the op that `fault` fails."""

    def run(work, fault, **options):
        unwatched = work()
        with msprobe.shadow(**options) as check:
            watched = work()
        assert torch.equal(watched, unwatched)
        assert not check.report.coverage["not_compared"]
        assert not check.report.notes
        with pytest.raises(NumericalMismatch) as caught, fault, msprobe.shadow(**options):
            work()
        return caught.value.report.culprit.op, caught.value.report.culprit.phase

    return run


def quantized(kind, dtype=torch.float32):
    layer = nn.Linear(64, 32, dtype=dtype)
    layer.weight = nn.Parameter(kind.of(layer.weight), requires_grad=False)
    return layer, torch.randn(24, 64, dtype=dtype)


@pytest.mark.slow
@pytest.mark.parametrize("level", LEVELS)
@pytest.mark.parametrize(
    ("kind", "dtype", "context"),
    [(Int8, torch.float32, torch.inference_mode), (Dequantizing, torch.bfloat16, torch.no_grad)],
)
def test_the_kernels_within_a_quantized_weight_are_verified(shadow, kind, dtype, context, level):
    with context():
        layer, x = quantized(kind, dtype)
        assert shadow(lambda: layer(x), scaled(aten.addmm.default, 1.1), level=level)[0] in (
            "addmm",
            "linear",
        )


@pytest.mark.slow
@pytest.mark.parametrize("level", LEVELS)
def test_the_backward_of_a_quantized_weight_is_verified(shadow, level):
    layer, x = quantized(Int8)

    def work():
        return torch.autograd.grad(layer(x.requires_grad_()).tanh().sum(), x)[0]

    shadow(work, scaled(aten.mm.default, 1.1), level=level)  # the forward pass uses addmm


@pytest.mark.slow
@pytest.mark.parametrize("level", LEVELS)
def test_quantized_activations_are_no_fault_and_a_wrong_integer_product_is(shadow, level):
    layer, x = quantized(Dynamic)
    fault = plant(aten._int_mm.default, lambda sound, a, b: sound(a, b) + 1, dtypes=None)
    with torch.inference_mode() if level == "kernel" else torch.no_grad():
        assert shadow(lambda: layer(x), fault, level=level)[0] == "_int_mm"


def test_the_formula_of_a_class_is_checked_against_its_dequantized_weight(shadow, monkeypatch):
    layer, x = quantized(Dequantizing)
    assert shadow(lambda: layer(x), patched(Dequantizing, "gain", 1.1))[0] == "linear"


@contextmanager
def patched(owner, name, value):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(owner, name, value)
        yield


def test_what_a_class_computes_out_of_sight_is_not_counted_as_verified(msprobe):
    class InNumpy(Int8):
        @classmethod
        def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
            if func is not aten.mm.default:
                raise NotImplementedError(func)
            return torch.from_numpy(args[0].numpy() @ (args[1].integers.numpy() * args[1].scale.numpy()))

    x, weight = torch.randn(8, 16), InNumpy.of(torch.randn(16, 4))
    with suppress(MsprobeError), msprobe.shadow() as check:
        torch.mm(x, weight)
    assert [gap["op"] for gap in check.report.coverage["not_compared"]] == ["mm"]


@pytest.mark.slow
def test_a_subclass_with_plain_memory_is_verified(shadow):
    weight, x = Tagged(torch.randn(32, 64)), torch.randn(24, 64)

    def work():
        return torch.autograd.grad(F.linear(x, weight).tanh().sum(), weight)[0]

    assert shadow(work, scaled(aten.mm.default, 1.1))[0] == "linear"


@pytest.mark.slow
@pytest.mark.parametrize("level", LEVELS)
@pytest.mark.parametrize("op", [aten.add.Tensor, aten.mul_.Tensor, aten.tanh_backward.default], ids=str)
def test_a_backend_with_no_inner_tensors_is_read_by_a_copy(shadow, op, level):
    a, b = Backend(torch.randn(16, 32)).requires_grad_(), Backend(torch.randn(16, 32))

    def work():
        copy = torch.empty_like(b).copy_(b)
        return torch.autograd.grad((a + b).mul_(copy).tanh(), a, b)[0].memory()

    assert shadow(work, patched(Backend, "faulty", op), level=level)[0] in op.__name__


@pytest.mark.parametrize("check", ["shadow", "finite"])
def test_a_tensor_that_cannot_be_read_is_an_error_until_it_is_waived(msprobe, monkeypatch, check):
    monkeypatch.setattr(Backend, "copies_to_host", False)
    x, unreadable = torch.randn(4, 4), Backend(torch.randn(4, 4))
    message = r'(?s)add at .* cannot be checked: .* a Backend, .* exclude=\["add"\]'
    with pytest.raises(MsprobeError, match=message), getattr(msprobe, check)():
        x.exp(), unreadable + unreadable
    with getattr(msprobe, check)(exclude=["add"]):
        x.exp(), unreadable + unreadable


def test_a_rule_waives_a_tensor_that_cannot_be_read(project):
    project.write("""
        from fixtures.subclasses import Backend

        def test(msprobe, monkeypatch):
            monkeypatch.setattr(Backend, "copies_to_host", False)
            model, x = nn.Tanh(), torch.randn(4, 4)
            with msprobe.golden(model):
                model(Backend(x)), x.exp()
    """)
    result = project.error("*tanh at test_model.py:* cannot be checked*", arguments=["--msprobe-golden"])
    assert not project.goldens()
    result.stdout.fnmatch_lines(['*op = "tanh"', "*ignore = true"])
    project.configure('[[tool.pytest-msprobe.tolerance]]\nop = "tanh"\nignore = true')
    project.record()
    project.passes()


def test_a_golden_tells_changed_integers_and_scales_from_a_faulty_kernel(project):
    project.write("""
        from fixtures.subclasses import Backend, Dequantizing, Int8
        from pytest_msprobe import NumericalMismatch

        @pytest.mark.parametrize("kind", [Int8, Dequantizing])
        @pytest.mark.parametrize("change", ["integers", "scale", "kernel"])
        def test_weight(msprobe, kind, change):
            layer, x = nn.Linear(64, 32), torch.randn(8, 64)
            layer.weight = nn.Parameter(kind.of(layer.weight), requires_grad=False)
            if CHANGED and change != "kernel":
                getattr(layer.weight, change)[0].neg_()
            fault = scaled(aten.addmm.default, 1.1) if change == "kernel" else nullcontext()
            with when_changed(pytest.raises(NumericalMismatch)) as caught:
                with when_changed(fault), msprobe.golden(layer):
                    layer(x)
            if CHANGED:
                assert caught.value.report.culprit.cause == ("kernel" if change == "kernel" else "parameters")

        @pytest.mark.parametrize("summaries", ["host", "device"])
        def test_backend(msprobe, monkeypatch, summaries):
            a, b = Backend(torch.randn(16, 32)), Backend(torch.randn(16, 32))
            monkeypatch.setattr(Backend, "faulty", aten.add.Tensor if CHANGED else None)
            failing = when_changed(pytest.raises(NumericalMismatch, match="add"))
            with failing, msprobe.golden(summaries=summaries):
                a + b
    """).record()
    project.run().assert_outcomes(passed=8)
    project.run(changed=True).assert_outcomes(passed=8)


def sparse(layout, dtype):
    dense = (torch.randn(24, 32) * (torch.rand(24, 32) < 0.3)).to(dtype)
    if layout == "uncoalesced":
        once = dense.to_sparse()
        return torch.sparse_coo_tensor(once.indices().repeat(1, 2), once.values().repeat(2), dense.shape)
    return dense.to_sparse(layout=getattr(torch, layout))


@pytest.mark.slow
@pytest.mark.parametrize("level", LEVELS)
@pytest.mark.parametrize("layout", ["sparse_coo", "uncoalesced", "sparse_csr", "sparse_csc"])
def test_a_sparse_product_is_verified(shadow, layout, level):
    matrix, x = sparse(layout, torch.float32), torch.randn(32, 8, requires_grad=True)
    device = "SparseCPU" if matrix.is_sparse else "SparseCsrCPU"

    def work():
        return torch.autograd.grad((matrix @ x).tanh().sum(), x)[0]

    assert shadow(work, off_by_a_tenth(aten.mm.default, device), level=level) in [
        ("matmul", "forward"),
        ("mm", "forward"),
    ]


@contextmanager
def off_by_a_tenth(op, key):
    if not hasattr(torch.library, "get_kernel"):
        pytest.skip("this torch cannot call the kernel that a planted fault replaces")
    sound = torch.library.get_kernel(op, key)

    def faulty(keys, *args, **kwargs):
        result = sound.call_boxed(keys, *args, **kwargs)
        return result if result.dtype == torch.float64 else result.mul_(1.1)

    with torch.library._scoped_library("aten", "IMPL") as library:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # that a kernel is being overridden
            library.impl(op, faulty, key, with_keyset=True)
        yield


@pytest.mark.parametrize("level", LEVELS)
def test_sparse_gradients_and_their_update_are_verified(shadow, level):
    start, ids = torch.randn(20, 8), torch.randint(20, (30,))

    def work():
        table = start.clone().requires_grad_()
        F.embedding(ids, table, sparse=True).tanh().sum().backward()
        torch.optim.SGD([table], lr=0.5).step()
        return table.detach()

    assert shadow(work, off_by_a_tenth(aten.add_.Tensor, "SparseCPU"), level=level)[0] == "add_"


@pytest.mark.parametrize("level", LEVELS)
def test_gradients_of_sparse_tensors_are_verified(shadow, level):
    matrix, x = sparse("sparse_coo", torch.float32).requires_grad_(), torch.randn(32, 8)

    def work():
        loss = torch.sparse.mm(torch.sparse.softmax(matrix * 2, 1), x).square().sum()
        return torch.autograd.grad(loss, matrix)[0].to_dense()

    fault = off_by_a_tenth(aten._sparse_softmax_backward_data.default, "SparseCPU")
    assert shadow(work, fault, level=level)[1] == "backward"


@pytest.mark.parametrize("level", LEVELS)
@pytest.mark.parametrize("layout", [torch.strided, torch.jagged], ids=str)
def test_nested_tensors_are_verified(shadow, layout, level):
    rows = torch.nested.nested_tensor([torch.randn(n, 16) for n in (3, 7, 5)], layout=layout)
    layer, norm = nn.Linear(16, 16), nn.LayerNorm(16)

    def work():
        result = torch.nested.to_padded_tensor(F.gelu(layer(norm(rows))), 0.0)
        return torch.autograd.grad(result.square().sum(), layer.weight)[0]

    assert shadow(work, scaled(aten.gelu.default, 1.1), level=level) == ("gelu", "forward")
