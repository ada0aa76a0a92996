"""Make a watched call of compiled code into a program that can be compiled anew, stage by stage."""

from __future__ import annotations

import contextvars
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any, TypeVar

import torch

from pytest_msprobe.frameworks.isolation import candidate_workers
from pytest_msprobe.frameworks.torch import private
from pytest_msprobe.frameworks.torch.compiling.region import Region
from pytest_msprobe.frameworks.torch.private import torch_compile
from pytest_msprobe.frameworks.torch.replay import execute
from pytest_msprobe.frameworks.torch.replay.call import Replay
from pytest_msprobe.frameworks.torch.replay.snapshot import copy_storages
from pytest_msprobe.judge.call.distance import flat_float64
from pytest_msprobe.tools.compiled.program import Program
from pytest_msprobe.tools.compiled.stages import Compiler
from pytest_msprobe.trace.records import Array

T = TypeVar("T")

_SECONDS = 900.0  # the time limit for all the compilations of one search


def region_of(call: object) -> Region | None:
    """Return the compiled region behind a recorded call, with the inputs that it had then, or None."""
    if not isinstance(call, Replay) or not isinstance(region := call.snapshot.func, Region):
        return None
    tensors = execute.build_tensors(*copy_storages(call.snapshot), {}, execute.NO_OVERRIDES)
    for slot, tensor in tensors.items():
        if slot in region.inputs:
            region.inputs[slot] = tensor.requires_grad_(slot in call.snapshot.needs_grad)
    return region


def output_of(call: Any, slot: str) -> Array:
    """Return one result of a recorded call, flat and in float64."""
    return flat_float64(execute.read_arrays(call.results)[slot])


def compiler_of(region: Region) -> Compiler:
    """Return a compiler with the backend and settings that the region was compiled with.

    Unless it is told otherwise, Dynamo makes sizes dynamic once they have changed, so this one does too.
    """
    dynamic = True if region.dynamic is None and region.resized else region.dynamic
    backend = region.backend
    settings = {} if dynamic is None else {"dynamic": dynamic}
    name = getattr(backend, "compiler_name", "")
    if name == "inductor":
        return Compiler(name, settings | ({"options": dict(backend.config)} if backend.config else {}))
    given = name if name in torch.compiler.list_backends(()) else getattr(backend, "compiler_fn", backend)
    return Compiler(given, settings | dict(getattr(backend, "kwargs", {})))


@contextmanager
def program_of(region: Region, seed: int, *, backward: bool) -> Iterator[Program]:
    """Yield the region as a program. Within the block, the state around it is as before the call."""
    inputs = region.copied_inputs()
    tensors = {
        slot: torch.nn.Parameter(inputs[slot], own.requires_grad)
        if isinstance(own, torch.nn.Parameter)
        else inputs[slot]
        for slot, own in region.tensors.items()
    }
    with region.as_before_the_call(tensors) as (function, args, kwargs), region.with_grad_and_autocast():
        if getattr(function, "__name__", "") == private.MODULE_CALL:  # from Module.compile()
            function = function.__self__
        yield Program(function, args, kwargs, backward, seed)


def run_isolated(work: Callable[[], T], device: str) -> T:
    """Do work that resets the compiler, in a forked process if possible, so that the test's caches stay."""

    def without_pools() -> T:
        torch_compile.inductor_config().compile_threads = 1  # the workers of its pools are the parent's
        return work()

    def in_new_thread() -> T:
        """Run the work in a copy of this context, since the compiler's settings are context variables."""
        with ThreadPoolExecutor(1) as pool:
            return pool.submit(contextvars.copy_context().run, without_pools).result()

    worker = next((worker for worker in candidate_workers(in_new_thread, device) if worker.forked), None)
    if worker is None:
        return work()
    try:
        result: T = worker.call(_SECONDS)
    finally:
        worker.close()
    return result
