"""Some calls of a graph as a function of their own, which is also the source of their repro."""

from __future__ import annotations

import operator
import re
import sys
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch

from pytest_msprobe.frameworks import nests
from pytest_msprobe.frameworks.torch import host, private
from pytest_msprobe.frameworks.torch.capture import arguments
from pytest_msprobe.frameworks.torch.replay import source_code
from pytest_msprobe.repro import spelling
from pytest_msprobe.repro.case import Case, NoRepro
from pytest_msprobe.tools.compiled.graph import Node
from pytest_msprobe.tools.compiled.program import Program, cotangents
from pytest_msprobe.tools.compiled.repro_definitions import Definitions, is_custom_op
from pytest_msprobe.tools.compiled.stages import Compiler
from pytest_msprobe.trace.fingerprint import flatten
from pytest_msprobe.trace.records import Array
from pytest_msprobe.trace.slots import gradient_slot

_COMES_WITH_TORCH = re.compile("inductor|eager|aot_eager(_decomp_partition)?|cudagraphs|npu")


def is_separable(node: Node) -> bool:
    """Whether it can be called outside its graph, and gives the same each time."""
    given = (leaf.value if isinstance(leaf, Node) else leaf for _, leaf in nests.leaves(node.arguments, ""))
    simple = all(arguments.is_simple(leaf) for value in given for _, leaf in nests.leaves(value, ""))
    return simple and not node.random and not isinstance(node.function, private.HigherOrderOp)


class Piece:
    """``apart`` gives each call inputs of its own, so that none inherits another's error."""

    def __init__(self, nodes: Sequence[Node], root: Path, *, apart: bool = False) -> None:
        self.nodes = list(nodes)
        self._root = root
        self._apart = apart
        self.inputs: dict[str, torch.Tensor] = {}
        self.owners: dict[str, Node] = {}  # the first call to take each input, and the maker of each result
        self._names: dict[tuple[str, Node | None], str] = {}
        self._objects: dict[str, Any] = {}  # functions that are not torch's own
        self._imports: dict[str, None] = {}
        self._lines: list[str] = []
        self._writes_with_grad = any(n.writes and "torch.no_grad()" not in n.contexts for n in nodes)
        for node in nodes:
            self._add(node)
        used = set() if apart else {source for node in nodes for source in node.sources}
        self._results = [node for node in nodes if node.tensors and (node.returned or node not in used)]
        self.owners |= {node.name: node for node in nodes}

    def _add(self, node: Node) -> None:
        named = nests.rebuild(node.arguments, "", lambda _, leaf: self._spelled(leaf, node))
        args, kwargs = nests.split({key: _joined(value) for key, value in named.items()})
        if node.function is operator.setitem:  # as a call it would break the graph
            lines = [f"{args[0]}[{args[1]}] = {args[2]}", f"{node.name} = {args[0]}"]
        else:
            method = isinstance(node.function, str)
            callee = f"{args.pop(0)}.{node.function}" if method else self._callee(node)
            call = f"{callee}({', '.join([*args, *(spelling.argument(*item) for item in kwargs.items())])})"
            lines = [f"{node.name} = {call}" if node.tensors else call]
        self._lines += spelling.within(node.contexts, lines)

    def _spelled(self, leaf: Any, taker: Node) -> str:
        if isinstance(leaf, slice):
            parts = (self._spelled(part, taker) for part in (leaf.start, leaf.stop, leaf.step))
            return f"slice({', '.join(parts)})"
        if not isinstance(leaf, Node):
            return source_code.source(leaf, "", {}, {})
        if leaf in self.nodes and not self._apart:
            return leaf.name

        def admit(slot: str, value: Any) -> str:
            if not isinstance(value, torch.Tensor):
                return self._spelled(value, taker)
            if (key := (slot, taker if self._apart else None)) not in self._names:
                short = re.split("_(?:parameters|buffers)_|^l_", slot)[-1].replace(".", "_").strip("_")
                name = self._names[key] = f"in{len(self.inputs)}_{short}"
                self.inputs[name] = _own(value) if self._apart else value
                self.owners[name] = taker
                if leaf.overwritten and value.requires_grad and self._writes_with_grad:  # not to a leaf
                    self._lines.append(f"{name} = {name}.clone()")
            return self._names[key]

        return _joined(nests.rebuild(leaf.value, leaf.name, admit))

    def _callee(self, node: Node) -> str:
        function = node.function
        if getattr(operator, name := getattr(function, "__name__", ""), None) is function:
            self._imports["operator"] = None
            return f"operator.{name}"
        if function is getattr:
            return name
        with suppress(NoRepro):
            spelled, imports, _ = source_code.callee(function, True, self._root)
            if not is_custom_op(function) and all(name.partition(".")[0] == "torch" for name in imports):
                self._imports |= dict.fromkeys(imports)
                return spelled
        self._objects[spelled := f"{node.name}_function"] = function
        return spelled

    def source(self) -> list[str]:
        results = ", ".join(f"{node.name!r}: {node.name}" for node in self._results)
        body = [*self._lines, f"return {{{results}}}"]
        return [f"def subgraph({', '.join(self.inputs)}):", *(f"    {line}" for line in body)]

    def program(self, like: Program) -> Program:
        """Its text is ours, from a graph that is running in this process."""
        modules = {name.partition(".")[0] for name in self._imports}
        scope = {"__name__": __name__, "torch": torch} | {name: sys.modules[name] for name in modules}
        exec(compile("\n".join(self.source()), "<subgraph>", "exec"), scope := scope | self._objects)
        function: Any = scope["subgraph"]
        return Program(function, (), self.inputs, like.backward, like.seed, whole=False)

    def owner(self, slot: str) -> Node:
        return self.owners[slot.split(".")[1]]

    def case(self, slot: str | None, compiler: Compiler, like: Program) -> Case:
        """``slot`` is the result in question, or None if it raises. Raises NoRepro."""
        data: dict[str, Array] = {}
        definitions = Definitions(self._root)
        functions = [f"{name} = {definitions.spell(function)}" for name, function in self._objects.items()]
        backend = _backend(compiler, definitions)
        lines = [
            *(f"import {name}" for name in self._imports),
            *definitions.lines,
            *functions,
            *self.source(),
        ]
        lines += [f"{name} = {tensor_source(name, tensor, data)}" for name, tensor in self.inputs.items()]
        settings = [
            f"{key}={source_code.source(value, '', {}, {})}" for key, value in compiler.settings.items()
        ]
        calls = [f"result = torch.compile({', '.join(['subgraph', f'backend={backend}', *settings])})"]
        calls[0] += f"({', '.join(self.inputs)})"
        kind, _, name = (slot or "").partition(".")
        if like.backward and kind in ("grad", ""):
            calls += self._backward(like, data)
        lines.append("torch.compiler.reset()")
        lines += spelling.within(["torch._inductor.config.patch(fx_graph_cache=False)"], calls)
        gradient = f"torch.zeros_like({name}) if {name}.grad is None else {name}.grad"
        result = {"": "result", "out": _result(name), "after": name, "grad": gradient}[kind]
        on_npu = any(node.op.device == "npu" for node in self.nodes)
        imported = ["import torch", "import torch._inductor.config", *["import torch_npu"] * on_npu]
        imported.append("from safetensors.torch import load_file")
        return Case(imported, lines, result, source_code.NUMBERS, data, search_path=definitions.search_path)

    def _backward(self, like: Program, data: dict[str, Array]) -> Iterator[str]:
        made = self.program(like).instance()
        results = arguments.tensors_in(made.function(**made.kwargs), "")
        grads = cotangents({slot: tensor for slot, tensor in results.items() if tensor.requires_grad})
        given = [tensor_source(gradient_slot(slot), grad, data) for slot, grad in grads.items()]
        pairs = ", ".join(f"({_result(slot)}, {grad})" for slot, grad in zip(grads, given, strict=True))
        yield f"if roots := [pair for pair in [{pairs}] if pair[0].requires_grad]:"
        yield "    torch.autograd.backward(*zip(*roots))"


