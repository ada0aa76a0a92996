"""Tell a check whether an op that was redone by its own code is verified by that, and where values go."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch

from pytest_msprobe.frameworks import nests
from pytest_msprobe.frameworks.inspection import NARROW, OPAQUE, inspection_of
from pytest_msprobe.frameworks.protocol import Call
from pytest_msprobe.frameworks.torch import arguments, catalog, execute, host, private
from pytest_msprobe.frameworks.torch.recorder import Recorder
from pytest_msprobe.frameworks.torch.replay import Replay
from pytest_msprobe.frameworks.torch.snapshot import Snapshot, freeze
from pytest_msprobe.trace.fingerprint import digest_bytes

# They hand a tensor's elements to Python, and are not recorded.
_PYTHON_READS = frozenset(
    """item tolist numpy array dlpack bool_ float_ int_ index_ complex_ contains is_nonzero equal allclose
    data_ptr const_data_ptr untyped_storage storage deepcopy reduce_ex _local_scalar_dense""".split()  # noqa: SIM905
)
_RAW = "it writes memory by other means than torch's ops, and has no reference"


class Inspector:
    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        inspection = inspection_of(recorder.sink)
        self._unverified = inspection.unverified if inspection else None
        if inspection is not None:
            inspection.why_unproven = why_unproven
            options = recorder.options
            if not options.filtered and options.summaries != "device":  # else not all uses are seen in time
                inspection.unverified.alive = recorder.values.alive

    def note_unrecorded(self, name: str, args: tuple[Any, ...]) -> None:
        """Call it for each torch function that is no op."""
        if self._unverified is not None and self._unverified.is_following and name in _PYTHON_READS:
            self._recorder.quietly(self._note_read, args)

    def _note_read(self, args: tuple[Any, ...]) -> None:
        assert self._unverified is not None
        for tensor in arguments.tensors_in(args, "").values():
            self._unverified.note_python_read(self._recorder.values.last_value(tensor))


def why_unproven(call: Call) -> str:
    """A function written in torch's ops is the user's program, and its rerun verifies those ops."""
    if not isinstance(call, Replay):
        return OPAQUE
    snapshot = call.snapshot
    if snapshot.function.native:
        return NARROW
    if snapshot.function.raw or isinstance(snapshot.func, private.OpOverload | private.OpPacket):
        return OPAQUE
    return _Survey().run(snapshot)


class _Survey(private.DispatchMode):  # type: ignore[misc]
    """Runs a function once more, to see whether torch's own kernels compute all that it computes."""

    supports_higher_order_operators = True

    def __init__(self) -> None:
        super().__init__()
        self._left: dict[int, tuple[torch.UntypedStorage, str]] = {}  # each storage as a kernel left it
        self._problem = ""

    def run(self, snapshot: Snapshot) -> str:
        tensors = execute.laid_out(*freeze(snapshot), {}, execute.AS_IT_WAS)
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
        function, named = catalog.describe(func, True), nests.by_name(args, kwargs)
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


def _ordinary(nest: object) -> list[torch.Tensor]:
    tensors = arguments.tensors_in(nest, "").values()
    return [t for t in tensors if host.is_ordinary(t) and not t.is_meta and not t._is_zerotensor()]


def _bytes_of(tensor: torch.Tensor) -> torch.Tensor:
    return torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(tensor.untyped_storage())


def _digest(tensor: torch.Tensor) -> str:
    return digest_bytes(np.asarray(host.read(_bytes_of(tensor))).data, b"")
