"""Set up one side of a comparison, on copies: the user's model and inputs stay as they were."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from types import FunctionType
from typing import Any

import mindspore as ms
from mindspore import nn, ops

from pytest_msprobe.errors import MsprobeError
from pytest_msprobe.frameworks import nests
from pytest_msprobe.frameworks.closures import with_copies
from pytest_msprobe.frameworks.cotangents import Cotangents, Returned
from pytest_msprobe.frameworks.mindspore import copies, host
from pytest_msprobe.frameworks.mindspore.environment import aside
from pytest_msprobe.frameworks.mindspore.host import Tensor
from pytest_msprobe.frameworks.mindspore.private import context, executor
from pytest_msprobe.frameworks.mindspore.replay.snapshot import one_or_all
from pytest_msprobe.frameworks.protocol import Recorder, Side
from pytest_msprobe.trace.records import Array, numpy_dtype


class _Mover:
    """Copies each tensor and cell once, so that what was shared still is."""

    def __init__(self, dtype: str | None = None) -> None:
        self._dtype = dtype
        self._copies: dict[int, Any] = {}
        self.cells: list[Any] = []
        self.parameters: list[Tensor] = []

    def moved(self, value: Any) -> Any:
        if id(value) not in self._copies:
            if isinstance(value, nn.Cell):
                self._copies[id(value)] = self._cell(value)
            elif host.is_numeric(value):
                self._copies[id(value)] = self._tensor(value)
            elif isinstance(value, FunctionType) and hasattr(value, "__wrapped_by_jit__"):
                settings = inspect.getclosurevars(value).nonlocals["jit_config"].jit_config_dict
                chosen = {key: settings[key] for key in ("jit_level", "backend") if settings.get(key)}
                self._copies[id(value)] = ms.jit(with_copies(inspect.unwrap(value), self.moved), **chosen)
        return self._copies.get(id(value), value)

    def _tensor(self, old: Tensor) -> Tensor:
        array = host.read(old)
        floating = host.is_float(array) and array.dtype.kind != "c"
        new = host.tensor(array.astype(numpy_dtype(self._dtype)) if self._dtype and floating else array)
        if isinstance(old, ms.Parameter):
            self.parameters.append(new := ms.Parameter(new, name=old.name, requires_grad=old.requires_grad))
        return new

    def _cell(self, cell: Any) -> Any:
        for _, inner in copies.cells_in(cell):
            for value in (*copies.own_parameters(inner).values(), *vars(inner).values()):
                if host.is_numeric(value):
                    self.moved(value)
        try:
            self.cells.append(copies.of_cell(cell, self._copies))
        except Exception as error:
            raise MsprobeError(
                f"compare() runs a copy of the {type(cell).__name__}, and copy.deepcopy fails on it: "
                f"{error}. Remove what cannot be copied, or use msprobe.shadow, which needs no copy."
            ) from None
        return self.cells[-1]


def prepare(
    model: Callable[..., Any],
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    side: Side,
    backward: Cotangents | None,
) -> tuple[object, Callable[[Recorder], None]]:
    """The model to watch, and the step to run while it is watched."""
    mover = _Mover(side.dtype)
    model = (
        mover.moved(model)
        if hasattr(model, "__wrapped_by_jit__") and isinstance(model, FunctionType)
        else with_copies(model, mover.moved)
    )
    given = nests.rebuild(nests.by_name(tuple(args), kwargs), "", lambda _, leaf: mover.moved(leaf))
    weights = [parameter for parameter in mover.parameters if parameter.requires_grad]
    floats = {slot: t for slot, t in host.tensors_in(given, "").items() if host.is_floating(t)}

    def step(recorder: Recorder) -> None:
        __tracebackhide__ = True
        if backward:
            _backpropagate(model, given, {} if weights else floats, weights, backward, recorder)
        else:
            recorder.run(model, *nests.split(given))

    return mover.cells[0] if len(mover.cells) == 1 else mover.cells, step


def indexed(tensor: Tensor, index: object) -> Tensor:
    return tensor[index]


def differentiated(
    op: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any], cotangents: Cotangents
) -> None:
    """Call it on copies; backward too, if it is given a parameter that needs a gradient."""
    __tracebackhide__ = True
    mover = _Mover()
    given = aside(
        lambda: nests.rebuild(nests.by_name(tuple(args), kwargs), "", lambda _, leaf: mover.moved(leaf))
    )
    if weights := [parameter for parameter in mover.parameters if parameter.requires_grad]:
        _backpropagate(op, given, {}, weights, cotangents)
    else:
        positional, keywords = nests.split(given)
        op(*positional, **keywords)


def _gradients(
    outputs: Mapping[str, Tensor], cotangents: Cotangents, positions: Mapping[str, Array] | None = None
) -> Iterator[Tensor]:
    drawn = cotangents.draw({slot: output.shape for slot, output in outputs.items()}, positions)
    for output, values in zip(outputs.values(), drawn, strict=True):
        yield host.tensor(values.astype(numpy_dtype(host.dtype_name(output.dtype))))


def _backpropagate(
    model: Callable[..., Any],
    given: dict[str, Any],
    inputs: dict[str, Tensor],
    weights: list[Tensor],
    cotangents: Cotangents,
    recorder: Recorder | None = None,
) -> None:
    __tracebackhide__ = True
    if context.get_mode() == ms.GRAPH_MODE and isinstance(model, nn.Cell):
        return _backpropagate_graph(model, given, weights, cotangents)
    grads: list[Tensor] = []

    def forward(*tensors: Tensor) -> Any:
        __tracebackhide__ = True
        args, kwargs = nests.split(nests.rebuild(given, "", dict(zip(inputs, tensors, strict=True)).get))
        result = recorder.run(model, args, kwargs) if recorder else Returned(model(*args, **kwargs))
        returned = host.tensors_in(result.value, "out", objects=1)
        outputs = {slot: tensor for slot, tensor in returned.items() if result.counts(slot)}
        if not (found := {s: t for s, t in outputs.items() if t._requires_grad and host.is_floating(t)}):
            raise MsprobeError(
                "backward=True needs an output that has a gradient. "
                "Check for stop_gradient and frozen weights."
            )
        grads.extend(_gradients(found, cotangents, result.positions))
        return one_or_all(list(found.values()))

    try:
        _, backward = ms.vjp(forward, *inputs.values(), weights=weights or None)
    except Exception:
        executor.clear_res()  # or MindSpore would take all that follows for part of this pass
        raise
    backward(*grads)
    return None


def _backpropagate_graph(
    cell: Any, given: dict[str, Any], weights: list[Tensor], cotangents: Cotangents
) -> None:
    """A graph takes its outputs' gradients with its inputs, so another copy has to show their shapes."""
    args, kwargs = nests.split(given)
    result = aside(lambda: _Mover().moved(cell)(*args, **kwargs))
    grads = _gradients(host.tensors_in(result, "out"), cotangents)
    sens = nests.rebuild(result, "", lambda _, leaf: next(grads) if host.is_numeric(leaf) else leaf)
    operation = ops.GradOperation(get_all=not weights, get_by_list=bool(weights), sens_param=True)
    operation(cell, ms.ParameterTuple(weights) if weights else None)(*args, *kwargs.values(), sens)
