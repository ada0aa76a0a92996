"""Run a user's op once more, to see whether torch's own kernels do all its work."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from pytest_msprobe.frameworks import nests
from pytest_msprobe.frameworks.torch import catalog, host, private
from pytest_msprobe.frameworks.torch.capture import arguments
from pytest_msprobe.frameworks.torch.replay import execute
from pytest_msprobe.frameworks.torch.replay.snapshot import Frozen, Snapshot
from pytest_msprobe.trace.fingerprint import digest_bytes

_RAW = "it writes memory by other means than torch's ops, and has no reference"


class Survey(private.DispatchMode):  # type: ignore[misc]
    """Runs a function once more, to see whether torch's own kernels compute all that it computes."""

    supports_higher_order_operators = True

    def __init__(self) -> None:
        super().__init__()
        self._left: dict[int, tuple[torch.UntypedStorage, str]] = {}  # each storage as a kernel left it
        self._problem = ""

    def run(self, snapshot: Snapshot, frozen: Frozen) -> str:
        tensors = execute.laid_out(*frozen, {}, execute.AS_IT_WAS)
        self._remember(tensors)
        try:
            with self:
                results = execute.run(snapshot, tensors, execute.AS_IT_WAS)
        except Exception as error:
            return self._problem or f"it raised {type(error).__name__} when it was run again"
        self._compare(results)
        return self._problem

    def __torch_dispatch__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        function = catalog.describe(func, True)
        named = nests.by_name(args, kwargs)
        if not (function.native or function.ignored or isinstance(func, private.HigherOrderOp)):
            self._problem = self._problem or f"it calls {function.name}, which cannot vouch for itself"
        if self._problem:
            return func(*args, **kwargs)
        self._compare(named)
        result = func(*args, **kwargs)
        if function.blank and host.is_ordinary(result) and not result.is_meta:
            _bytes_of(result).fill_(0x5A)  # or it may hold the very result of an earlier call
        self._remember([named, result])
        return result

    def _remember(self, nest: object) -> None:
        for tensor in _ordinary(nest):
            storage = tensor.untyped_storage()
            self._left[storage._cdata] = storage, _digest(tensor)

    def _compare(self, nest: object) -> None:
        for tensor in _ordinary(nest):
            known = self._left.get(tensor.untyped_storage()._cdata)
            if known is not None and known[1] != _digest(tensor):
                self._problem = self._problem or _RAW


class _InsideCustomOps(Survey):
    """Goes into the kernels of custom ops, where no recorder sees."""

    def __init__(self, *, only_in_python: bool) -> None:
        super().__init__()
        self._only_in_python = only_in_python
        self._asked = False

    @property
    def found_addresses(self) -> bool:
        return self._asked or (self._problem == _RAW and not self._only_in_python)

    def _note_address(self) -> None:
        self._asked = True

    def __torch_dispatch__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if not catalog.is_extension(func):
            return super().__torch_dispatch__(func, types, args, kwargs)
        with self:
            return _run_kernel(func, args, kwargs or {}, self._note_address)


def takes_addresses(snapshot: Snapshot, frozen: Frozen, *, only_in_python: bool) -> bool:
    """Run a call as it was, to see whether a custom op in it asks for addresses or writes through them."""
    if only_in_python and not (is_python_op(snapshot.func) or snapshot.function.partly_unseen):
        return False
    survey = _InsideCustomOps(only_in_python=only_in_python)
    survey.run(snapshot, frozen)
    return survey.found_addresses


def is_python_op(func: Any) -> bool:
    """Whether it was made by ``torch.library.custom_op``."""
    name = getattr(getattr(func, "overloadpacket", func), "_qualified_op_name", "")
    return name in private.probe("torch._library.custom_ops:OPDEFS", {})


def refusing_addresses(func: Any, /, *args: Any, **kwargs: Any) -> Any:
    """From within a kernel mode, run a custom op on tensors that are not its original ones."""

    def refuse() -> None:
        raise NotImplementedError("a kernel that takes addresses expects the original tensors")

    return _run_kernel(func, args, kwargs, refuse)


def _run_kernel(
    func: Any, args: tuple[Any, ...], kwargs: dict[str, Any], on_address: Callable[[], None]
) -> Any:
    """Call the kernel of a custom op directly, so that the modes that are on stay on inside it."""
    devices = (tensor.device.type for tensor in arguments.tensors_in([args, kwargs], "").values())
    device = next((device for device in devices if device != "cpu"), "cpu")
    keys = torch.DispatchKeySet(getattr(torch.DispatchKey, torch._C._dispatch_key_for_device(device)))
    with torch._C._EnableTorchFunction(), _Addresses(on_address):
        return func.redispatch(keys, *args, **kwargs)


class _Addresses(torch.overrides.TorchFunctionMode):
    def __init__(self, on_address: Callable[[], None]) -> None:
        super().__init__()
        self._on_address = on_address

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if getattr(func, "__name__", "") in ("data_ptr", "const_data_ptr") and _is_called_by_kernel():
            self._on_address()
        return func(*args, **(kwargs or {}))


def _is_called_by_kernel() -> bool:
    """torch and this package ask for addresses too, to compare or to read them."""
    home = sys._getframe(2).f_globals.get("__name__", "")
    return not home.startswith(("torch.", "pytest_msprobe."))


def _ordinary(nest: object) -> list[torch.Tensor]:
    tensors = arguments.tensors_in(nest, "").values()
    return [t for t in tensors if host.is_ordinary(t) and not t.is_meta and not t._is_zerotensor()]


def _bytes_of(tensor: torch.Tensor) -> torch.Tensor:
    return torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(tensor.untyped_storage())


def _digest(tensor: torch.Tensor) -> str:
    return digest_bytes(np.asarray(host.read(_bytes_of(tensor))).data, b"")
