"""A model or a part of its graph with its arguments, which runs on copies and gives its results as arrays."""

from __future__ import annotations

import copy
import pickle
import random
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from types import FunctionType, MethodType
from typing import Any

import numpy as np
import torch
import xxhash
from torch import nn

from pytest_msprobe.errors import MsprobeError
from pytest_msprobe.frameworks import nests
from pytest_msprobe.frameworks.closures import with_copies
from pytest_msprobe.frameworks.cotangents import Cotangents
from pytest_msprobe.frameworks.torch import environment, host, sides
from pytest_msprobe.frameworks.torch.capture import arguments
from pytest_msprobe.frameworks.torch.capture.modules import modules_in
from pytest_msprobe.tools.compiled.repro_definitions import CustomOp
from pytest_msprobe.trace.records import Array, numpy_dtype
from pytest_msprobe.trace.slots import gradient_slot, is_gradient_slot, written_slot

Function = Callable[..., Any]
Results = dict[str, Array]  # by slot: out..., after.<input> and grad.<input>


class _Copier:
    """Copies keep their strides and their aliasing. Precise ones are on the CPU in float64."""

    def __init__(self, *, precise: bool, nudge: float, seed: int) -> None:
        self._precise = precise
        self._nudge = nudge
        self._random = np.random.default_rng(seed)
        self._copies: dict[int, Any] = {}
        self._memories: dict[tuple[int, torch.dtype], torch.Tensor] = {}
        self.modules: list[nn.Module] = []
        self.captured: dict[str, torch.Tensor] = {}
        self.differentiate = False

    def argument(self, _: str, value: Any) -> Any:
        return self.moved(value) if arguments.is_simple(value) or callable(value) else copy.deepcopy(value)

    def moved(self, value: Any) -> Any:
        if isinstance(value, torch.Tensor | nn.Module) and id(value) not in self._copies:
            new = self._tensor(value) if isinstance(value, torch.Tensor) else self._module(value)
            self._copies[id(value)] = new
        return self._copies.get(id(value), value)

    def named(self, value: Any) -> Any:
        """What a function takes from around it, which may hold a model or a cache in its turn."""
        if isinstance(value, torch.Tensor) and id(value) not in self._copies:
            self.captured[f"captured{len(self.captured)}"] = self.moved(value)
        if id(value) in self._copies or isinstance(value, nn.Module):
            return self.moved(value)
        self._copies[id(value)] = new = value  # it may hold itself
        if type(value) is dict:
            new = {key: self.named(item) for key, item in value.items()}
        elif type(value) in (list, tuple):
            new = type(value)(map(self.named, value))
        elif isinstance(value, MethodType) or _is_local(value):
            new = with_copies(value, self.named)
        self._copies[id(value)] = new
        return new

    def _changed(self, tensor: torch.Tensor) -> torch.Tensor:
        floating = tensor.is_floating_point() or tensor.is_complex()
        wide = torch.complex128 if tensor.is_complex() else torch.float64
        new = tensor.to("cpu", wide if floating else None, copy=True) if self._precise else tensor.clone()
        if self._nudge and floating and host.is_strided(new):
            factors = 1 + self._nudge * self._random.uniform(-1, 1, tuple(new.shape))
            new = (new * torch.as_tensor(factors).to(new.device)).to(new.dtype)
        return new

    def _tensor(self, old: torch.Tensor) -> torch.Tensor:
        if host.is_ordinary(old) and old.numel() and not (old.is_conj() or old.is_neg()):
            storage = old.untyped_storage()
            if (key := (storage._cdata, old.dtype)) not in self._memories:
                whole = old.detach().as_strided((storage.nbytes() // old.element_size(),), (1,), 0)
                self._memories[key] = self._changed(whole)
            new = self._memories[key].as_strided(old.shape, old.stride(), old.storage_offset()).detach()
        else:
            new = self._changed(old.detach())
        if isinstance(old, nn.Parameter):
            return nn.Parameter(new, old.requires_grad)
        vars(new).update({key: mark for key, mark in vars(old).items() if key.startswith("_dynamo_")})
        return new.requires_grad_(old.requires_grad or (self.differentiate and old.is_floating_point()))

    def _module(self, original: nn.Module) -> nn.Module:
        original = getattr(original, "_orig_mod", original)
        for module in original.modules():
            for value in (*module._parameters.values(), *module._buffers.values(), *vars(module).values()):
                if isinstance(value, torch.Tensor) and not nn.parameter.is_lazy(value):
                    self.moved(value)
                elif isinstance(value, CustomOp):  # deepcopy fails on it
                    self._copies[id(value)] = value
        self.modules.append(sides.copied(original, self._copies, "compiled()"))
        return self.modules[-1]


def _is_local(value: object) -> bool:
    """A function that was defined inside another, and whose variables all have values."""
    if not isinstance(value, FunctionType) or "<locals>" not in value.__qualname__ or vars(value):
        return False
    try:
        return bool([cell.cell_contents for cell in value.__closure__ or ()])
    except ValueError:
        return False


@dataclass
class Instance:
    """Copies, ready for one run."""

    function: Function
    args: list[Any]
    kwargs: dict[str, Any]
    model: object  # its modules, as a check takes them
    backward: bool
    seed: int
    captured: dict[str, torch.Tensor]  # what a function takes from around it
    earlier: Sequence[Mapping[str, Any]] = ()
    drew: bool = False  # whether the run took random numbers
    drew_from_numpy: bool = False  # Dynamo takes those from torch instead

    def _tensors(self, known: Container[str] | None = None) -> dict[str, torch.Tensor]:
        """A plain attribute has to be ``known``: code often keeps one only if it is not being compiled."""
        found = dict(self.captured)
        for path, module in modules_in(self.model):
            for name, value in (module._parameters | module._buffers | vars(module)).items():
                slot = f"{path}.{name}".lstrip(".")
                counts = known is None or slot in known or name not in vars(module)
                if counts and isinstance(value, torch.Tensor) and not nn.parameter.is_lazy(value):
                    found[slot] = value
        given = arguments.tensors_in(nests.by_name(tuple(self.args), self.kwargs), "")
        return found | {f"input{slot}" if slot[0].isdigit() else slot: t for slot, t in given.items()}

    def run(self, compile: Callable[[Function], Function] | None = None) -> Results:
        __tracebackhide__ = True
        inputs = self._tensors()
        weights = {slot: _digest(t) for slot, t in inputs.items() if isinstance(t, nn.Parameter)}
        with _seeded(self.seed):
            before = environment.generator_states()
            numpys = pickle.dumps(np.random.get_state())
            function = compile(self.function) if compile else self.function
            for changed in self.earlier:
                args, kwargs = nests.split(nests.by_name(tuple(self.args), self.kwargs) | dict(changed))
                function(*args, **kwargs)
            result = function(*self.args, **self.kwargs)
            self.drew = not all(map(torch.equal, before, environment.generator_states()))
            self.drew_from_numpy = numpys != pickle.dumps(np.random.get_state())
            found = {s: leaf for s, leaf in nests.leaves(result, "out", objects=3) if _is_numeric(leaf)}
            arrays = _arrays(found)
            roots = {s: t for s, t in found.items() if isinstance(t, torch.Tensor) and t.requires_grad}
            if self.backward and roots:
                torch.autograd.backward(list(roots.values()), list(cotangents(roots).values()))
        inputs = self._tensors(inputs)  # a cache may have been replaced
        for slot, tensor in inputs.items():
            if slot not in weights or _digest(tensor) != weights[slot]:
                arrays |= _arrays({written_slot(slot): tensor})
        leaves = {slot: t for slot, t in reversed(inputs.items()) if t.is_leaf and t.grad is not None}
        return arrays | _arrays({gradient_slot(slot): tensor.grad for slot, tensor in leaves.items()})


@contextmanager
def _seeded(seed: int) -> Iterator[None]:
    """Python and NumPy too: runs that drew other numbers would pass for rounding, and widen the limits."""
    pythons = random.getstate()
    numpys = np.random.get_state()
    try:
        with environment.seeded() as seed_torch:
            seed_torch(seed)
            random.seed(seed)
            np.random.seed(seed % 2**32)
            yield
    finally:
        random.setstate(pythons)
        np.random.set_state(numpys)


def cotangents(roots: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """Numbers that every dtype holds exactly."""
    drawn = Cotangents().draw({slot: tuple(root.shape) for slot, root in roots.items()})
    return {
        slot: torch.as_tensor(array.astype(numpy_dtype("bfloat16")).astype("f4")).to(root.device, root.dtype)
        for (slot, root), array in zip(roots.items(), drawn, strict=True)
    }


def _digest(tensor: torch.Tensor) -> list[int]:
    """A write through ``.data``, or by a stray kernel, does not count as a new version."""
    return [xxhash.xxh3_64_intdigest(array.tobytes()) for array in _arrays({"": tensor}).values()]


def _is_numeric(leaf: object) -> bool:
    return isinstance(leaf, torch.Tensor | bool | int | float)


def _arrays(values: Mapping[str, Any]) -> Results:
    found = {s: host.read(host.unwrapped(v)) if torch.is_tensor(v) else v for s, v in values.items()}
    arrays = {slot: np.array(value, order="C") for slot, value in found.items() if value is not None}
    return {slot: array for slot, array in arrays.items() if array.dtype != object}


@dataclass(frozen=True)
class Program:
    function: Function
    args: Sequence[Any]
    kwargs: Mapping[str, Any]
    backward: bool
    seed: int
    whole: bool = True  # the user's own, and no part of a graph
    earlier: Sequence[Mapping[str, Any]] = ()  # calls to make first, each by the arguments that differ

    def instance(self, *, precise: bool = False, nudge: float = 0.0, draw: int = 0) -> Instance:
        """``nudge`` is a relative error to give every number, in the pattern of ``draw``."""
        copier = _Copier(precise=precise, nudge=nudge, seed=draw)
        function = self.function
        while self.whole and not isinstance(function, nn.Module) and hasattr(function, _COMPILED):
            function = getattr(function, _COMPILED)
        function = with_copies(function, copier.named) if self.whole else function
        learns = any(p.requires_grad for module in copier.modules for p in module.parameters())
        copier.differentiate = self.whole and self.backward and not learns
        args, kwargs = nests.rebuild((list(self.args), dict(self.kwargs)), "", copier.argument)
        model = copier.modules[0] if len(copier.modules) == 1 else copier.modules
        return Instance(
            function, args, kwargs, model, self.backward, self.seed, copier.captured, self.earlier
        )

    def require_gradients(self, results: Results) -> None:
        if self.backward and not any(is_gradient_slot(slot) for slot in results):
            raise MsprobeError(
                "backward=True needs an output that has a gradient. "
                "Check for no_grad, detach and frozen weights."
            )


_COMPILED = "_torchdynamo_orig_callable"
