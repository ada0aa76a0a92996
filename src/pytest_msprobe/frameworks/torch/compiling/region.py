"""One call of compiled code as a function of tensors: what it takes, what it gives, and its eager form."""

from __future__ import annotations

import io
import logging
import random
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import (
    AbstractContextManager,
    ExitStack,
    contextmanager,
    nullcontext,
    redirect_stderr,
    redirect_stdout,
)
from functools import partial
from types import ModuleType
from typing import Any

import numpy as np
import torch
from torch import nn

from pytest_msprobe.frameworks import nests
from pytest_msprobe.frameworks.patches import patched
from pytest_msprobe.frameworks.protocol import CustomOp
from pytest_msprobe.frameworks.torch import environment, host, private
from pytest_msprobe.frameworks.torch.capture import arguments
from pytest_msprobe.frameworks.torch.compiling.intercept import CompiledCall, never_trace, out_of_sight
from pytest_msprobe.frameworks.torch.compiling.on_baseline import References, on_baseline
from pytest_msprobe.frameworks.torch.compiling.state import Items, State
from pytest_msprobe.frameworks.torch.replay.execute import NARROW
from pytest_msprobe.judge.call.replay import NotRedone
from pytest_msprobe.trace.slots import written_slot

Tensors = dict[str, torch.Tensor]

OTHER_DRAWS = "compiled code draws other random numbers than its eager form"
_OBJECT_DEPTH = 3  # how many levels of plain objects, such as a cache, are searched for returned tensors


