"""A graph that Dynamo has traced, with the value of every node, as a list of calls."""

from __future__ import annotations

import operator
import re
import traceback
from collections.abc import Hashable, Iterator
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import fx

from pytest_msprobe.frameworks import nests
from pytest_msprobe.frameworks.torch import catalog, environment, host, private
from pytest_msprobe.frameworks.torch.capture import arguments
from pytest_msprobe.frameworks.torch.capture.modules import modules_in
from pytest_msprobe.frameworks.torch.distributed import callers
from pytest_msprobe.frameworks.torch.replay.dropout import without_dropout
from pytest_msprobe.trace.op_names import plain
from pytest_msprobe.trace.records import Op, Scope
from pytest_msprobe.trace.source import Locator

_FRAME = re.compile(r'File "(.*)", line (\d+)')
_PART = re.compile(r"\[['\"]?([^\]'\"]+)['\"]?\]|\.(\w+)")
_WRAPPERS = ("_modules", "modules", "_orig_mod", "_checkpoint_wrapped_module")


@dataclass(eq=False)
class Node:
    """``arguments`` holds other nodes in the place of their values."""

    name: str
    function: Any = None  # or a method's name; None for an input of the graph
    arguments: dict[str, Any] = field(default_factory=dict)
    op: Op = field(default_factory=lambda: Op("", "", Scope()))
    value: Any = None  # as it was made, whatever wrote to it later
    contexts: tuple[str, ...] = ()  # the grad mode and autocast that it ran under, as source code
    random: bool = False
    writes: bool = False
    overwritten: bool = False
    returned: bool = False
    view: bool = False
    label: str = ""  # its name in its own graph, where ``name`` is unique among all graphs

    @cached_property
    def magnitude(self) -> float:
        """Of the largest finite number that it is given."""
        given = (t.detach() for source in self.sources for t in source.tensors.values())
        sizes = (
            t.abs().nan_to_num(0.0, 0.0).max()
            for t in given
            if t.is_floating_point() and t.numel() and t.itemsize > 1
        )
        return max(map(float, sizes), default=0.0)

    @property
    def tensors(self) -> dict[str, torch.Tensor]:
        return arguments.tensors_in(self.value, self.name)

    @property
    def sources(self) -> list[Node]:
        return [leaf for _, leaf in nests.leaves(self.arguments, "") if isinstance(leaf, Node)]

    @property
    def signature(self) -> Hashable:
        """Equal for calls that a compiler has no reason to treat differently."""

        def form(leaf: Any) -> object:
            tensors = leaf.tensors.values() if isinstance(leaf, Node) else ()
            forms = [(t.dtype, t.shape, t.stride(), t.device, t.requires_grad) for t in tensors]
            return forms or getattr(leaf, "value", leaf)

        listed = [(slot, form(leaf)) for slot, leaf in nests.leaves(self.arguments, "")]
        return self.op.op, self.contexts, repr(listed)


def _module_of(node: fx.Node, frame: str) -> str:
    """Dynamo spells a path from the frame's variable, as in ``L['self'].layers[0].mlp``.

    ``frame`` is the module whose code it traced: after a graph break, that need not be the model.
    """
    stack = node.meta.get("nn_module_stack") or {}
    spelled = str(next(reversed(stack.values()))[0]) if stack else ""
    parts = [index or name for index, name in _PART.findall(spelled)][1:]
    return ".".join(part for part in (frame, *parts) if part and part not in _WRAPPERS)


def _contexts() -> tuple[str, ...]:
    casts = [f"torch.autocast({kind!r}, {dtype})" for kind, dtype in _autocast().items()]
    return *["torch.no_grad()"] * (not torch.is_grad_enabled()), *casts


def _autocast() -> dict[str, torch.dtype]:
    return {
        kind: torch.get_autocast_dtype(kind) for kind in ("cpu", "cuda", "xpu", "npu") if _autocasts(kind)
    }


def _autocasts(kind: str) -> bool:
    return hasattr(torch, kind) and torch.amp.is_autocast_available(kind) and torch.is_autocast_enabled(kind)


def _kept(value: Any, *, copy: bool) -> Any:
    def keep(_: str, leaf: Any) -> Any:
        if not isinstance(leaf, torch.Tensor):
            return leaf
        return (leaf.detach().clone() if copy else leaf.detach()).requires_grad_(leaf.requires_grad)

    return nests.rebuild(value, "", keep)


