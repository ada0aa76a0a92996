"""Attach a recorder to MindSpore for the length of a check."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import mindspore as ms
import numpy as np
from mindspore import nn, ops

from pytest_msprobe.errors import MsprobeError
from pytest_msprobe.frameworks import mspti, nests
from pytest_msprobe.frameworks.cotangents import Cotangents, Returned
from pytest_msprobe.frameworks.inspection import inspection_of
from pytest_msprobe.frameworks.methods import watching_methods
from pytest_msprobe.frameworks.mindspore import devices, environment, host, primitives, sides
from pytest_msprobe.frameworks.mindspore.capture import interpose
from pytest_msprobe.frameworks.mindspore.capture.backward import Backward
from pytest_msprobe.frameworks.mindspore.capture.cells import CellTree
from pytest_msprobe.frameworks.mindspore.capture.inspection import why_unproven
from pytest_msprobe.frameworks.mindspore.capture.recorder import Recorder
from pytest_msprobe.frameworks.mindspore.capture.router import Router
from pytest_msprobe.frameworks.mindspore.capture.side_outputs import Leftovers
from pytest_msprobe.frameworks.mindspore.graph_mode.calls import Compiled
from pytest_msprobe.frameworks.mindspore.host import Tensor
from pytest_msprobe.frameworks.mindspore.private import executor, has_op_mode
from pytest_msprobe.frameworks.protocol import Sink, Surroundings
from pytest_msprobe.trace.builder import Builder


def _close_graph() -> None:
    """After an exception under ``grad``, MindSpore would take every later pass for part of that one."""
    if executor.grad_flag():
        executor.clear_res()


class Watch:
    def __init__(self, model: object, builder: Builder, sink: Sink, around: Surroundings) -> None:
        self._builder = builder
        self._options = builder.options
        self._custom = tuple(around.custom)
        self._recorder = recorder = Recorder(builder, sink, around.root)
        self._cells = CellTree(model, recorder)
        self._backward = Backward(recorder, self._cells.gradient_arrived)
        self._router = Router(recorder, self._cells, self._backward)
        self._compiled = Compiled(recorder, self._cells, self._router, around.root)
        # A check that judges each op at once has no use for results.
        self._leftovers = None if builder.forgets else Leftovers(recorder, self._cells)
        self._router.on_tensor = self._leftovers.meet if self._leftovers else None
        self._uncalled = {op.name for op in self._custom}
        self._undo = ExitStack()
        if inspection := inspection_of(sink):
            inspection.why_unproven = why_unproven
        if model is not None:  # else the block may turn out to be torch's
            self._require_support()

    def _require_support(self) -> None:
        if not has_op_mode() and self._options.level != "module":
            raise MsprobeError(
                f"MindSpore {ms.__version__} has no MsDispatchMode, so its ops cannot be watched. Upgrade to "
                "2.10, or pass level='module' to golden(), wrap() or compare() to check each cell."
            )
        if self._options.summaries == "device":
            raise MsprobeError("summaries='device' works for torch only. Leave it out.")
        if self._options.kernel_dump:
            raise MsprobeError(
                "kernel_dump= works for torch only. For MindSpore's dump, pass level='kernel'."
            )

    def start(self) -> None:
        recorder = self._recorder
        router = self._router
        with ExitStack() as stack:
            if self._options.deterministic:
                environment.make_deterministic()
            if not self._options.dropout:
                stack.enter_context(interpose.no_dropout(recorder))
            if not executor.grad_flag():
                stack.callback(_close_graph)
            stack.enter_context(environment.in_order())
            # Beside torch's recorder, msPTI may have been started already.
            if (stopwatch := recorder.stopwatch) and not stopwatch.wait and devices.current() == "npu":
                stack.enter_context(mspti.monitoring(stopwatch, ms.runtime.synchronize))
            stack.enter_context(interpose.cells(router))
            if self._leftovers:
                cells = [cell for _, cell in self._cells.paths.values()]
                stack.enter_context(watching_methods(cells, nn.Cell, router))
            stack.enter_context(interpose.passes(recorder, router, self._backward))
            stack.enter_context(interpose.compiled_calls(recorder, self._compiled))
            stack.enter_context(interpose.uncompiled(recorder))
            stack.callback(self._compiled.close)
            for op in self._custom:
                stack.enter_context(interpose.custom_op(router, op, partial(self._uncalled.discard, op.name)))
            if has_op_mode():
                stack.enter_context(interpose.primitives(recorder, router))
                stack.enter_context(interpose.indexing(router))
                stack.enter_context(interpose.zeroed_memory(recorder))
            if self._leftovers:
                stack.enter_context(self._leftovers.watching_writes())
            recorder.open = True
            stack.callback(setattr, recorder, "open", False)
            self._undo = stack.pop_all()

    def end_step(self) -> None:
        recorder = self._recorder
        recorder.quietly(self._record_state)
        recorder.awaited = False
        recorder.quietly(recorder.flush)

    def _record_state(self) -> None:
        self._cells.record_state()
        if self._leftovers:
            self._leftovers.record()

    def finish(self) -> None:
        recorder = self._recorder
        recorder.quietly(self._record_state)
        recorder.quietly(recorder.deliver)
        for name in sorted(self._uncalled):
            self._builder.note(
                f"the registered op {name} was never called through the name it was registered under"
            )
        if recorder.used or (not self._builder.selection.ran and not has_op_mode()):
            self._require_support()
        if (failure := recorder.failure) is not None:
            if isinstance(failure, MsprobeError):
                raise failure
            raise MsprobeError(
                f"Watching failed: {failure!r}. The model itself ran unharmed. Leave the op out with ops= or "
                "modules=, and please report this."
            ) from failure
        self._builder.selection.require_chosen_results()

    def stop(self) -> None:
        self._undo.close()
        self._recorder.values.names.clear()

    def run(self, function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> Returned:
        __tracebackhide__ = True
        path, _ = self._cells.paths.get(id(function), (None, None))
        return self._cells.results.run_compared(function, tuple(args), dict(kwargs), is_model=path == "")

    def call(
        self, op: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any], cotangents: Cotangents
    ) -> None:
        __tracebackhide__ = True
        if isinstance(op, nn.Cell):
            raise MsprobeError("fuzz() takes a function or a primitive. Check a cell with msprobe.shadow.")
        self._require_support()
        name = "getitem" if (own := primitives.name_of(op)) == "__getitem__" else own
        direct = isinstance(op, ops.Primitive) or name == "getitem"
        run = op if direct else lambda *a, **k: self._router.record(name, op, a, k, function=op)
        sides.differentiated(sides.indexed if name == "getitem" else run, args, kwargs, cotangents)

    def save(self, value: object, name: str) -> None:
        __tracebackhide__ = True
        found: dict[str, Any] = {}
        for slot, leaf in nests.leaves(value, "value", objects=2):
            number = isinstance(leaf, int | float | complex | np.generic | np.ndarray)
            if host.is_numeric(leaf) or (number and np.asarray(leaf).dtype.kind in "biufc"):
                found[slot] = leaf
        if not found:
            raise MsprobeError(
                f"save({name!r}) found no tensor, array or number in a {type(value).__name__}."
            )
        self._recorder.quietly(self._save, found, name)

    def _save(self, found: dict[str, Any], name: str) -> None:
        recorder = self._recorder
        values = self._recorder.values
        scope = self._recorder.scope()
        tensors = host.tensors_in(found, "")
        helds = {
            slot: values.look_up(leaf) if slot in tensors else values.admit(values.hold(np.array(leaf)))
            for slot, leaf in found.items()
        }
        recorder.observe("save", name, name, scope, helds)

        def record(slot: str, parts: Callable[[], list[Any]], grad: Tensor) -> None:
            self._backward.settle()
            held = values.gather(values.hold(host.read(grad)), parts())
            recorder.observe("save", f"{name}.grad", name, scope, {slot: held}, "backward")

        for slot, tensor in (
            tensors.items() if executor.requires_grad() and self._options.phase != "forward" else ()
        ):
            if (place := self._backward.inbox_of(tensor)) is not None:

                def hook(grad: Tensor, slot: str = slot, place: Any = place) -> None:
                    recorder.quietly(record, slot, lambda: place[0].parts.get(place[1], []), grad)

                self._undo.callback(tensor.register_hook(hook).remove)