class Region:
    """Make it just before the call, while the patches are lifted. Calling it runs the eager form.

    Its inputs are all the tensors that the code can reach, and its plain arguments. Its outputs are what the
    code returns, the tensors that it leaves behind, and the gradients of a backward pass inside it.
    """

    def __init__(self, call: CompiledCall, custom: Sequence[CustomOp]) -> None:
        function = call.function if call.module is None else call.module
        if isinstance(
            function, nn.parallel.DistributedDataParallel
        ):  # a second run must not tell its reducer
            function = function.module
        self.custom = custom
        self.references: References = {}  # for the ops inside it, set by whoever judges it
        self.backend = call.backend
        self.dynamic = call.dynamic
        owner = getattr(function, "__self__", function)
        self.module = owner if isinstance(owner, nn.Module) else None
        self.name: str = (
            getattr(function, "__name__", "a function") if self.module is None else type(owner).__name__
        )
        self.key = id(owner), getattr(function, "__code__", None)  # the same for each call of this code
        self.resized = False  # whether an earlier call had tensors of other shapes
        self.earlier: list[dict[str, Any]] = []  # the plain arguments of the calls before this one
        # The function and the arguments are in containers too, so that their tensors get replaced.
        self._given = nests.by_name(call.args, call.kwargs)
        self._code = {"function": function}
        self.state = State(self._given, self._code)
        self.trains = bool(self.state.optimizers or self.state.names & {"backward", "grad"})
        self.may_step = "step" in self.state.names or isinstance(owner, torch.optim.Optimizer)
        self.is_lazy = any(map(nn.parameter.is_lazy, self.state.tensors.values()))
        self.tensors = {s: t for s, t in self.state.tensors.items() if not nn.parameter.is_lazy(t)}
        self.device = next((t.device.type for t in self.tensors.values() if not t.is_cpu), "cpu")
        self.shapes = [tensor.shape for tensor in self.tensors.values() if not tensor.is_nested]
        self.grad_enabled = torch.is_grad_enabled()
        autocasts = torch.amp.is_autocast_available(self.device) and torch.is_autocast_enabled(self.device)
        self._autocast = torch.get_autocast_dtype(self.device) if autocasts else None
        self.leaves = {s: t for s, t in self.tensors.items() if t.requires_grad and t.is_leaf}
        self._grads = {s: t.grad for s, t in self.leaves.items() if self.trains and t.grad is not None}
        self.scalars = {key: value for key, value in self._given.items() if _is_plain(value)}
        self._pythons_draws = random.getstate()
        self._numpys_draws = np.random.get_state()
        self._torchs_draws = environment.generator_states()
        self._draws_after: list[torch.Tensor] = []
        self.was_redone = False  # whether its eager form has run, with the same random numbers
        self.inputs: dict[str, Any] = (
            self.tensors | {f"{slot}.grad": grad for slot, grad in self._grads.items()} | self.scalars
        )

    def run_compiled(self, call: Callable[[], Any]) -> tuple[Any, Tensors]:
        """Make the real call. Returns its result, and the region's outputs."""
        __tracebackhide__ = True
        with self._arriving_gradients(self.leaves) as gradients:
            result = call()
        self._draws_after = environment.generator_states()
        return result, self._outputs(result, self.tensors, gradients)

    def gradients(self, outputs: Tensors) -> Tensors:
        """The outputs that a backward pass inside the code has made, by the slots of their leaves."""
        return {slot: outputs[f"{slot}.grad"] for slot in self.leaves if f"{slot}.grad" in outputs}

    @property
    def drew(self) -> bool:
        return not all(map(torch.equal, self._torchs_draws, self._draws_after))

    @property
    def has_own_draws(self) -> bool:
        """Whether its backend is known to have a generator of its own."""
        if getattr(self.backend, "compiler_name", "") != "inductor":
            return False
        return not self.backend.config.get(
            "fallback_random", private.probe("torch._inductor.config:fallback_random")
        )

    def copied_inputs(self) -> dict[str, Any]:
        return {
            slot: value.detach().clone().requires_grad_(value.requires_grad)
            if torch.is_tensor(value)
            else value
            for slot, value in self.inputs.items()
        }

    def keep_inputs(self) -> None:
        """For a look after the check, by when they may have been overwritten."""
        self.inputs = self.copied_inputs()

    @contextmanager
    def _arriving_gradients(self, leaves: Mapping[str, torch.Tensor]) -> Iterator[Tensors]:
        """Copies, since the code may go on to clip them or to let them go."""
        gradients: Tensors = {}

        def keep(slot: str, leaf: torch.Tensor) -> None:
            if leaf.grad is not None:
                gradients[slot] = leaf.grad.detach().clone()

        never_trace(keep.__code__)
        before = {slot: leaf.grad for slot, leaf in leaves.items()}
        with ExitStack() as stack:
            for slot, leaf in leaves.items() if self.trains else ():
                stack.callback(leaf.register_post_accumulate_grad_hook(partial(keep, slot)).remove)
            yield gradients
        for slot, leaf in leaves.items():  # a library's code may have made the pass
            if slot not in gradients and leaf.grad is not before[slot]:
                keep(slot, leaf)

    def _outputs(self, result: Any, inputs: Tensors, gradients: Tensors) -> Tensors:
        outputs: Tensors = {}
        for slot, leaf in nests.leaves(result, "", _OBJECT_DEPTH):
            if isinstance(leaf, torch.Tensor):
                outputs[slot or "0"] = leaf
            elif isinstance(leaf, float | np.floating | np.ndarray) and np.asarray(leaf).dtype.kind in "biuf":
                outputs[slot or "0"] = _as_tensor(leaf, inputs)
            elif isinstance(leaf, int) and abs(leaf) < 1 << 63:
                outputs[slot or "0"] = torch.tensor(leaf, device="cpu")
        known = {id(tensor) for tensor in (*inputs.values(), *outputs.values())}
        for path, tensor in State(self._given, self._code).tensors.items():
            if id(tensor) not in known and not nn.parameter.is_lazy(tensor):
                outputs[f"left.{path}"] = tensor
        return outputs | {f"{slot}.grad": gradient for slot, gradient in gradients.items()}

    def __call__(self, /, *args: Any, **kwargs: Any) -> Tensors:
        """The eager form on these inputs. It writes to them as the code does, and to nothing else."""
        if self.is_lazy:
            raise NotRedone("it initialises a lazy module")
        if self.drew and self.has_own_draws:
            raise NotRedone(OTHER_DRAWS)
        named = dict(zip((key for key in self.inputs if key.isdigit()), args, strict=False)) | kwargs
        run = _EagerRun(self, named)
        differentiable = [named[slot] for slot in run.differentiable]
        if not differentiable or not torch.is_grad_enabled():
            return run.forward()
        results = _Isolated.apply(run, *differentiable)  # type: ignore[no-untyped-call]
        outputs = dict(zip(run.outputs, results, strict=True))
        for slot in run.written:
            named[slot].copy_(outputs.pop(written_slot(slot)))
        return outputs

    @contextmanager
    def as_it_was(self, tensors: Tensors) -> Iterator[tuple[Any, list[Any], dict[str, Any]]]:
        """The function with its arguments, in the state before the call but with these tensors."""
        stand_ins = {id(self.tensors[slot]): tensor for slot, tensor in tensors.items()}
        with self.in_state(self.state.contents(stand_ins)):
            yield self._code["function"], *nests.split(self._given)

    @contextmanager
    def in_its_modes(self) -> Iterator[None]:
        """With gradients and autocast on or off as they were for the call."""
        autocast = torch.autocast(self.device, self._autocast) if self._autocast else nullcontext()
        with torch.set_grad_enabled(self.grad_enabled), autocast:
            yield

    @contextmanager
    def in_state(self, contents: list[Items]) -> Iterator[None]:
        """Nothing that the block does to the state lasts, and nothing that it prints or logs is shown."""
        with ExitStack() as stack:
            stack.enter_context(out_of_sight())
            stack.enter_context(self.state.holding(contents))
            stack.callback(random.setstate, random.getstate())
            stack.callback(np.random.set_state, np.random.get_state())
            random.setstate(self._pythons_draws)
            np.random.set_state(self._numpys_draws)
            for module in _optimizer_modules() if self.state.optimizers else ():
                stack.enter_context(patched(module, "_get_value", lambda count: count))
            stack.callback(logging.disable, logging.root.manager.disable)
            logging.disable()
            stack.enter_context(redirect_stdout(io.StringIO()))
            stack.enter_context(redirect_stderr(io.StringIO()))
            yield

    def run_eagerly(
        self, tensors: Tensors, scalars: Mapping[str, Any], around: AbstractContextManager[None]
    ) -> tuple[Tensors, list[Items]]:
        """The outputs, and the state that the code has left."""
        leaves = {slot: tensors[slot] for slot in self.leaves}
        with self.as_it_was(tensors) as (function, _, _), torch.compiler.set_stance("force_eager"):
            args, kwargs = nests.split(self._given | dict(scalars))
            with self._arriving_gradients(leaves) as gradients, around:
                result = function(*args, **kwargs)
            if self.drew and not all(map(torch.equal, environment.generator_states(), self._draws_after)):
                raise NotRedone(OTHER_DRAWS)
            self.was_redone = True
            return self._outputs(result, tensors, gradients), self.state.current()


