"""Find the plain tensors that hold the numbers of a wrapper subclass, such as a quantized weight."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

import torch

from pytest_msprobe.frameworks import nests
from pytest_msprobe.frameworks.torch import private
from pytest_msprobe.frameworks.torch.unwatched import run_unwatched

# What an uninitialised wrapper is filled with. The float is as low as a mask, and masks are measured apart
# from the other elements.
_FLOAT_FILL = -23456.0
_OTHER_FILL = 91


def is_wrapper(tensor: torch.Tensor) -> bool:
    """Whether the tensor is of a subclass that runs its ops itself, in ``__torch_dispatch__``."""
    return type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__


def overrides_functions(tensor: torch.Tensor) -> bool:
    """Whether the tensor's class has a ``__torch_function__`` of its own."""
    method = type(tensor).__torch_function__
    stock = (vars(torch.Tensor)["__torch_function__"].__func__, private.no_torch_function)
    return getattr(method, "__func__", method) not in stock


def is_placeholder(tensor: torch.Tensor) -> bool:
    """Whether the tensor is a meta or a fake one, which has a shape and by design no values."""
    return tensor.is_meta or isinstance(tensor, private.FakeTensor)


def inner_tensors(wrapper: Any) -> list[torch.Tensor]:
    """Return the tensors that a wrapper declares, or else those among its attributes."""
    if hasattr(wrapper, "__tensor_flatten__"):
        found = [getattr(wrapper, name) for name in wrapper.__tensor_flatten__()[0]]
    else:
        found = [leaf for _, leaf in nests.leaves(vars(wrapper), "")]
    return [part for part in found if isinstance(part, torch.Tensor) and part is not wrapper]


def holds_tensors(tensor: torch.Tensor) -> bool:
    """Whether it is a wrapper around other tensors, as opposed to memory that only its class can reach."""
    return is_wrapper(tensor) and not is_placeholder(tensor) and bool(inner_tensors(tensor))


def innermost_tensors(tensor: torch.Tensor) -> Iterator[torch.Tensor]:
    """Yield the tensors at the bottom of a wrapper, or the tensor itself if there is nothing beneath it."""
    parts = inner_tensors(tensor) if is_wrapper(tensor) else []
    if not parts:
        yield tensor
    for part in parts:
        yield from innermost_tensors(part)


def memory_of(tensor: torch.Tensor) -> int:
    """Return a number that identifies the tensor's storage, and so is shared by its views."""
    if is_wrapper(tensor) or tensor.layout is not torch.strided:
        return id(tensor)
    return int(private.storage_id(tensor.untyped_storage()))


class _ReadTracker(private.DispatchMode):  # type: ignore[misc]
    """A dispatch mode that notes which storages are passed to kernels."""

    def __init__(self) -> None:
        super().__init__()
        self.memories: set[int] = set()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        tensors = [leaf for _, leaf in nests.leaves([args, kwargs], "") if isinstance(leaf, torch.Tensor)]
        self.memories.update(map(memory_of, tensors))
        if any(map(is_wrapper, tensors)):
            return NotImplemented  # The wrapper's class then runs the op, with this mode still on.
        return func(*args, **kwargs or {})


def _try_own_dequantize(wrapper: torch.Tensor) -> torch.Tensor | None:
    """Return the result of the class's own ``dequantize``, or None if it has none."""
    if type(wrapper).dequantize is torch.Tensor.dequantize:
        return None
    return wrapper.dequantize().to(wrapper.dtype)


def _copied_into_plain(wrapper: torch.Tensor) -> torch.Tensor | None:
    """Copy a wrapper into a plain tensor, or return None if its class leaves that tensor as it was.

    Two tensors with different fills are tried, so that a wrapper full of one of the fills is not mistaken for
    that.
    """
    copies = [torch.full(wrapper.shape, fill, dtype=wrapper.dtype, device="cpu") for fill in (0, 1)]
    for copy in copies:
        copy.copy_(wrapper)
    return None if bool((copies[0] == 0).all() and (copies[1] == 1).all()) else copies[0]


# The ways to turn a wrapper into a plain tensor, in the order in which they are tried.
_CONVERSIONS: tuple[Callable[[torch.Tensor], torch.Tensor | None], ...] = (
    _try_own_dequantize,
    lambda wrapper: wrapper.cpu(),
    lambda wrapper: wrapper.to("cpu", copy=True),
    _copied_into_plain,
    lambda wrapper: torch.tensor(wrapper.tolist(), dtype=wrapper.dtype, device="cpu"),
)


def _convert_to_plain(wrapper: torch.Tensor) -> tuple[torch.Tensor | None, list[torch.Tensor]]:
    """Return a wrapper as a plain tensor, if it can be, and the inner tensors that this did not read."""
    inner = [part for part in inner_tensors(wrapper) if part.numel()]
    for convert in _CONVERSIONS:
        try:
            with torch.no_grad(), _ReadTracker() as reads:
                plain = convert(wrapper)
        except Exception:  # A class may refuse an op with any error.
            continue
        if plain is None or is_wrapper(plain) or (plain.shape, plain.dtype) != (wrapper.shape, wrapper.dtype):
            continue
        used = reads.memories | {memory_of(plain)}
        return plain, [part for part in inner if memory_of(part) not in used]
    return None, inner


def parts_of(wrapper: torch.Tensor) -> list[torch.Tensor]:
    """Return all the tensors that a wrapper holds, or none if it cannot be read.

    That is its plain form, followed by the inner tensors that this leaves out, such as a scale for
    activations. With no plain form, it is all its inner tensors.
    """
    # In the recorder's thread, the class's own methods are turned off.
    plain, rest = run_unwatched(lambda: _convert_to_plain(wrapper))
    if plain is None:
        return rest
    if hasattr(wrapper, "__tensor_flatten__"):
        return [plain, *rest]
    return [plain]  # Inner tensors that the class does not declare may be only caches.


def plain_form(wrapper: torch.Tensor) -> torch.Tensor | None:
    """Return a tensor that can stand for the wrapper in any op, or None if it holds more, as a mask."""
    if len(inner_tensors(wrapper)) > 1 and type(wrapper).dequantize is torch.Tensor.dequantize:
        return None
    plain, rest = run_unwatched(lambda: _convert_to_plain(wrapper))
    return None if rest else plain


def fill_uninitialised(wrapper: torch.Tensor) -> None:
    """Fill a wrapper that ``empty`` has made with one number, so that its junk is not recorded."""

    def fill_with_constant() -> None:
        with suppress(Exception), torch.inference_mode(wrapper.is_inference()), torch.no_grad():
            wrapper.fill_(
                _FLOAT_FILL if wrapper.is_floating_point() and wrapper.element_size() > 1 else _OTHER_FILL
            )

    run_unwatched(fill_with_constant)
