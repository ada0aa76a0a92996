"""Small programs with one kernel replaced, for tests/judge/call/test_kernel_check.py."""

from collections.abc import Callable
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

import torch
import torch.nn.functional as F

from fixtures.faults import aten, plant

HALF = torch.bfloat16


@dataclass
class Case:
    program: Callable
    kernels: dict
    blamed: str | None = None  # None if the kernels are sound
    says: str = ""
    shared: bool = False  # float64 has the replaced kernels too

    @contextmanager
    def planted(self):
        with ExitStack() as stack:
            for op, kernel in self.kernels.items():
                stack.enter_context(plant(op, hidden(kernel), **({"dtypes": None} if self.shared else {})))
            yield


def hidden(kernel):
    """No recorder sees inside a real kernel."""

    def run(*args, **kwargs):
        with torch._C.DisableTorchFunction():
            return kernel(*args, **kwargs)

    return run


def randn(*shape, grad=False):
    return torch.randn(shape).to(HALF).requires_grad_(grad)


def exactly(sound, *args, **kwargs):
    wide = [a.double() if isinstance(a, torch.Tensor) and a.is_floating_point() else a for a in args]
    return sound(*wide, **kwargs)


def spoiled(change, position=None):
    """A kernel that rounds correctly, once `change` has been applied to the result at `position`."""

    def kernel(sound, *args, **kwargs):
        like, exact = sound(*args, **kwargs), exactly(sound, *args, **kwargs)
        if position is None:
            return change(exact).to(like.dtype)
        results = [change(e) if n == position else e for n, e in enumerate(exact)]
        return tuple(None if e is None else e.to(own.dtype) for e, own in zip(results, like, strict=True))

    return kernel


def with_bits(count):
    def change(exact):
        mantissa, exponent = exact.frexp()
        return torch.ldexp((mantissa * 2**count).round() / 2**count, exponent)

    return change


def in_two_halves(sound, a, b):
    x, y = a.float(), b.float()
    return (sound(x[:, 32:], y[32:]) + sound(x[:, :32], y[:32])).to(a.dtype)


def sums_in_its_dtype(sound, a, b):
    return sum(sound(a[:, k : k + 16], b[k : k + 16]) for k in range(0, len(b), 16))