class _EagerRun:
    """One run of the eager form, on tensors that are cut off from the caller's autograd graph."""

    def __init__(self, region: Region, named: Mapping[str, Any]) -> None:
        self._region = region
        self._scalars = {key: named[key] for key in region.scalars if key in named}
        self.differentiable = [slot for slot in region.tensors if named[slot].requires_grad]
        self._widens = any(
            named[slot].dtype == torch.float64 != tensor.dtype for slot, tensor in region.tensors.items()
        )
        moved = (named[s].device for s, tensor in region.tensors.items() if named[s].device != tensor.device)
        self._device = next(moved, None)
        self._leaves: Tensors = {}
        self._tensors: Tensors = {}
        for slot, original in region.tensors.items():
            self._tensors[slot] = self._stand_in(slot, original, named[slot])
            if slot in region.leaves:
                self._tensors[slot].grad = named.get(f"{slot}.grad") if region.trains else None
        self.outputs: Tensors = {}
        self.written: list[str] = []  # the inputs whose new values have a gradient of their own
        self._state: list[Items] = []

    def _stand_in(self, slot: str, original: torch.Tensor, given: torch.Tensor) -> torch.Tensor:
        if isinstance(original, nn.Parameter):
            tensor: torch.Tensor = nn.Parameter(given.data, slot in self._region.leaves)
        else:
            tensor = given.data.requires_grad_(given.requires_grad or slot in self._region.leaves)
        self._leaves[slot] = tensor
        if given.requires_grad and slot not in self._region.leaves:
            tensor = tensor.clone()  # the code may write to it, which autograd forbids for a leaf
        vars(tensor).update(vars(original))
        return tensor

    def _on_baseline(self) -> AbstractContextManager[None]:
        return on_baseline(self._region.references, self._region.custom, self._device, widens=self._widens)

    def forward(self) -> Tensors:
        nodes = {slot: self._tensors[slot].grad_fn for slot in self.differentiable}
        self.outputs, self._state = self._region.run_eagerly(
            self._tensors, self._scalars, self._on_baseline()
        )
        self.written = [slot for slot, node in nodes.items() if self._tensors[slot].grad_fn is not node]
        self.outputs |= {written_slot(slot): self._tensors[slot] for slot in self.written}
        return self.outputs

    def backward(self, grads: tuple[torch.Tensor | None, ...]) -> list[torch.Tensor | None]:
        """In the state that the forward pass left, which hooks and checkpoints read and write."""
        pairs = [
            (output, grad)
            for output, grad in zip(self.outputs.values(), grads, strict=True)
            if grad is not None and output.requires_grad
        ]
        leaves = [self._leaves[slot] for slot in self.differentiable]
        for leaf in leaves:
            leaf.grad = None
        with (
            self._region.in_state(self._state),
            torch.compiler.set_stance("force_eager"),
            self._on_baseline(),
        ):
            torch.autograd.backward([output for output, _ in pairs], [grad for _, grad in pairs])
        return [leaf.grad for leaf in leaves]


