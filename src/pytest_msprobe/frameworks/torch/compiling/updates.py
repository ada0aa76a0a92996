"""Tell the plugin's optimizer hooks of an update inside compiled code, once that code has returned.

The hooks are off meanwhile, since Dynamo would trace them.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch.optim import Optimizer

from pytest_msprobe.frameworks.torch import private
from pytest_msprobe.frameworks.torch.capture import arguments
from pytest_msprobe.frameworks.torch.compiling.intercept import (
    CompiledCall,
    StepHooks,
    hidden_from_compiler,
    intercept_compiled_calls,
    our_hooks,
    without_our_hooks,
)
from pytest_msprobe.frameworks.torch.compiling.region import Region


@dataclass
class OptimizerSnapshot:
    """An optimizer's tensors before a call of compiled code."""

    optimizer: Optimizer
    versions: list[int]  # the version counters of its parameters, which show an update
    gradients: dict[int, torch.Tensor | None]  # by the id() of their parameters
    copies: list[tuple[torch.Tensor, torch.Tensor]]  # each of its tensors, and what that held


def _optimizer_parameters(optimizer: Optimizer) -> list[torch.Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def _parameter_write_counts(optimizer: Optimizer) -> list[int]:
    return [private.write_count(parameter) for parameter in _optimizer_parameters(optimizer)]


class CompiledUpdates:
    """Finds the optimizers that compiled code has stepped, and calls our step hooks for them afterwards.

    ``hooks_of`` gives the tables of an optimizer's step hooks. Without ``always_copies``, the hooks see the
    old weights only at the first update.
    """

    def __init__(self, hooks_of: Callable[[Optimizer], StepHooks], *, always_copies: bool) -> None:
        self._hooks_of = hooks_of
        self._always_copies = always_copies
        self._updated = weakref.WeakSet[Optimizer]()

    def before(self, region: Region) -> list[OptimizerSnapshot]:
        """Note the state of each optimizer that the region may step. Call it before the region runs."""
        if not region.may_step:
            return []
        found = []
        for optimizer in region.state.optimizers:
            parameters = _optimizer_parameters(optimizer)
            copies = []
            if self._always_copies or optimizer not in self._updated:
                state = arguments.tensors_in(list(optimizer.state.values()), "").values()
                copies = [(tensor, tensor.detach().clone()) for tensor in (*parameters, *state)]
            gradients = {id(parameter): parameter.grad for parameter in parameters}
            found.append(OptimizerSnapshot(optimizer, _parameter_write_counts(optimizer), gradients, copies))
        return found

    def announce(self, earlier: list[OptimizerSnapshot], gradients: Mapping[int, torch.Tensor]) -> None:
        """Call our step hooks for each optimizer whose parameters have changed since ``earlier``.

        ``gradients`` has those that the compiled code itself has computed, by the id() of their parameters.
        """
        for before in earlier:
            optimizer = before.optimizer
            if _parameter_write_counts(optimizer) == before.versions:
                continue
            self._updated.add(optimizer)
            pre_hooks, post_hooks = map(our_hooks, self._hooks_of(optimizer))
            with _as_before_the_update(before, gradients):
                for hook in pre_hooks.values():
                    hook(optimizer, (optimizer,), {})
            for hook in post_hooks.values():
                hook(optimizer, (optimizer,), {})


@contextmanager
def _as_before_the_update(before: OptimizerSnapshot, gradients: Mapping[int, torch.Tensor]) -> Iterator[None]:
    """Within the block, give an optimizer's tensors the values and gradients they had before its step."""
    with private.no_function_modes(), private.no_dispatch_modes():
        now = [(parameter, parameter.grad) for parameter in _optimizer_parameters(before.optimizer)]
        data = [(tensor, tensor.data) for tensor, _ in before.copies]
        for tensor, copy in before.copies:
            tensor.data = copy
        for parameter, _ in now:
            parameter.grad = gradients.get(id(parameter), before.gradients.get(id(parameter)))
    try:
        yield
    finally:
        with private.no_function_modes(), private.no_dispatch_modes():
            for tensor, own in data:
                tensor.data = own
            for parameter, gradient in now:
                parameter.grad = gradient


def patch_for_monitor() -> AbstractContextManager[None]:
    """Return a patch that runs compiled code as shipped, and reports its updates to a monitor.

    A monitor hooks single optimizers, not all of them as a check does.
    """
    updates = CompiledUpdates(private.step_hooks, always_copies=True)

    def on_call(call: CompiledCall) -> Any:
        """Run the compiled code with our step hooks off, and call those afterwards."""
        __tracebackhide__ = True
        with hidden_from_compiler():
            region = Region(call, ())
            before = updates.before(region)
        if not before:
            return call.run()
        tables = [table for one in before for table in private.step_hooks(one.optimizer)]
        with without_our_hooks(tables), call.hidden_from_compiler():
            result, outputs = region.run_compiled(call.run)
        updates.announce(
            before, {id(region.leaves[s]): grad for s, grad in region.gradients(outputs).items()}
        )
        return result

    return intercept_compiled_calls(on_call)
