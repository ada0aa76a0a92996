"""Record each launch of a Triton kernel as an op. Nothing here imports Triton unless the program has."""

from __future__ import annotations

import dataclasses
import functools
import importlib
import inspect
import sys
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from pytest_msprobe.frameworks import nests
from pytest_msprobe.frameworks.patches import after_import, patched
from pytest_msprobe.frameworks.torch import catalog, private
from pytest_msprobe.frameworks.torch.capture import arguments, uninitialised
from pytest_msprobe.frameworks.torch.capture.triton_stores import stored_parameters
from pytest_msprobe.frameworks.torch.replay.snapshot import Snapshot
from pytest_msprobe.judge.call.replay import CannotReplay
from pytest_msprobe.judge.skips import Skip
from pytest_msprobe.repro import spelling
from pytest_msprobe.repro.case import NoRepro
from pytest_msprobe.trace.op_names import TRITON

if TYPE_CHECKING:
    from pytest_msprobe.frameworks.torch.capture.op_recorder import OpRecorder
    from pytest_msprobe.frameworks.torch.capture.router import Router

# Each of these classes wraps the next, and a launch is recorded at the outermost. So an autotuner's trial
# runs, and the arguments that it or a heuristic chooses, are part of the op.
_LAUNCHERS = (
    ("triton.runtime.autotuner", "Heuristics"),
    ("triton.runtime.autotuner", "Autotuner"),
    ("triton.runtime.jit", "JITFunction"),
    ("triton.runtime.interpreter", "InterpretedFunction"),
)


def is_kernel(op: object) -> bool:
    """Whether the object is a Triton kernel, bare or wrapped by an autotuner or a heuristic."""
    return hasattr(op, "arg_names") and hasattr(op, "run") and hasattr(op, "fn")


def name_of(kernel: Any) -> str:
    return _source_of(kernel).__name__


def _source_of(kernel: Any) -> Callable[..., Any]:
    """Return the Python function beneath a kernel's decorators."""
    while not inspect.isfunction(kernel):
        kernel = kernel.fn
    return kernel


