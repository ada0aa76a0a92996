"""Record the kernels of compiled code as ops, each in the cell that it came from."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

import mindspore as ms

from pytest_msprobe.errors import MsprobeError
from pytest_msprobe.frameworks.mindspore import primitives
from pytest_msprobe.frameworks.mindspore.capture.cells import CellTree
from pytest_msprobe.frameworks.mindspore.capture.recorder import Call, Helds, Recorder
from pytest_msprobe.frameworks.mindspore.capture.values import Content
from pytest_msprobe.frameworks.mindspore.graph_mode.kernel_dump import Dump, Kernel, Line
from pytest_msprobe.frameworks.mindspore.graph_mode.probes import own_graphs
from pytest_msprobe.frameworks.mindspore.primitives import Primitive, kind_of, op_name
from pytest_msprobe.frameworks.mindspore.replay.snapshot import Callee
from pytest_msprobe.trace.records import Scope
from pytest_msprobe.trace.source import portable

_CELL = re.compile(r"msprobe(\d+)cell")
_GRADIENT_OF = re.compile(r"Grad_([A-Za-z0-9]+)")
_SHORT = 8  # an integer tensor up to this size that no kernel made is an axis, a shape or a flag
_MINDSPORE = Path(ms.__file__).parent


class Kernels:
    def __init__(self, recorder: Recorder, cells: CellTree, root: Path) -> None:
        self._recorder = recorder
        self._cells = cells
        self._values = recorder.values
        self._root = root
        self._paths: list[str] = []
        self._scratch: set[Content] = set()
        self._touched: dict[int, list[Call]] = {}  # the kernels that read or made each value
        self._started = False

    @cached_property
    def _dump(self) -> Dump:
        return Dump()

    def close(self) -> None:
        if self._started:
            self._dump.stop()

    @contextmanager
    def dumping(self, cells: Sequence[Any]) -> Iterator[None]:
        """A kernel's name starts with the scope of its cell, which under ``jit`` most cells do not have."""
        self._dump.start()
        self._started = True
        with ExitStack() as stack:
            stack.enter_context(own_graphs(f"msprobe{id(self)}"))
            for cell in cells:
                if (known := self._cells.paths.get(id(cell))) is not None:
                    self._paths += [known[0]] * (known[0] not in self._paths)
                    own = cell._scope
                    stack.callback(vars(cell).update, _scope=own)
                    again = "recompute_" * str(own).startswith("recompute_")
                    vars(cell)["_scope"] = f"{again}Default/msprobe{self._paths.index(known[0])}cell"
            yield

    def record(self, given: Helds, *, required: bool) -> None:
        """``given`` went into the graph. With none ``required``, this is its backward pass."""
        kernels = self._dump.take()
        if required and not kernels:
            raise MsprobeError(
                "MindSpore's dump holds no kernel of the compiled code. It has to be set up before the "
                'process compiles anything: add mindspore_dump = "kernels" to [tool.pytest-msprobe] in '
                "pyproject.toml."
            )
        if not self._recorder.builder.selection.in_step:
            return
        for held in given.values():
            self._values.expose(held)
        for kernel, path in zip(kernels, self._place(kernels), strict=True):
            self._record(kernel, path, not required or kernel.name.startswith("Gradients"))

    def _place(self, kernels: list[Kernel]) -> list[str | None]:
        """The cell of each kernel, where its name or its lines tell. Lines that may be wrong are dropped.

        An op that the compiler splits up has no scope. And all calls of one function on tensors of one shape
        have the lines of the first, which are right for the others only in a layer that is repeated.
        """
        paths = [
            self._paths[int(cell[1])] if (cell := _CELL.search(k.name)) and "Grad_" not in k.name else None
            for k in kernels
        ]
        kinds = self._recorder.builder.trace.modules
        homes = defaultdict[object, list[str]](list)
        alike: dict[object, list[int]] = defaultdict(list)
        for index, kernel in enumerate(kernels):
            alike[kernel.kind, kernel.lines, "Grad_" in kernel.name].append(index)
        for first, *others in alike.values():
            for index in (first, *others):
                path = paths[index]
                original = paths[first]
                if path is None or original is None:
                    continue
                if index != first and (path == original or kinds[path] != kinds[original]):
                    kernels[index].lines = ()
                elif path not in (known := homes[_home(kernels[index])]):
                    known.append(path)
        for indices in alike.values():
            known = homes[home] if (home := _home(kernels[indices[0]])) else []
            sure = len(indices) if len(indices) == len(known) else 1
            for turn, index in enumerate(indices):
                if paths[index] is None and turn >= sure:
                    kernels[index].lines = ()
                elif paths[index] is None and known and kernels[index].name.startswith("Expand"):
                    paths[index] = known[turn]
        return paths

    def _record(self, kernel: Kernel, path: str | None, backward: bool) -> None:
        values = self._values
        recorder = self._recorder
        inputs = {}
        numbers = {}
        for slot, array in sorted(kernel.inputs.items()):
            held = values.hold(array)
            if values.find(held) and (array.ndim or array.dtype.kind not in "bi"):
                inputs[str(slot)] = held
            elif array.dtype.kind in "bi" and array.size <= _SHORT and array.ndim < 2:
                numbers[str(slot)] = array.tolist()
            elif held.content not in self._scratch:
                inputs[str(slot)] = values.add(held, "input" if array.size == 1 else "unwatched")
        origin = self._origin(kernel, inputs)
        backward |= not _CELL.search(kernel.name) and origin is not None and origin.op.phase == "backward"
        lines = [line for line in kernel.lines if not Path(line.file).is_relative_to(_MINDSPORE)]
        location = f"{portable(Path(lines[-1].file), self._root)}:{lines[-1].number}" if lines else ""
        forward = _GRADIENT_OF.search(kernel.name)
        name = op_name(forward[1] if forward else kernel.kind)
        part = f".backward/{kernel.kind}" * backward
        call = recorder.identify(
            name,
            self._scope(kernel, path if not backward or _CELL.search(kernel.name) else None, origin),
            location,
            part,
        )
        if not call.watched or (backward and recorder.options.phase == "forward"):
            return
        call.inputs = inputs
        call.op.kernel = kernel.kind
        call.op.phase = "backward" if backward else "forward"
        call.op.arguments = primitives.literals(numbers, native=True)
        call.op.partial = len(inputs) + len(numbers) < len(kernel.inputs)
        call.callee = _callee(kernel, inputs, numbers)
        arrays = [array for _, array in sorted(kernel.outputs.items())]
        kept = kind_of(kernel.kind).results(arrays[0] if len(arrays) == 1 else arrays)
        kept = {"out": kept} if not isinstance(kept, list) else {f"out.{n}": a for n, a in enumerate(kept)}
        self._scratch |= {values.content(a) for a in arrays if not any(a is other for other in kept.values())}
        recorder.conclude(call, {slot: values.hold(array) for slot, array in kept.items()})
        for held in (*inputs.values(), *call.outputs.values()):
            self._touched.setdefault(held.value, []).append(Call(call.op, True))

    def _origin(self, kernel: Kernel, inputs: Helds) -> Call | None:
        """The compiler drops the scope of most gradient kernels, and of ops that it splits up.

        A gradient kernel reads what its forward kernel read or made; any other goes with its neighbour.
        """
        telling = [held for held in inputs.values() if held.array.size > 1]  # every cell may use the number 1
        neighbours = [call for held in telling for call in self._touched.get(held.value, ())]
        if forward := _GRADIENT_OF.search(kernel.name):
            own = [call.op.name for call in neighbours if call.op.op == op_name(forward[1])]
            ahead = [call for call in neighbours if call.op.name in own and call.op.phase == "forward"]
            if ahead:
                return max(reversed(ahead), key=lambda call: own.count(call.op.name))
        return self._touched.get(telling[0].value, [None])[-1] if telling else None

    def _scope(self, kernel: Kernel, path: str | None, origin: Call | None) -> Scope:
        outer = self._recorder.scope()
        outer = Scope(outer.module, outer.call, outer.step)
        if path is not None:
            return Scope(path, 0, outer.step)
        own = kernel.name.startswith("Default") and (origin is None or origin.op.phase == "forward")
        return (
            outer
            if origin is None or own
            else Scope(origin.op.scope.module, origin.op.scope.call, outer.step)
        )


def _home(kernel: Kernel) -> tuple[Line, ...]:
    """Its lines as far as the innermost cell."""
    return kernel.lines[: max((n + 1 for n, line in enumerate(kernel.lines) if line.opens_cell), default=0)]


def _callee(kernel: Kernel, inputs: Helds, numbers: dict[str, Any]) -> Callee | None:
    """For a rerun. The dump leaves out empty tuples, and the settings of the older primitives."""
    kind = kind_of(kernel.kind)
    if not kind.trailing or kind.operands is None or kind.random:
        return None
    flat: list[Any] = []
    for slot in map(str, range(len(kind.operands) + len(kind.settings))):
        if slot in inputs and int(slot) >= len(kind.operands):
            flat.append(inputs[slot].array.item())
        else:
            number = None if slot in inputs else numbers.get(slot, ())
            flat.append(tuple(number) if isinstance(number, list) else number)
    primitive = Primitive.of(kernel.kind, flat)
    return Callee(primitive.operands, primitive, exact=len(kernel.inputs) <= len(flat))
