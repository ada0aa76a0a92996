"""Have compiled code report what its cells take and return, and the gradients of that.

A probe is compiled into the graph, so one that only stored a tensor would store nothing. These call a Python
kernel instead, and make the cell's output depend on it. They add no arithmetic and no side effect.
"""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import mindspore as ms
import numpy as np
from mindspore import Tensor, ops

from pytest_msprobe.frameworks.mindspore import environment, private
from pytest_msprobe.frameworks.mindspore.capture.values import HeldTensor, ValueTable
from pytest_msprobe.frameworks.mindspore.graph_mode.cell_boundaries import CellVisit
from pytest_msprobe.trace.records import Array, numpy_dtype

# A report is a header of integers, followed by tensors. The header has five fields: the kind of report, the
# number of the cell or parameter, the count of inputs (for a gradient, the position of its output), whether
# the cell took only tensors, and whether it returned a lone tensor. Then comes one for the form of each
# tensor: 1 if it was bfloat16, plus 2 if it had no axes.
_VISIT, _OUTPUT_GRADIENT, _WEIGHT_GRADIENT = range(3)
_HEADER = 5
_SLOTS = 8  # the most tensors that one cell can report
_FLOATS = (ms.float16, ms.float32, ms.float64, ms.bfloat16)


# MindSpore compiles the next four functions, and knows only part of Python. That explains their style.
def _flat(value: Any) -> Any:
    """Return the tensors in a nest of tuples and lists, without the empty ones."""
    if isinstance(value, Tensor):
        return () if 0 in value.shape else (value,)
    found: Any = ()
    if isinstance(value, (tuple, list)):
        for item in value:
            found = found + _flat(item)
    return found


def _report(kernel: Any, header: Any, tensors: Any) -> Any:
    """Send tensors to the Python kernel, and return a result that the graph can be made to depend on.

    The kernel takes a fixed number of arrays, and neither bfloat16 nor an array without axes.
    """
    sent: Any = ()
    for tensor in tensors:
        header = header + (int(tensor.dtype == ms.bfloat16) + 2 * int(tensor.ndim == 0),)  # noqa: RUF005
        plain = ops.stop_gradient(tensor)
        plain = plain.astype(ms.float32) if tensor.dtype == ms.bfloat16 else plain
        sent = sent + (plain.reshape((1,)) if tensor.ndim == 0 else plain,)  # noqa: RUF005
    first = Tensor(header, ms.int32)
    return ops.stop_gradient(kernel(first, *(sent + (first,) * (_SLOTS - len(sent)))))


def _gradient_probe(kernel: Any, header: tuple[int, ...]) -> Any:
    """Make a function that reports a gradient and passes it on."""

    def probe(grad):  # type: ignore[no-untyped-def]
        return ops.depend(grad, _report(kernel, header, (grad,)))

    return probe


def _forward_probe(kernel: Any, number: int, inserts: tuple[Any, ...]) -> Any:
    """Make a function that reports a cell's inputs and outputs, and passes the outputs on.

    ``inserts`` has the primitive that reports the gradient, for each of the first few outputs.
    """

    def probe(args, named, output):  # type: ignore[no-untyped-def]
        outputs = _flat(output)[:_SLOTS]
        inputs = (_flat(args) + _flat(named))[: _SLOTS - len(outputs)]
        if len(outputs) == 0:
            return output
        single = isinstance(output, Tensor)
        header = (_VISIT, number, len(inputs), int(len(inputs) == len(args) and len(named) == 0), int(single))
        done = _report(kernel, header, inputs + outputs)
        if single:
            output = ops.depend(output, done)
            return inserts[0](output) if output.dtype in _FLOATS else output
        probed: Any = ()
        for item in output:
            if isinstance(item, Tensor):
                item = ops.depend(item, done)
                if item.dtype in _FLOATS and len(probed) < len(inserts) and len(outputs) == len(output):
                    item = inserts[len(probed)](item)
            probed = probed + (item,)  # noqa: RUF005
        return probed if isinstance(output, tuple) else list(probed)

    return probe


def _on_gradient(probe: Callable[..., Any]) -> Any:
    """Make a primitive that calls ``probe`` on the gradient of its argument.

    Its declared side effect is removed: with it, the compiler fails on the gradient of a branch or a loop.
    """
    primitive = ops.InsertGradientOf(probe)
    return primitive.del_prim_attr("side_effect_backprop")


class ProbedGradient(NamedTuple):
    """A gradient that a probe has reported: of a parameter, or of a cell's output at ``position``."""

    owner: Any  # the parameter or the cell
    position: int
    held: HeldTensor