@dataclass
class TritonLaunch:
    """One launch of a Triton kernel, which takes the function's place in a snapshot.

    It is never rerun, since its sizes, strides and grid fit only the tensors that it had.
    """

    kernel: Any
    positional: tuple[str, ...]  # the parameters that the launch passed by position
    given: Collection[str]  # all the parameters that it passed
    wrapped: bool  # whether any of these is an object of Triton's own
    # The last launch of the bare kernel, with what tuners and heuristics have added.
    grid: tuple[int, ...] | None = None
    tuning: dict[str, Any] = field(default_factory=dict)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        raise CannotReplay(Skip.TRITON_LAUNCH)

    def note_bare_launch(self, kernel: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """Remember the grid and the added arguments with which the innermost kernel is launched."""
        meta = {key: value for key, value in kwargs.items() if key not in ("grid", "warmup")}
        self.tuning = {key: value for key, value in meta.items() if key not in self.given}
        grid = kwargs["grid"]
        if callable(grid):
            bound = inspect.signature(kernel.fn).bind_partial(*args)
            bound.apply_defaults()
            grid = grid(bound.arguments | meta)
        self.grid = tuple(map(int, grid))

    def spell(self, root: Path) -> tuple[str, list[str], Path | None]:
        """Return the code by which a repro makes this launch, its imports, and where to find them."""
        numbers = all(type(value) in (int, float, bool, type(None)) for value in self.tuning.values())
        if self.wrapped or not numbers or self.grid is None:
            raise NoRepro("its launch has an argument that cannot be written down")
        kernel = self.kernel
        inner = ""
        while not inspect.isfunction(kernel.fn):
            kernel = kernel.fn
            inner = f"{inner}.fn"
        name, imports, search_path = spelling.function_source(kernel.fn, root)
        if getattr(sys.modules[kernel.fn.__module__], kernel.fn.__qualname__, None) is not self.kernel:
            raise NoRepro("the kernel is not known by its own name in its module")
        called = f"{name}{inner}[{self.grid}]"
        if not self.tuning:
            return called, imports, search_path
        listed = ", ".join(f"{key}={value}" for key, value in self.tuning.items())
        return f"functools.partial({called}, {listed})", ["functools", *imports], search_path


def reference_for(snapshot: Snapshot, reference: Callable[..., Any] | None) -> Callable[..., Any]:
    """Return the function that reruns an op which hands out addresses. Raises CannotReplay if none."""
    if reference is None:
        raise CannotReplay(Skip.TAKES_ADDRESSES)
    if not isinstance(snapshot.func, TritonLaunch):
        return reference
    return functools.partial(_call_reference, reference, snapshot.func.positional, snapshot.written)


def _call_reference(
    reference: Callable[..., Any], positional: tuple[str, ...], written: tuple[str, ...], /, **named: Any
) -> None:
    """Call a reference as the kernel was called. It may write in place, or return what to write."""
    tensors = arguments.separate_tensors(named)[0]
    args = [named.pop(name) for name in positional]
    try:
        parameters = inspect.signature(reference).parameters
    except ValueError:  # one of torch's own functions
        parameters = None
    if parameters is not None and all(each.kind is not each.VAR_KEYWORD for each in parameters.values()):
        named = {name: value for name, value in named.items() if name in parameters}
    returned = list(arguments.tensors_in(reference(*args, **named), "out").values())
    given = {private.storage_id(tensor.untyped_storage()) for tensor in tensors.values()}
    if all(private.storage_id(tensor.untyped_storage()) in given for tensor in returned):
        return  # it has written in place
    targets = {id(tensors[slot]): tensors[slot] for slot in written}
    for target, values in zip(targets.values(), returned, strict=True):
        target.copy_(values.reshape(target.shape))


def _unwrap_triton_argument(_: str, leaf: Any) -> Any:
    """Return an argument without Triton's own wrapping."""
    if not type(leaf).__module__.startswith("triton."):
        return leaf
    if isinstance(getattr(leaf, "base", None), torch.Tensor):  # a descriptor, or a tensor in another dtype
        return leaf.base
    if type(leaf).__name__ == "constexpr":
        return _unwrap_triton_argument("", leaf.value)
    return name_of(leaf) if is_kernel(leaf) else str(getattr(leaf, "name", type(leaf).__name__))


def _describe_launch(recorder: OpRecorder, kernel: Any, named: dict[str, Any]) -> catalog.OpDescription:
    """Describe a launch as a function that writes what its source stores to, and any uninitialised memory.

    Its other tensors are hashed to find further writes. Where nothing is hashed, all but the parameters count
    as written.
    """
    values = recorder.values
    name = name_of(kernel)
    written = set(stored_parameters(_source_of(kernel)))
    for slot, tensor in arguments.separate_tensors(named)[0].items():
        unhashed = not values.hashes and not isinstance(tensor, torch.nn.Parameter)
        if unhashed or uninitialised.is_blank(values.locate(tensor)):
            written.add(slot.partition(".")[0])
    function = catalog.describe_custom(name)
    return dataclasses.replace(
        function, kernel=f"{TRITON}{name}", random=False, takes_addresses=True, writes=frozenset(written)
    )


def _wrap_run(recorder: OpRecorder, router: Router, run: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap the ``run`` method of a Triton launcher, so that it records."""

    @functools.wraps(run)
    def launch(kernel: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Launch the kernel, as an op of its own unless another op is running."""
        __tracebackhide__ = True
        if kwargs.get("warmup"):  # it only compiles
            return run(kernel, *args, **kwargs)
        if not router.is_listening() or not router.is_watching() or not recorder.unseen.enabled:
            recorder.note_unrecorded(name_of(kernel), listening=router.is_listening())
            if (outer := recorder.thread.launch) is not None and inspect.isfunction(kernel.fn):
                with suppress(Exception):  # if the launch is wrong, Triton says why
                    outer.note_bare_launch(kernel, args, kwargs)
            if recorder.capture is not None:
                recorder.capture.note_launch(nests.map_leaves([args, kwargs], "", _unwrap_triton_argument))
            return run(kernel, *args, **kwargs)
        positional = tuple(kernel.arg_names[: len(args)])
        given = dict(zip(positional, args, strict=False)) | kwargs
        # The grid, num_warps and the like are no parameters of the kernel.
        given = {key: given[key] for key in kernel.arg_names if key in given}
        named = nests.map_leaves(given, "", _unwrap_triton_argument)
        function = recorder.run_guarded(_describe_launch, recorder, kernel, named)
        if function is None:
            return run(kernel, *args, **kwargs)
        wrapped = any(_unwrap_triton_argument("", leaf) is not leaf for _, leaf in nests.leaves(given, ""))
        this_launch = TritonLaunch(kernel, positional, set(given), wrapped)
        recorder.thread.launch = this_launch
        try:  # the nested call is inside the op, and so takes the branch above
            return router.record(
                this_launch, function, lambda **_: launch(kernel, *args, **kwargs), (), named
            )
        finally:
            recorder.thread.launch = None

    return launch


@contextmanager
def recording_launches(recorder: OpRecorder, router: Router) -> Iterator[None]:
    """Patch Triton's launchers for the length of the block, now or when Triton is imported."""
    with ExitStack() as stack:

        def patch_launchers() -> None:
            for module, name in _LAUNCHERS:
                try:
                    launcher = getattr(importlib.import_module(module), name)
                    run = launcher.run
                except (ImportError, AttributeError):
                    # A vendor's fork may lack the interpreter, and that of Triton 3.2 has no such method.
                    # What it writes is then recorded as an unseen write.
                    continue
                stack.enter_context(patched(launcher, "run", _wrap_run(recorder, router, run)))

        if sys.modules.get("triton") is None:
            stack.enter_context(after_import("triton", patch_launchers))
        else:
            patch_launchers()
        yield
