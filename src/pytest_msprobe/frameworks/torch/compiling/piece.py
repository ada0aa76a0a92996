"""Some calls of a graph as a function of their own, which is also the source of their repro."""

from __future__ import annotations

import operator
import re
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch

from pytest_msprobe.frameworks import nests
from pytest_msprobe.frameworks.torch import arguments, host, private, script
from pytest_msprobe.frameworks.torch.compiling.graph import Node
from pytest_msprobe.frameworks.torch.compiling.program import Program, cotangents
from pytest_msprobe.frameworks.torch.compiling.stages import Compiler
from pytest_msprobe.repro import spelling
from pytest_msprobe.repro.case import Case, NoRepro
from pytest_msprobe.trace.fingerprint import flatten
from pytest_msprobe.trace.records import Array


def is_separable(node: Node) -> bool:
    """Whether it can be called outside its graph, and gives the same each time."""
    given = (leaf.value if isinstance(leaf, Node) else leaf for _, leaf in nests.leaves(node.arguments, ""))
    simple = all(arguments.is_simple(leaf) for value in given for _, leaf in nests.leaves(value, ""))
    return simple and not node.random and not isinstance(node.function, private.HigherOrderOp)


class Piece:
    """``apart`` gives each call inputs of its own, so that none inherits another's error."""

    def __init__(self, nodes: Sequence[Node], root: Path, *, apart: bool = False) -> None:
        self.nodes, self._root, self._apart = list(nodes), root, apart
        self.inputs: dict[str, torch.Tensor] = {}
        self.owners: dict[str, Node] = {}  # the first call to take each input, and the maker of each result
        self._names: dict[tuple[str, Node | None], str] = {}
        self._objects: dict[str, Any] = {}  # functions that cannot be written down
        self._imports: dict[str, None] = {}
        self._search_path: Path | None = None
        self._lines: list[str] = []
        for node in nodes:
            self._add(node)
        used = set() if apart else {source for node in nodes for source in node.sources}
        self._results = [node for node in nodes if node.tensors and (node.returned or node not in used)]
        self.owners |= {node.name: node for node in nodes}

    def _add(self, node: Node) -> None:
        named = nests.rebuild(node.arguments, "", lambda _, leaf: self._spelled(leaf, node))
        args, kwargs = nests.split({key: _joined(value) for key, value in named.items()})
        callee = f"{args.pop(0)}.{node.function}" if isinstance(node.function, str) else self._callee(node)
        call = f"{callee}({', '.join([*args, *(spelling.argument(*item) for item in kwargs.items())])})"
        lines = [f"{node.name} = {call}" if node.tensors else call]
        if node.function is operator.setitem:  # its target is its result
            lines.append(f"{node.name} = {args[0]}")
            node.value = node.sources[0].value
        self._lines += spelling.within(node.contexts, lines)

    def _spelled(self, leaf: Any, taker: Node) -> str:
        if isinstance(leaf, slice):
            parts = (self._spelled(part, taker) for part in (leaf.start, leaf.stop, leaf.step))
            return f"slice({', '.join(parts)})"
        if not isinstance(leaf, Node):
            return script.source(leaf, "", {}, {})
        if leaf in self.nodes and not self._apart:
            return leaf.name

        def admit(slot: str, value: Any) -> str:
            if not isinstance(value, torch.Tensor):
                return self._spelled(value, taker)
            if (key := (slot, taker if self._apart else None)) not in self._names:
                short = re.split("_(?:parameters|buffers)_|^l_", slot)[-1].replace(".", "_").strip("_")
                name = self._names[key] = f"in{len(self.inputs)}_{short}"
                self.inputs[name], self.owners[name] = _own(value) if self._apart else value, taker
                # Autograd forbids writing to a leaf.
                self._lines += [f"{name} = {name}.clone()"] * (leaf.overwritten and value.requires_grad)
            return self._names[key]

        return _joined(nests.rebuild(leaf.value, leaf.name, admit))

    def _callee(self, node: Node) -> str:
        function = node.function
        if getattr(operator, name := getattr(function, "__name__", ""), None) is function:
            self._imports["operator"] = None
            return f"operator.{name}"
        if function is getattr:
            return name
        try:
            spelled, imports, path = script.callee(function, True, self._root)
        except NoRepro:
            self._objects[spelled := f"function{len(self._objects)}"] = function
            return spelled
        self._imports |= dict.fromkeys(imports)
        self._search_path = self._search_path or path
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
        if self._objects:
            raise NoRepro("the graph calls a function that cannot be imported")
        data: dict[str, Array] = {}
        lines = [*(f"import {name}" for name in self._imports), *self.source()]
        lines += [f"{name} = {tensor_source(name, tensor, data)}" for name, tensor in self.inputs.items()]
        backend, imports, path = _backend(compiler, self._root)
        settings = [f"{key}={script.source(value, '', {}, {})}" for key, value in compiler.settings.items()]
        lines += [f"import {name}" for name in imports]
        calls = [f"result = torch.compile({', '.join(['subgraph', f'backend={backend}', *settings])})"]
        calls[0] += f"({', '.join(self.inputs)})"
        kind, _, name = (slot or "").partition(".")
        if like.backward and kind in ("grad", ""):
            calls += self._backward(like, data)
        lines.append("torch.compiler.reset()")
        lines += spelling.within(["torch._inductor.config.patch(fx_graph_cache=False)"], calls)
        result = {"": "result", "out": _result(name), "after": name, "grad": f"{name}.grad"}[kind]
        on_npu = any(node.op.device == "npu" for node in self.nodes)
        imported = ["import torch", "import torch._inductor.config", *["import torch_npu"] * on_npu]
        imported.append("from safetensors.torch import load_file")
        return Case(imported, lines, result, script.NUMBERS, data, search_path=self._search_path or path)

    def _backward(self, like: Program, data: dict[str, Array]) -> Iterator[str]:
        made = self.program(like).instance()
        results = arguments.tensors_in(made.function(**made.kwargs), "")
        grads = cotangents({slot: tensor for slot, tensor in results.items() if tensor.requires_grad})
        given = [tensor_source(f"grad.{slot}", grad, data) for slot, grad in grads.items()]
        if grads:
            yield f"torch.autograd.backward([{', '.join(map(_result, grads))}], [{', '.join(given)}])"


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
    shape, stride = tuple(tensor.shape), tensor.stride()
    span = tensor.detach().resolve_conj().resolve_neg()
    memory = host.read(span.as_strided((host.extent(shape, span.stride(), 0),), (1,)))
    if memory is None:
        raise NoRepro("one of its inputs cannot be read")
    data[key], pairs = flatten(memory), f".view({tensor.dtype})" * tensor.is_complex()
    source = f"data[{key!r}]{pairs}.to({str(tensor.device)!r}, copy=True).as_strided({shape}, {stride})"
    return source + ".detach().requires_grad_()" * tensor.requires_grad


def _backend(compiler: Compiler, root: Path) -> tuple[str, list[str], Path | None]:
    given = compiler.given
    if isinstance(given, str):
        return repr(given), [], None
    for name, module in list(sys.modules.items()):  # a function, or a variable of the user's
        file = getattr(module, "__dict__", {}).get("__file__") or "site-packages"
        if name != "__main__" and (name == getattr(given, "__module__", None) or "site-packages" not in file):
            for key in (key for key, value in vars(module).items() if value is given and key.isidentifier()):
                return f"{name}.{key}", *spelling.importing(name, root)
    if compiler.torchair is not None:
        mode = script.source(compiler.torchair.mode.value, "", {}, {})
        config = f"setattr(config := torchair.CompilerConfig(), 'mode', {mode}) or config"
        return f"torchair.get_npu_backend(compiler_config={config})", ["torchair"], None
    raise NoRepro("the backend cannot be imported; define it at the top of a module")
