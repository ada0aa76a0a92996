"""A recorder that keeps time, and the kernels that torch.profiler has seen meanwhile."""

from __future__ import annotations

import gc
import warnings
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any, TypeVar

import torch
import torch.autograd.profiler_legacy
from torch.profiler import ProfilerAction, ProfilerActivity

from pytest_msprobe.frameworks import mspti
from pytest_msprobe.frameworks.patches import patched
from pytest_msprobe.frameworks.torch import npu, private
from pytest_msprobe.frameworks.torch.capture.recorder import Call, Recorder
from pytest_msprobe.trace.records import Op
from pytest_msprobe.trace.stopwatch import Activity, Stopwatch

T = TypeVar("T")

_HOST = private.probe("torch.autograd:DeviceType.CPU")
_COLLECTIVES = ("gloo:", "nccl", "hccl", "mpi:", "xccl:")
_COPIES = ("aten::copy_", "Memcpy")
_WRAPPERS = ("Python", "autograd::engine")
_STARTS = (
    (torch.autograd.profiler, "_prepare_profiler"),
    (torch.autograd.profiler, "_enable_profiler"),
    (torch.autograd.profiler_legacy, "_enable_profiler_legacy"),
)
_TAKEN = "the test has a profiler of its own, and while that runs, times are the host's alone"


class TimedRecorder(Recorder):
    """All our work passes through ``quietly``, so what lies between two calls of it is the model's."""

    stopwatch: Stopwatch
    pending: Collection[Any] = ()  # the calls whose backward is running

    def quietly(self, work: Callable[..., T], *args: Any) -> T | None:
        if not self.active or self.stopwatch.busy:
            return super().quietly(work, *args)
        with self.stopwatch:
            return super().quietly(self._charge_and, work, args)

    def _charge_and(self, work: Callable[..., T], args: Sequence[Any]) -> T:
        thread = self.thread
        if thread.running is not None:
            self.stopwatch.charge(thread.running, whole=thread.users_own)
            thread.running = thread.running if thread.inside_op else None
        elif not self.pending:
            self.stopwatch.forget()
        elif private.graph_task() >= 0:
            self.stopwatch.hold(list(self.pending)[-1].op)
        return work(*args)

    def begin(self, *args: Any, **kwargs: Any) -> Call:
        call = super().begin(*args, **kwargs)
        if call.watched and self.options.phase in (None, call.op.phase):
            self.thread.running = call.op
            self.thread.users_own = not call.function.native
        return call

    def emit(self, op: Op, *args: Any, **kwargs: Any) -> int:
        if op.kind == "op" and op.phase == "backward" and not op.kernel:
            self.stopwatch.release(op)
        return super().emit(op, *args, **kwargs)


@contextmanager
def profiling(stopwatch: Stopwatch, *, distributed: bool) -> Iterator[None]:
    with ExitStack() as stack:
        stack.enter_context(stopwatch.profiling("torch.profiler", _profiler(stopwatch, distributed)))
        if npu.loaded():
            stack.enter_context(mspti.monitoring(stopwatch, npu.wait))
        yield


@contextmanager
def _profiler(stopwatch: Stopwatch, ranges: bool) -> Iterator[None]:
    """A second profiler would end the first without a word, so ours gives way to the test's."""
    if _is_taken():
        stopwatch.notes[_TAKEN] = ""
        yield
        return
    cuda = [ProfilerActivity.CUDA] * torch.cuda.is_initialized()
    profiler = torch.profiler.profile(activities=[ProfilerActivity.CPU, *cuda])

    def stop() -> None:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            profiler.stop()
        stopwatch.activities += activities(profiler.profiler.kineto_results.events())  # type: ignore[union-attr]

    def give_way(start: Callable[..., T], *args: Any, **kwargs: Any) -> T:
        stopwatch.notes[_TAKEN] = ""
        try:
            with stopwatch:
                stack.close()
        except Exception as error:
            stopwatch.failed("torch.profiler", error)
        return start(*args, **kwargs)

    with ExitStack() as stack:
        with warnings.catch_warnings(), nullcontext() if ranges else _without_ranges():
            warnings.simplefilter("ignore")
            profiler.start()
        stack.callback(stop)
        for owner, name in _STARTS:
            stack.enter_context(patched(owner, name, partial(give_way, getattr(owner, name))))
        yield


def _is_taken() -> bool:
    """Only the heap shows a profiler that is warming up. It would crash the process if ours ran meanwhile."""
    kind = torch.profiler.profile
    return private.probe("torch.autograd:_profiler_enabled")() or any(
        getattr(other, "current_action", None) is ProfilerAction.WARMUP and not _has_ended(other)
        for other in gc.get_referrers(kind, *kind.__subclasses__())
        if issubclass(type(other), kind)
    )


def _has_ended(profiler: Any) -> bool:
    """Stopping leaves the action as it was. With ``acc_events``, the results may be an earlier cycle's."""
    results = getattr(profiler.profiler, "kineto_results", None)
    return results is not None and not getattr(profiler, "acc_events", False)


def _without_ranges() -> AbstractContextManager[None]:
    """A ``record_function`` that outlasts our profiler would write to its freed records.

    Only collectives need such ranges.
    """
    scope = private.probe("torch._C._profiler:RecordScope")
    enable = private.probe("torch.autograd.profiler:_enable_profiler")
    scopes = {scope.FUNCTION, scope.BACKWARD_FUNCTION}
    return patched(torch.autograd.profiler, "_enable_profiler", lambda *given: enable(*given[:2], scopes))


def activities(events: Sequence[Any]) -> Iterable[Activity]:
    """A device's kernel is linked to the op that launched it, or else shares an id with the driver's call."""
    host = [event for event in events if event.device_type() == _HOST]
    ops = {event.correlation_id(): event for event in host if not _is_driver_call(event)}
    calls = {event.correlation_id(): event for event in host if _is_driver_call(event)}
    for event in events:
        name = event.name()
        start = event.start_ns()
        kind = (
            "collective"
            if name.startswith(_COLLECTIVES)
            else "copy"
            if name.startswith(_COPIES)
            else "kernel"
        )
        seen = Activity(name, kind, start, start + max(event.duration_ns(), 0))
        if event.device_type() == _HOST:
            ranges = name.startswith(_WRAPPERS) or (event.is_user_annotation() and kind != "collective")
            if not ranges and not _is_driver_call(event):
                yield seen._replace(thread=event.device_resource_id())
        elif not event.is_user_annotation():
            op = ops.get(event.linked_correlation_id())
            launch = calls.get(event.correlation_id()) or op or event
            stream = f"cuda:{event.device_index()} stream {event.device_resource_id()}"
            yield seen._replace(
                thread=op and op.device_resource_id(), stream=stream, launched=launch.start_ns()
            )


def _is_driver_call(event: Any) -> bool:
    name = event.name()
    return bool(event.linked_correlation_id() or not event.correlation_id() or _is_cuda_api(name))


def _is_cuda_api(name: str) -> bool:
    return name.startswith("cu") and name.removeprefix("cuda").removeprefix("cu")[:1].isupper()
