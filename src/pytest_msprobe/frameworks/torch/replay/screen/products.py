"""Matrix products and their gradients, each of which is another matrix product."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass
from string import ascii_letters

import numpy as np

from pytest_msprobe.frameworks.torch.replay.screen import folding
from pytest_msprobe.frameworks.torch.replay.screen.operands import Operands, spans
from pytest_msprobe.judge.call.distance import Rounding
from pytest_msprobe.judge.call.replay import Piece
from pytest_msprobe.trace.dtypes import EPS32
from pytest_msprobe.trace.records import Array
from pytest_msprobe.trace.slots import forward_slot, is_gradient_slot

_EQUATION = re.compile(r"([a-zA-Z]+),([a-zA-Z]+)->([a-zA-Z]+)")
_SMALLEST = 1 << 15  # a batch of smaller matrices is quicker to redo in blocks
_MOST_LOUD = 1 / 4
_SIDE = 512  # of a tile


@dataclass(frozen=True)
class Product:
    """``alpha * einsum(left, right) + beta * bias``. ``labels`` names the axes of the factors and "out"."""

    left: str
    right: str
    labels: dict[str, str]
    bias: str | None = None
    alpha: float = 1.0
    beta: float = 1.0


def parse(call: Operands) -> Product | None:
    """None unless the call is a product of large matrices."""
    product = _parse(call) if call.is_plain else None
    if product is None or product.alpha == 0:  # the factors are then not read
        return None
    arrays = {slot: call.given[slot] for slot in (product.left, product.right)}
    if any(array.dtype.kind in "biu" or not array.size for array in arrays.values()):
        return None
    lengths: dict[str, int] = {}
    for slot, array in arrays.items():
        for label, length in zip(product.labels[slot], array.shape, strict=True):
            if lengths.setdefault(label, length) != length:  # it is broadcast
                return None
    every = list(product.labels.values())
    repeated = any(len(set(labels)) < len(labels) for labels in every)
    if repeated or any("".join(every).count(label) < 2 for label in lengths):
        return None
    batch = set.intersection(*map(set, every))
    largest = max(math.prod(lengths[label] for label in set(labels) - batch) for labels in every)
    return product if largest >= _SMALLEST or not batch else None


def _parse(call: Operands) -> Product | None:
    given = call.given
    options = call.snapshot.arguments
    if call.name == "einsum":
        match = _EQUATION.fullmatch(str(options.get("0")).replace(" ", ""))
        factors = [slot for slot in given if not is_gradient_slot(slot)]
        if match is None or len(factors) != 2:
            return None
        return Product(factors[0], factors[1], dict(zip([*factors, "out"], match.groups(), strict=True)))
    if call.name == "linear":
        left = call.slot(0, "input")
        right = call.slot(1, "weight")
        bias = call.slot(2, "bias")
        if given[right].ndim != 2:
            return None
        rows = ascii_letters[: given[left].ndim - 1]
        labels = {left: f"{rows}K", right: "NK", "out": f"{rows}N"}
        return Product(left, right, labels, bias if bias in given else None)
    if call.name in ("mm", "bmm", "matmul"):
        left = call.slot(0, "input")
        right = call.slot(1, "mat2", "other")
        return _matmul(call, left, right, None)
    if call.name in ("addmm", "baddbmm"):
        left = call.slot(1, "mat1", "batch1")
        right = call.slot(2, "mat2", "batch2")
        return _matmul(call, left, right, call.slot(0, "input"))
    return None


def _matmul(call: Operands, left: str, right: str, bias: str | None) -> Product | None:
    if any(slot not in call.given or call.given[slot].ndim < 2 for slot in (left, right)):
        return None
    depths = [call.given[slot].ndim - 2 for slot in (left, right)]
    batch = ascii_letters[: max(depths)]
    first, second = (batch[len(batch) - depth :] for depth in depths)
    labels = {left: f"{first}MK", right: f"{second}KN", "out": f"{batch}MN"}
    options = call.snapshot.arguments
    return Product(left, right, labels, bias, options.get("alpha", 1.0), options.get("beta", 1.0))


def pieces(call: Operands, product: Product, *, fold: bool) -> Iterator[Piece]:
    arrays = dict(call.given)
    labels = product.labels
    if not call.snapshot.backward:
        bias = arrays[product.bias] if product.bias and product.beta else None
        yield from _check("out", call.answers["out"], "out", arrays, product, bias, fold)
    elif call.has_every_gradient():
        arrays["out"] = arrays["grad.out"]
        for name in call.wanted:
            slot = forward_slot(name)
            ours = call.answers[name]
            if ours.shape != arrays[slot].shape:
                return
            if slot in labels:
                yield from _check(name, ours, slot, arrays, product, None, fold)
            else:
                yield Piece(name, ours, product.beta * _sum_to(arrays["out"], ours.shape))


def _sum_to(array: Array, shape: tuple[int, ...]) -> Array:
    """Undo broadcasting."""
    padded = (1,) * (array.ndim - len(shape)) + shape
    axes = tuple(axis for axis, length in enumerate(padded) if length == 1)
    return np.asarray(array.sum(axes, dtype=np.float64)).reshape(shape)


def _check(
    slot: str,
    ours: Array,
    role: str,
    arrays: dict[str, Array],
    product: Product,
    bias: Array | None,
    fold: bool,
) -> Iterator[Piece]:
    """``ours`` has the axes of ``role``, and should be the product of the two other arrays."""
    first, second = (name for name in product.labels if name != role)
    own, left, right = (product.labels[name] for name in (role, first, second))
    lengths = dict(zip(left + right, arrays[first].shape + arrays[second].shape, strict=True))
    if ours.shape != tuple(lengths[label] for label in own):
        return
    batch = [label for label in own if label in left and label in right]
    rows = [label for label in own if label not in right]
    columns = [label for label in own if label not in left]
    summed = [label for label in left if label not in own]

    def matrices(array: Array, labels: str, down: list[str], across: list[str]) -> Iterator[Array]:
        stack = array.transpose([labels.index(label) for label in batch + down + across])
        for index in np.ndindex(stack.shape[: len(batch)]):
            yield stack[index].reshape(math.prod(lengths[label] for label in down), -1)

    biases = None if bias is None else matrices(np.broadcast_to(bias, ours.shape), own, rows, columns)
    for result, a, b in zip(
        matrices(ours, own, rows, columns),
        matrices(arrays[first], left, rows, summed),
        matrices(arrays[second], right, summed, columns),
        strict=True,
    ):
        added = None if biases is None else next(biases)
        if fold and max(result.shape) >= folding.SHORTEST:
            yield from _folded(slot, result, a, b, added, product)
        else:
            yield from _tiles(slot, result, a, b, added, product)


def _folded(
    slot: str, ours: Array, a: Array, b: Array, bias: Array | None, product: Product
) -> Iterator[Piece]:
    """The shorter axis is folded: in a shorter sum, less rounding surrounds a wrong element."""
    rows, columns = ours.shape
    if columns < folding.SHORTEST or folding.SHORTEST <= rows < columns:
        ours, a, b, bias = ours.T, b.T, a.T, None if bias is None else bias.T
    got = folding.fold(ours, 1)
    exact = product.alpha * folding.contract(a, 1, folding.fold(b, 1))
    if bias is not None:
        exact = exact + product.beta * _fold_bias(bias)
    # The rounding of a row with outliers could hide a wrong element beside them, so it is redone in full.
    typical = math.sqrt(np.square(got, dtype=np.float64).sum() / ours.size)
    allowed = Rounding("float32", EPS32, len(b)).of_element * typical
    loud = (np.abs(got - exact) > allowed / 2).any(1)
    if loud.any() and loud.mean() <= _MOST_LOUD:
        yield from _tiles(slot, ours[loud], a[loud], b, None if bias is None else bias[loud], product)
        got = got[~loud]
        exact = exact[~loud]
    yield Piece(slot, got, exact, rough=True)


def _fold_bias(bias: Array) -> Array:
    if bias.strides[0] == 0:
        return folding.fold(bias[:1], 1)
    if bias.strides[1] == 0:
        return np.outer(bias[:, 0], folding.weights(bias.shape[1]).sum(0))
    return folding.fold(bias, 1)


def _tiles(
    slot: str, ours: Array, a: Array, b: Array, bias: Array | None, product: Product
) -> Iterator[Piece]:
    work = folding.working_type((ours, a, b), folded=False)
    for rows in spans(len(a), 1, _SIDE):
        for columns in spans(b.shape[1], 1, _SIDE):
            exact = np.zeros(ours[rows, columns].shape)
            for terms in spans(len(b), 1, 2 * _SIDE):
                exact += a[rows, terms].astype(work) @ b[terms, columns].astype(work)
            exact *= product.alpha
            if bias is not None:
                exact += product.beta * bias[rows, columns].astype(np.float64)
            yield Piece(slot, ours[rows, columns], exact)
