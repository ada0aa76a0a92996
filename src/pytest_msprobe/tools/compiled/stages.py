"""The stages between eager code and a backend, each as a backend of its own."""

from __future__ import annotations

import copy
import importlib
import logging
import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from dataclasses import dataclass, field
from typing import Any

import torch

from pytest_msprobe.errors import MsprobeError, suggest
from pytest_msprobe.frameworks.patches import patched
from pytest_msprobe.frameworks.torch import private
from pytest_msprobe.tools.compiled.program import Function, Instance, Results

Backend = Callable[..., Function]
Observer = Callable[[torch.fx.GraphModule, tuple[Any, ...]], None]
_SETTINGS = {"fullgraph", "dynamic", "mode", "options"}
_dynamo: Any = importlib.import_module("torch._dynamo")


class _Seen(Exception):
    pass


@dataclass
class Stage:
    name: str
    backend: Backend
    around: Callable[[], AbstractContextManager[object]] = nullcontext
    drawing: Backend | None = None  # in its place, to get eager mode's random numbers


@dataclass
class Run:
    """What the compiler made of one call."""

    results: Results = field(default_factory=dict)
    error: Exception | None = None
    calls: int = 0  # of compiled graphs
    breaks: int = 0
    gave_up: bool = False  # on a frame, which then ran eagerly


@contextmanager
def uncompiled() -> Iterator[None]:
    with torch.compiler.set_stance("force_eager"):
        yield


@contextmanager
def afresh(*, random: bool = False, cached: bool = False) -> Iterator[None]:
    """A cached graph would hide a changed decomposition, and a swallowed error would run eagerly."""
    counters = _dynamo.utils.counters
    inductor = importlib.import_module("torch._inductor.config")
    before = copy.deepcopy(counters)
    with ExitStack() as stack:
        stack.callback(lambda: counters.clear() or counters.update(before))
        stack.callback(torch.compiler.reset)
        torch.compiler.reset()
        counters.clear()
        if "TORCH_TRACE" not in os.environ:  # pytest would print hundreds of its empty records
            stack.enter_context(patched(logging.getLogger("torch.__trace"), "disabled", True))
        stack.enter_context(_dynamo.config.patch(suppress_errors=False))
        settings = {} if cached else {"fx_graph_cache": False}
        stack.enter_context(inductor.patch(settings | ({"fallback_random": True} if random else {})))
        yield


def _as_traced(graph: torch.fx.GraphModule, _: object) -> Function:
    return graph.forward


def _aot(decompositions: dict[Any, Any] | None) -> Backend:
    plain = private.probe("torch._dynamo.backends.debugging:boxed_nop")
    aot = private.probe("torch._dynamo.backends.common:aot_autograd")
    backend: Backend = aot(fw_compiler=plain, decompositions=decompositions)
    return backend


class Compiler:
    """``settings`` holds those of torch.compile: ``fullgraph``, ``dynamic``, ``mode`` and ``options``."""

    def __init__(self, backend: object, settings: Mapping[str, Any]) -> None:
        self.given = backend
        self.settings = settings
        for key in settings.keys() - _SETTINGS:
            hint = suggest(key, [*_SETTINGS, "backend", "backward", "name", "tolerance"])
            raise MsprobeError(f"Unknown option {key!r}. {hint}")
        self.name = backend if isinstance(backend, str) else "the backend"
        backend = _torchair_backend() if backend == "npu" else backend
        if isinstance(backend, str) and backend not in (known := torch.compiler.list_backends(())):
            raise MsprobeError(f"torch.compile has no backend {backend!r}. {suggest(backend, known)}")
        if not isinstance(backend, str) and not callable(backend):
            raise MsprobeError(f"backend= takes a name or a function, not {type(backend).__name__}.")
        given = [settings.get(key) for key in ("mode", "options", "dynamic")]
        try:
            if backend == "inductor":
                self._backend: Backend = private.probe("torch:_TorchCompileInductorWrapper")(*given)
            else:
                self._backend = private.probe("torch:_TorchCompileWrapper")(backend, *given)
        except (RuntimeError, AttributeError) as error:
            raise MsprobeError(f"{self.name} refuses its mode= or options=: {str(error)[:120]}") from None
        # TorchAir's backend is a partial that holds its configuration.
        self.torchair = getattr(backend, "keywords", {}).get("compiler_config")
        self.name = "TorchAir" if self.torchair else self.name

    def stages(self, *, random: bool) -> Iterator[Stage]:
        yield Stage("dynamo", _as_traced)
        if (usual := self._decompositions(random=False)) is not None:
            drawing = _aot(self._decompositions(random=True)) if random else None
            yield Stage("aot", _aot(usual), drawing=drawing)
        if self.torchair is not None:
            yield Stage("convert", self._backend, self._converting_only)
        yield Stage("backend", self._backend)

    def _decompositions(self, *, random: bool) -> dict[Any, Any] | None:
        """The backend's own, as it hands them to AOTAutograd. None if it does without that."""
        home = importlib.import_module("torch._functorch.aot_autograd")
        found = []

        def look(*_: object, **given: Any) -> None:
            found.append(dict(given.get("decompositions") or {}))
            raise _Seen

        with afresh(random=random), patched(home, "AOTConfig", look), suppress(Exception):
            torch.compile(lambda x: x + 1, backend=lambda *given: self._backend(*given))(torch.ones(2))
        return found[0] if found else None

    @contextmanager
    def _converting_only(self) -> Iterator[None]:
        """TorchAir then converts each graph, and runs the FX graph in place of the result."""
        debug = self.torchair.debug  # type: ignore[union-attr]
        before = bool(debug.run_eagerly)
        debug.run_eagerly = True
        try:
            yield
        finally:
            debug.run_eagerly = before

    def run(
        self,
        stage: Stage,
        instance: Instance,
        observer: Observer | None = None,
        *,
        random: bool = False,
        cached: bool = False,
    ) -> Run:
        """``random`` asks for eager mode's random numbers, and ``cached`` leaves the cache of graphs on."""
        __tracebackhide__ = True
        run = Run()

        def backend(graph: torch.fx.GraphModule, inputs: list[Any]) -> Function:
            __tracebackhide__ = True
            compiled = (stage.drawing if random and stage.drawing else stage.backend)(graph, inputs)

            def counted(*args: Any) -> Any:
                __tracebackhide__ = True
                run.calls += 1
                if observer is not None:
                    observer(graph, args)
                return compiled(*args)

            return counted

        def compile(function: Function) -> Function:
            dynamic = self.settings.get("dynamic")
            fullgraph = bool(self.settings.get("fullgraph"))
            return torch.compile(function, backend=backend, dynamic=dynamic, fullgraph=fullgraph)

        with afresh(random=random, cached=cached), stage.around():
            try:
                run.results = instance.run(compile)
            except Exception as error:
                run.error = error
            counters = _dynamo.utils.counters
            run.breaks = sum(counters["graph_break"].values())
            run.gave_up = any("limit" in reason.partition("\n")[0] for reason in counters["unimplemented"])
        return run


def _torchair_backend() -> Backend:
    try:
        backend: Backend = importlib.import_module("torchair").get_npu_backend()
    except (ImportError, AttributeError):
        raise MsprobeError(
            "backend='npu' needs TorchAir, and would run eagerly without it. Import torch_npu first, in a "
            "build that has torchair."
        ) from None
    return backend