class Probes:
    """Puts probes on cells and parameters, and collects what they report while the graph runs."""

    def __init__(self, values: ValueTable, *, gradients: bool) -> None:
        self._values = values
        self._gradients = gradients
        self._probed: list[Any] = []
        self._probes: dict[int, Callable[..., Any]] = {}
        self._reports: list[tuple[list[int], list[Array]]] = []
        reports = (
            self._reports
        )  # MindSpore keeps the kernel's function for good, so it must not hold the check

        def receive(header, a, b, c, d, e, f, g, h):  # type: ignore[no-untyped-def]
            arrays = (a, b, c, d, e, f, g, h)[: len(header) - _HEADER]
            reports.append((header.tolist(), [np.array(array) for array in arrays]))
            return np.zeros(1, np.float32)

        self._kernel = ops.Custom(receive, lambda *_: (1,), lambda *_: ms.float32, "pyfunc")
        self._kernel.set_device("CPU")
        self._key = f"msprobe{id(receive)}"

    def _probe_for(self, probed: Any) -> Callable[..., Any]:
        """Return the probe of a cell or a parameter, which is made once."""
        if id(probed) not in self._probes:
            number = len(self._probed)
            kernel = self._kernel
            self._probed.append(probed)
            if isinstance(probed, Tensor):
                self._probes[id(probed)] = _gradient_probe(kernel, (_WEIGHT_GRADIENT, number, 0, 0, 0))
            else:
                probes = (_gradient_probe(kernel, (_OUTPUT_GRADIENT, number, n, 0, 0)) for n in range(4))
                inserts = tuple(_on_gradient(probe) if self._gradients else ops.identity for probe in probes)
                self._probes[id(probed)] = _forward_probe(kernel, number, inserts)
        return self._probes[id(probed)]

    @contextmanager
    def inserted(self, cells: Sequence[Any], parameters: Sequence[Any]) -> Iterator[None]:
        """Have code that is compiled in the block include probes on these cells and parameters."""
        with ExitStack() as stack:
            stack.enter_context(separate_graph_cache(self._key))
            for cell in cells:
                if not hasattr(cell, "__cell_as_list__") and not isinstance(cell, ms.nn.CellDict):
                    stack.enter_context(_with_probe(cell, self._probe_for(cell)))
            if self._gradients:
                for parameter in parameters:
                    stack.callback(parameter.register_hook(self._probe_for(parameter)).remove)
            yield

    def take(self) -> tuple[list[CellVisit], list[ProbedGradient]]:
        """Return the visits and the gradients that have been reported since the last call.

        Under a condition the compiler may compute a value twice, and that counts once.
        """
        visits = []
        grads = []
        seen = set()
        for (kind, number, count, only_tensors, single, *forms), arrays in self._reports:
            helds = [
                self._values.hold(_restore_dtype_and_shape(*pair)) for pair in zip(arrays, forms, strict=True)
            ]
            key = (kind, number, count, *(held.content for held in helds))
            if key in seen:
                continue
            seen.add(key)
            if kind == _VISIT:
                inputs = {str(n): held for n, held in enumerate(helds[:count])}
                outputs = {"out" if single else f"out.{n}": held for n, held in enumerate(helds[count:])}
                visits.append(CellVisit(self._probed[number], inputs, outputs, bool(only_tensors)))
            else:
                grads.append(ProbedGradient(self._probed[number], count, helds[0]))
        self._reports.clear()
        return visits, grads


def _restore_dtype_and_shape(array: Array, form: int) -> Array:
    """Undo what ``_report`` did to a tensor so that the kernel could take it."""
    scalar, narrow = divmod(form, 2)
    array = array.reshape(()) if scalar else array
    return array.astype(numpy_dtype("bfloat16")) if narrow else array


@contextmanager
def _with_probe(cell: Any, probe: Callable[..., Any]) -> Iterator[None]:
    """Within the block, make the cell call a shallow copy of itself, and then the probe.

    A forward hook would not do: the compiler refuses it on a cell with a bprop, and drops it in a
    container.
    """
    kind = type(cell)
    state = vars(cell)
    original = copy.copy(cell)
    has_bprop = cell.has_bprop
    hooks = private.hook_attributes(cell)
    original.__dict__ = state | dict.fromkeys(hooks) | {"compile_cache": set()}

    def construct(self, *args, **kwargs):  # type: ignore[no-untyped-def]
        return probe(args, tuple(kwargs.values()), original(*args, **kwargs))

    def raise_no_bprop(_: object) -> None:
        raise AttributeError("bprop")

    members = {"construct": construct, "bprop": property(raise_no_bprop), "__module__": kind.__module__}
    object.__setattr__(cell, "__class__", type(kind.__name__, (kind,), members))
    state["has_bprop"] = False
    try:
        yield
    finally:
        state["has_bprop"] = has_bprop
        object.__setattr__(cell, "__class__", kind)


@contextmanager
def separate_graph_cache(key: str) -> Iterator[None]:
    """Cache what the block compiles under this key, and leave the test's own graphs as they are."""
    with (
        environment.environment_variable("MS_DEV_JIT_AST_ENABLE_GUARD", "1"),
        private.patch_graph_cache_key(key),
    ):
        yield