def _own(tensor: torch.Tensor) -> torch.Tensor:
    """The same view of another storage."""
    return host.like(tensor, tensor.untyped_storage().clone()).requires_grad_(tensor.requires_grad)


def _joined(value: Any) -> str:
    if isinstance(value, dict):
        return f"{{{', '.join(f'{key!r}: {_joined(item)}' for key, item in value.items())}}}"
    if not isinstance(value, list | tuple):
        return str(value)
    items = ", ".join(map(_joined, value))
    return f"[{items}]" if isinstance(value, list) else f"({items}{',' * (len(value) == 1)})"


def _result(path: str) -> str:
    return "result" + "".join(f"[{part if part.isdigit() else repr(part)}]" for part in path.split("."))


def tensor_source(key: str, tensor: torch.Tensor, data: dict[str, Array]) -> str:
    """With its strides; its offset is dropped, along with all that lies before it."""
    shape = tuple(tensor.shape)
    stride = tensor.stride()
    span = tensor.detach().resolve_conj().resolve_neg()
    memory = host.read(span.as_strided((host.extent(shape, span.stride(), 0),), (1,)))
    if memory is None:
        raise NoRepro("one of its inputs cannot be read")
    data[key], pairs = flatten(memory), f".view({tensor.dtype})" * tensor.is_complex()
    source = f"data[{key!r}]{pairs}.to({str(tensor.device)!r}, copy=True).as_strided({shape}, {stride})"
    return source + ".detach().requires_grad_()" * tensor.requires_grad


def _backend(compiler: Compiler, definitions: Definitions) -> str:
    if isinstance(given := compiler.given, str):
        if _COMES_WITH_TORCH.fullmatch(given):
            return repr(given)
        given = private.probe("torch._dynamo.backends.registry:lookup_backend")(given)  # the user's own
    try:
        return definitions.spell(given)
    except NoRepro:
        if compiler.torchair is None:
            raise
    mode = source_code.source(compiler.torchair.mode.value, "", {}, {})
    config = f"setattr(config := torchair.CompilerConfig(), 'mode', {mode}) or config"
    definitions.lines.append("import torchair")
    return f"torchair.get_npu_backend(compiler_config={config})"