class _Reader(fx.Interpreter):
    def __init__(self, graph: fx.GraphModule, frame: str, locator: Locator, copied: set[str]) -> None:
        super().__init__(graph, garbage_collect_values=False)
        self._frame = frame
        self._locator = locator
        self._copied = copied
        self.nodes: dict[fx.Node, Node] = {}
        self.bodies: list[Graph] = []  # the graphs inside its checkpoints, conds and autograd.Functions
        self._versions: list[tuple[Node, torch.Tensor, int]] = []

    def run_node(self, n: fx.Node) -> Any:
        node = self.nodes[n] = Node(n.name, contexts=_contexts(), label=n.name)
        if n.op == "output":
            for source in n.all_input_nodes:
                self.nodes[source].returned = True
        result = self._call(n, node) if n.op in ("call_function", "call_method") else super().run_node(n)
        node.value = _kept(result, copy=n.name in self._copied)
        self._versions += [(node, t, _version(t)) for t in arguments.tensors_in(result, "").values()]
        return result

    def _call(self, n: fx.Node, node: Node) -> Any:
        method = isinstance(n.target, str)
        function = catalog.describe(getattr(torch.Tensor, str(n.target), n.target) if method else n.target)
        if getattr(operator, function.name, None) is n.target:
            function = replace(function, name=plain(f"__{function.name.rstrip('_')}__"))
        args, kwargs = fx.node.map_arg((n.args, n.kwargs), self.nodes.__getitem__)  # type: ignore[arg-type]
        node.arguments = without_dropout(function.name, nests.by_name(tuple(args), kwargs))
        node.function = n.target
        node.view = function.view
        module = _module_of(n, self._frame)
        frames = [(Path(file), line) for file, line in _FRAME.findall(n.meta.get("stack_trace") or "")]
        name = f"{module}/{function.name}" if module else function.name
        node.op = Op(name, function.name, Scope(module, 0), location=self._locator.innermost(frames))
        given = self.fetch_args_kwargs_from_env(n)
        if isinstance(n.target, private.HigherOrderOp):
            with environment.preserved_generators(), suppress(Exception):
                self.bodies.extend(self._bodies(n.target.name(), *given[0]))
        tensors = arguments.tensors_in(list(given), "").values()
        node.op.device = next((t.device.type for t in tensors if not t.is_cpu), "cpu")
        versions = list(map(_version, tensors))
        states = environment.generator_states()
        positional, keywords = nests.split(without_dropout(function.name, nests.by_name(*given)))
        result = getattr(self, n.op)(n.target, tuple(positional), keywords)
        node.writes = versions != list(map(_version, tensors))
        node.random = function.blank or not all(map(torch.equal, states, environment.generator_states()))
        return given[0][0] if n.target is operator.setitem else result  # its target stands for its result

    def _bodies(self, kind: str, *args: Any) -> Iterator[Graph]:
        def graph(module: fx.GraphModule, inputs: Any, grad: bool, phase: str = "forward") -> Graph:
            return Graph(module, _kept(_for(module, inputs), copy=True), grad, self._frame, phase)

        if kind in ("tag_activation_checkpoint", "wrap_activation_checkpoint", "wrap"):
            yield graph(args[0], args[1:], torch.is_grad_enabled())
        elif kind == "cond":
            yield graph(args[1] if args[0] else args[2], args[3], torch.is_grad_enabled())
        elif kind == "autograd_function_apply":
            yield graph(args[0], args[2:], False)
            with torch.no_grad():
                results, saved = args[0](*_kept(_for(args[0], args[2:]), copy=True))
            outputs = arguments.tensors_in(results, "")  # they stand in for their gradients
            yield graph(args[1], [*outputs.values(), *saved], False, "backward")

    def overwritten(self) -> set[str]:
        return {node.name for node, tensor, seen in self._versions if _version(tensor) != seen}


def _for(body: fx.GraphModule, inputs: Any) -> list[Any]:
    """In torch 2.6, the bodies of an autograd.Function take an unused ``ctx`` first."""
    takes = sum(node.op == "placeholder" for node in body.graph.nodes)
    return [None] * (takes == len(inputs) + 1) + list(inputs)


def _version(tensor: torch.Tensor) -> int:
    return 0 if tensor.is_inference() else int(tensor._version)


@dataclass
class Graph:
    """As it was when it first ran."""

    module: fx.GraphModule
    inputs: list[Any]
    grad_enabled: bool
    frame: str
    phase: str = "forward"
    autocast: dict[str, torch.dtype] = field(default_factory=_autocast)

    @classmethod
    def of(cls, module: fx.GraphModule, args: tuple[Any, ...], model: object) -> Graph:
        paths = {id(part): path for path, part in modules_in(model)}
        owners = (id(frame.f_locals.get("self")) for frame, _ in traceback.walk_stack(None))
        running = next((paths[owner] for owner in owners if owner in paths), "")
        return cls(module, _kept(list(args), copy=True), torch.is_grad_enabled(), running)

    def calls(self, root: Path, taken: set[str]) -> list[list[Node]]:
        """Those that give or write tensors, and then those of each graph inside. Dropout is off.

        Their names are added to those ``taken``.
        """
        locator = callers.locator(root)
        copied = set[str]()
        for _ in range(2):  # the first run shows which values need a copy
            reader = _Reader(self.module, self.frame, locator, copied)
            with environment.preserved_generators(), ExitStack() as stack:
                stack.enter_context(torch.inference_mode(False))  # whose tensors do not count their writes
                stack.enter_context(torch.set_grad_enabled(self.grad_enabled))
                for kind, dtype in self.autocast.items():  # a graph break may have come inside it
                    stack.enter_context(torch.autocast(kind, dtype))
                reader.run(*(t.clone() if isinstance(t, torch.Tensor) else t for t in self.inputs))
            if copied or not (copied := reader.overwritten()):
                break
        for node in reader.nodes.values():
            node.overwritten = node.name in copied
            node.op.phase = self.phase
            while node.name in taken:
                node.name += f"_{len(taken)}"
            taken.add(node.name)
        calls = (node for node in reader.nodes.values() if node.function is not None)
        found = [[node for node in calls if (node.writes or node.tensors) and _is_plain(node)]]
        for body in reader.bodies:
            with suppress(Exception):
                found += body.calls(root, taken)
        return found


def place_of(error: Exception, root: Path) -> str:
    """Dynamo keeps the stack of the code that it was tracing."""
    traced = getattr(error, "real_stack", None) or traceback.extract_tb(error.__traceback__)
    frames = [(Path(frame.filename), frame.lineno) for frame in traced]
    return callers.locator(root).innermost(frames)


def _is_plain(node: Node) -> bool:
    return all(host.is_strided(t) for other in (node, *node.sources) for t in other.tensors.values())