class _Isolated(torch.autograd.Function):
    """Gives the eager form's backward pass a beginning and an end, so that its state can be set."""

    @staticmethod
    def forward(ctx: Any, run: _EagerRun, *_: torch.Tensor) -> tuple[torch.Tensor, ...]:
        ctx.run = run
        ctx.set_materialize_grads(False)
        with torch.enable_grad():
            outputs = list(run.forward().values())
        results = tuple(output.detach() for output in outputs)
        constant = [
            result for result, output in zip(results, outputs, strict=True) if not output.requires_grad
        ]
        ctx.mark_non_differentiable(*constant)
        return results

    @staticmethod
    def backward(ctx: Any, *grads: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
        return None, *ctx.run.backward(grads)


def _optimizer_modules() -> list[ModuleType]:
    """Those that read their count of steps as a Python number, but keep it a float32 tensor when compiled.

    The eager form has to keep it a tensor too, or it would not show what the bias correction loses that way.
    """
    found = (module for name, module in list(sys.modules.items()) if name.startswith("torch.optim."))
    return [module for module in found if "_get_value" in vars(module)]


def _is_plain(value: Any) -> bool:
    items = value if type(value) is tuple else (value,)
    return all(type(item) in arguments.ATOMS for item in items)


def _as_tensor(value: Any, inputs: Tensors) -> torch.Tensor:
    """A Python number is as precise as the coarsest tensor that it may have been read from."""
    tensor = host.to_torch(np.array(value))
    dtypes = [given.dtype for given in inputs.values() if given.dtype in (*NARROW, torch.float64)]
    if isinstance(value, float) and dtypes:
        return tensor.to(max(dtypes, key=lambda dtype: torch.finfo(dtype).eps))
    return tensor