def units_off(units):
    """Up or down, by a bit of the input."""

    def kernel(sound, x, *args):
        result = exactly(sound, x, *args).to(x.dtype)
        signs = (x.view(torch.int16) // 2 % 2) * 2 - 1
        return (result.view(torch.int16) + units * signs).view(x.dtype)

    return kernel


def product():
    a, b = randn(64, 512), randn(512, 64)
    return lambda: a.mm(b)


def long_product():
    a, b = torch.rand(2, 8, 4400).to(HALF)
    return lambda: a.mm(b.T)


def behind_many_products(last):
    def program():
        x, weights = randn(256, 64), [randn(64, 64) / 8 for _ in range(24)]

        def step():
            hidden = x
            for weight in weights:
                hidden = hidden.mm(weight)
            last(hidden.float())

        return step

    return program


def with_gradient(function, *shapes):
    def program():
        inputs = [randn(*shape, grad=True) for shape in shapes]
        grad = torch.randn_like(function(*inputs))
        return lambda: function(*inputs).backward(grad)

    return program


def beside_outliers():
    x = randn(64, 256)
    x[0, 0] = 3000
    factor = torch.full_like(x, 1.7)
    return lambda: x * factor


def all_but_the_first_row(sound, x, other):
    exact = exactly(sound, x, other)
    noisy = exact + sound(exact, (exact / 1e-3).sin()) / 50
    return torch.cat([exact[:1], noisy[1:]]).to(x.dtype)


def small_update():
    weight, step = randn(64, 64).abs() + 1, randn(64, 64) / 200
    return lambda: weight.clone().add_(step)


def float32_update():
    weight, step = torch.rand(64, 64) + 1, torch.randn(64, 64) / 1e6
    return lambda: weight.clone().add_(step)


def stalling_sum():
    table = randn(2, 64, grad=True)
    return lambda: F.embedding(IDS.repeat(2) * 0, table).backward(torch.ones(4096, 64, dtype=HALF))


def recurrent_with_dropout(dtype):
    def program():
        layers, x = torch.nn.LSTM(8, 8, 2, dropout=0.2).to(dtype), torch.randn(4, 2, 8).to(dtype)
        return lambda: layers(x)[0].sum().backward()

    return program


def group_norm_under_autocast():
    x, weight, grad = randn(4, 32, 8, 8), torch.randn(32, requires_grad=True), randn(4, 32, 8, 8)

    def step():
        with torch.autocast("cpu", HALF):
            result = F.group_norm(x, 4, weight)
        result.backward(grad)

    return step


def doubled_layer(sound, *args):
    first, *rest = sound(*args)
    return first * 2, *rest


IDS = torch.arange(2048) % 4
layer_norm = with_gradient(lambda x, w, b: F.layer_norm(x, [32], w, b), (256, 32), (32,), (32,))
convolution = with_gradient(F.conv1d, (2, 16, 42), (48, 16, 3))
batch_norm = with_gradient(lambda x, w: F.batch_norm(x, None, None, w, training=True), (4, 24, 8, 8), (24,))
attention = with_gradient(F.scaled_dot_product_attention, *[(2, 2, 48, 16)] * 3)
embedding = with_gradient(lambda table: F.embedding(IDS, table), (4, 64))
tanh = with_gradient(torch.tanh, (64, 64))
ATTENTION = aten._scaled_dot_product_flash_attention_for_cpu.default

FAULTS = {
    "scale below rounding": Case(
        product, {aten.mm.default: spoiled(lambda y: y * 1.001)}, "mm", "too large on average"
    ),
    "offset below rounding": Case(
        product, {aten.mm.default: spoiled(lambda y: y - 0.02)}, "mm", "too low by"
    ),
    "sums in bfloat16": Case(product, {aten.mm.default: sums_in_its_dtype}, "mm"),
    "under inherited error": Case(
        behind_many_products(lambda x: (x.square() + 1).rsqrt()),
        {aten.mm.default: in_two_halves, aten.rsqrt.default: spoiled(lambda y: y * 1.003)},
        "rsqrt",
    ),
    "under amplified error": Case(
        behind_many_products(lambda x: (8 * x).sin()),
        {aten.mm.default: in_two_halves, aten.sin.default: spoiled(lambda y: y * 1.03)},
        "sin",
    ),
    "three bits": Case(
        convolution, {aten.convolution_backward.default: spoiled(with_bits(3), 1)}, "conv1d.backward"
    ),
    "six bits, within a sum's own error": Case(
        layer_norm,
        {aten.native_layer_norm_backward.default: spoiled(with_bits(6), 1)},
        "layer_norm.backward",
        "keep 6 bits of 8",
    ),
    "scale within a sum's own error": Case(
        embedding,
        {aten.embedding_dense_backward.default: spoiled(lambda y: y * 1.04)},
        "embedding.backward",
        "too large on average",
    ),
    "a norm's weight gradient": Case(
        batch_norm,
        {aten.native_batch_norm_backward.default: spoiled(lambda y: y * 1.02, 1)},
        "batch_norm.backward",
    ),
    "fused attention": Case(
        attention, {ATTENTION: spoiled(lambda y: y * 1.003, 0)}, "scaled_dot_product_attention"
    ),
    "beside outliers": Case(beside_outliers, {aten.mul.Tensor: all_but_the_first_row}, "mul", "outliers"),
    "three units off": Case(tanh, {aten.tanh.default: units_off(3)}, "tanh"),
    "a float32 step uphill": Case(
        float32_update, {aten.add_.Tensor: lambda sound, x, step: sound(x, -step)}, "add_"
    ),
    "no gradient, where a sum stalls": Case(
        stalling_sum, {aten.embedding_dense_backward.default: spoiled(torch.zeros_like)}, "embedding.backward"
    ),
    "a fused layer beside dropout": Case(
        recurrent_with_dropout(torch.float32), {aten.mkldnn_rnn_layer.default: doubled_layer}, "LSTM/lstm"
    ),
    "a float32 gradient under autocast": Case(
        group_norm_under_autocast,
        {aten.native_group_norm_backward.default: spoiled(lambda y: y * 1.0005, 1)},
        "group_norm.backward",
    ),
    "a count of ids": Case(
        lambda: lambda: torch.histc(IDS.float(), 4, 0, 4),
        {aten.histc.default: spoiled(lambda y: y + 1)},
        "histc",
    ),
    "a quarter of an update": Case(
        small_update, {aten.add_.Tensor: lambda sound, x, step: sound(x, step / 4)}, "add_"
    ),
}
SOUND = {
    "another order": Case(behind_many_products(torch.sin), {aten.mm.default: in_two_halves}),
    "a better norm": Case(layer_norm, {aten.native_layer_norm_backward.default: spoiled(lambda y: y, 0)}),
    "a better embedding": Case(embedding, {aten.embedding_dense_backward.default: spoiled(lambda y: y)}),
    "a better convolution": Case(convolution, {aten.convolution_backward.default: spoiled(lambda y: y, 0)}),
    "a better attention": Case(attention, {ATTENTION: spoiled(lambda y: y, 0)}),
    "a sum that does not stall": Case(
        stalling_sum, {aten.embedding_dense_backward.default: spoiled(lambda y: y)}
    ),
    "steps beside dropout": Case(recurrent_with_dropout(HALF), {aten.sigmoid.default: spoiled(lambda y: y)}),
    "two units off": Case(tanh, {aten.tanh.default: units_off(2)}),
}
CASES = FAULTS | SOUND
SHARED = Case(product, {aten.mm.default: lambda sound, a, b: sound(a, b) * 1.03}, "mm", shared=True)
LONG_SUMS = Case(long_product, {aten.mm.default: sums_in_its_dtype}, "mm")
