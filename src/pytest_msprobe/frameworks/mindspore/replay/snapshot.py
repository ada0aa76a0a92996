"""A call as arrays and something to call with them, and how to run it again."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import mindspore as ms
import numpy as np

from pytest_msprobe.frameworks import nests
from pytest_msprobe.frameworks.mindspore import copies, host
from pytest_msprobe.frameworks.mindspore.host import Tensor
from pytest_msprobe.frameworks.mindspore.primitives import Primitive
from pytest_msprobe.frameworks.mindspore.private import executor
from pytest_msprobe.trace.records import Array
from pytest_msprobe.trace.slots import forward_slot, gradient_slot, is_gradient_slot, written_slot

Arrays = Mapping[str, Array]


@dataclass
class Callee:
    """A primitive; or a function or a cell, recorded as one op. None stands in for each tensor argument."""

    arguments: dict[str, Any]
    primitive: Primitive | None = None
    function: Callable[..., Any] | None = None
    cell: Any = None
    own: dict[str, Tensor] = field(default_factory=dict)  # the cell's parameters, by slot
    parameters: tuple[str, ...] = ()  # the arguments that were parameters: some primitives insist
    unread: dict[str, tuple[tuple[int, ...], str]] = field(default_factory=dict)  # shape and dtype
    exact: bool = True  # False if the recorded results may hold more than this call's share


@dataclass(frozen=True)
class Snapshot:
    """The gradient of the output ``out`` is among the arrays as ``grad.out``."""

    name: str
    callee: Callee
    arrays: dict[str, Array]
    wanted: tuple[str, ...]  # in a backward pass, its results: ``grad.0`` for argument 0
    device: str
    saved: Array | None = None  # in a backward pass, the result of the forward one

    @property
    def operands(self) -> dict[str, Array]:
        blanks = {slot: np.zeros(*form) for slot, form in self.callee.unread.items()}
        return blanks | {slot: a for slot, a in self.arrays.items() if not is_gradient_slot(slot)}

    @property
    def grads(self) -> dict[str, Array]:
        return {forward_slot(s): a for s, a in self.arrays.items() if is_gradient_slot(s)}

    @property
    def differentiated(self) -> list[str]:
        return [forward_slot(slot) for slot in self.wanted]

    def filled(self, tensors: Mapping[str, Any]) -> tuple[list[Any], dict[str, Any]]:
        args, kwargs = nests.split(nests.rebuild(self.callee.arguments, "", tensors.get))
        if self.callee.cell is not None and "gradients" in kwargs:  # an optimizer's first argument
            args.insert(0, kwargs.pop("gradients"))
        return args, kwargs


def run(snapshot: Snapshot, function: Callable[..., Any] | None = None) -> dict[str, Array]:
    """With MindSpore, in the arrays' own dtypes. ``function`` takes the callee's place. Use it aside."""
    try:
        return _run(snapshot, function)
    except Exception:
        executor.clear_res()  # or the next pass would go on with this one's graph
        raise


def _run(snapshot: Snapshot, function: Callable[..., Any] | None) -> dict[str, Array]:
    callee = snapshot.callee
    operands = snapshot.operands
    moving = snapshot.differentiated
    tensors = {slot: host.tensor(array) for slot, array in operands.items()}
    for slot in (*callee.own, *(slot for slot in callee.parameters if slot not in moving)):
        tensors[slot] = ms.Parameter(tensors[slot], name=slot, requires_grad=slot in moving)
    primitive = callee.primitive
    if function is None and callee.cell is not None:
        function = copies.of_cell(callee.cell, {id(old): tensors[slot] for slot, old in callee.own.items()})
    call: Any = function or callee.function or (primitive.build() if primitive else None)
    free = [slot for slot in moving if slot not in callee.own]

    def outputs(*given: Tensor) -> dict[str, Tensor]:
        args, kwargs = snapshot.filled(tensors | dict(zip(free, given, strict=True)))
        result = call(*args, **kwargs)
        return host.tensors_in(primitive.kind.results(result) if primitive else result, "out")

    def roots(*given: Tensor) -> Any:
        found = outputs(*given)
        return one_or_all([found[slot] for slot in snapshot.grads])

    if not moving:
        found = {slot: np.array(host.read(tensor)) for slot, tensor in outputs().items()}
        after = {slot: np.array(host.read(tensor)) for slot, tensor in tensors.items()}
        return found | {written_slot(s): a for s, a in after.items() if a.tobytes() != operands[s].tobytes()}
    weights = [slot for slot in moving if slot in callee.own]
    _, backward = ms.vjp(roots, *(tensors[s] for s in free), weights=[tensors[s] for s in weights] or None)
    grads = host.tensors_in(backward(*map(host.tensor, snapshot.grads.values())), "").values()
    return {gradient_slot(s): np.array(host.read(g)) for s, g in zip([*free, *weights], grads, strict=True)}


def one_or_all(tensors: list[Tensor]) -> Any:
    return tensors[0] if len(tensors) == 1 else tuple(tensors)


def run_reference(snapshot: Snapshot, reference: Callable[..., Any]) -> dict[str, Array]:
    """With NumPy. A reference returns its outputs; or a dict by slot, if it also writes arguments."""
    # Only the references need this package, and ``built_in_references`` has made sure that it is there.
    from autograd import grad
    from autograd import numpy as anp
    from autograd.tracer import getval

    operands = snapshot.operands
    moving = snapshot.differentiated
    settings = snapshot.callee.primitive.settings if snapshot.callee.primitive else {}

    def outputs(given: list[Array]) -> dict[str, Any]:
        args, _ = snapshot.filled(operands | dict(zip(moving, given, strict=True)))
        result = reference(*args, **settings)
        return result if isinstance(result, dict) else dict(nests.leaves(result, "out"))

    def weighted(given: list[Array]) -> Any:
        found = outputs(given)
        return sum(anp.sum(found[slot] * weight) for slot, weight in snapshot.grads.items())

    if not moving:
        return {slot: np.asarray(getval(array)) for slot, array in outputs([]).items()}
    grads = grad(weighted)([operands[slot] for slot in moving])
    return {gradient_slot(s): np.asarray(g, operands[s].dtype) for s, g in zip(moving, grads, strict=True)}
