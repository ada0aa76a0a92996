"""Record the ops of a test's worker threads, which start without torch's modes.

Each piece of work is a lane: a sequence of ops that is numbered on its own. A lane is named by the order in
which its work was handed out, so the names in a trace do not depend on timing.
"""

from __future__ import annotations

import itertools
import queue
import sys
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from multiprocessing.pool import ThreadPool
from types import FrameType
from typing import Any

from pytest_msprobe.frameworks.patches import patched
from pytest_msprobe.frameworks.torch.capture import modes
from pytest_msprobe.frameworks.torch.capture.op_recorder import OpRecorder
from pytest_msprobe.frameworks.torch.capture.router import Router
from pytest_msprobe.frameworks.torch.unwatched import UnwatchedThread
from pytest_msprobe.trace.source import is_library

Work = Callable[..., Any]

_POOL_MAPS = ("map", "map_async", "imap", "imap_unordered", "starmap", "starmap_async")
# Daemon threads of these packages get no lane. They either serve pools, whose tasks get a lane each, or
# prefetch data in an order that depends on timing.
_SERVICE_PACKAGES = ("concurrent", "multiprocessing", "torch")


class ThreadLanes:
    """Patches threads, pools and queues so that each piece of work is recorded in a lane of its own."""

    def __init__(self, recorder: OpRecorder, router: Router) -> None:
        self._recorder = recorder
        self._router = router
        self._state = recorder.thread
        self._owner = threading.current_thread()
        # For each queue: its number, and a counter of the jobs taken from it.
        self._queues = weakref.WeakKeyDictionary[queue.Queue[Any], tuple[int, Iterator[int]]]()
        self._lane_numbers: dict[tuple[str, str], Iterator[int]] = {}
        self._queue_numbers = itertools.count()
        # A golden in an old format has the work of daemons, pools and queues in the main lane.
        self._follows_all = not recorder.builder.has_old_golden

    def follow(self, stack: ExitStack) -> None:
        """Install the patches, which ``stack`` undoes when it closes."""
        submit = ThreadPoolExecutor.submit
        start = threading.Thread.start

        def watched_submit(pool: ThreadPoolExecutor, work: Work, /, *args: Any, **kwargs: Any) -> Any:
            if lane := self._new_lane("task"):
                work = self._in_lane(work, lane)
            return submit(pool, work, *args, **kwargs)

        def watched_start(thread: threading.Thread) -> None:
            if lane := self._lane_of(thread):
                thread.run = self._in_lane(thread.run, lane, may_outlive=True)  # type: ignore[method-assign]
            start(thread)

        stack.enter_context(patched(ThreadPoolExecutor, "submit", watched_submit))
        stack.enter_context(patched(threading.Thread, "start", watched_start))
        if self._follows_all:
            stack.enter_context(patched(ThreadPool, "apply_async", self._wrap_apply(ThreadPool.apply_async)))
            for name in _POOL_MAPS:
                mapping = self._wrap_map(getattr(ThreadPool, name), starred=name.startswith("star"))
                stack.enter_context(patched(ThreadPool, name, mapping))
            for kind in (queue.Queue, queue.LifoQueue, queue.PriorityQueue):
                stack.enter_context(patched(kind, "_get", self._wrap_get(kind._get)))

    def _new_lane(self, kind: str) -> str | None:
        """Name the next lane of this kind, or return None if the current thread is not being recorded."""
        parent = self._state.lane
        if not self._recorder.active or (threading.current_thread() is not self._owner and not parent):
            return None
        if kind == "task":  # these are numbered anew in each step
            number = self._recorder.builder.count(kind, parent)
        else:
            number = next(self._lane_numbers.setdefault((kind, parent), itertools.count()))
        lane = f"{kind}{number}"
        return f"{parent}.{lane}" if parent else lane

    def _lane_of(self, thread: threading.Thread) -> str | None:
        """Name the lane of a thread that is about to start, or return None if it gets none."""
        module_name = getattr(getattr(thread, "_target", None), "__module__", None) or type(thread).__module__
        package = module_name.partition(".")[0]
        if isinstance(thread, UnwatchedThread) or package == "concurrent":
            return None
        if not thread.daemon:
            return self._new_lane("task")
        if not self._follows_all or package in _SERVICE_PACKAGES or package == "pytest_msprobe":
            return None
        # A library may start its daemon only once in a process, which must not renumber the test's own.
        file = getattr(sys.modules.get(module_name), "__file__", None) or ""
        if is_library(file) and package != "threading":
            return self._new_lane(package)
        return self._new_lane("daemon")

    def _in_lane(self, work: Work, lane: str, *, may_outlive: bool = False) -> Work:
        """Wrap ``work`` so that it runs in this lane, inside the module calls that are running now.

        ``may_outlive`` says that the work may still be running when the check ends.
        """
        state = self._state
        scopes = list(state.scopes)
        outer = state.outer
        inside_op = state.inside_op

        def run_work_in_lane(*args: Any, **kwargs: Any) -> Any:
            """Set this thread's lane and scopes, turn the modes on, and do the work."""
            if not self._recorder.active:
                return work(*args, **kwargs)
            before = state.lane, state.scopes, state.outer, state.inside_op
            state.lane = lane
            state.scopes = list(scopes)
            state.outer = outer
            state.inside_op = inside_op
            try:
                with self._watch_until_closed() if may_outlive else self._router.watching():
                    return work(*args, **kwargs)
            finally:
                state.lane, state.scopes, state.outer, state.inside_op = before

        return run_work_in_lane

    def _watch_until_closed(self) -> ExitStack:
        """Turn the modes on in this thread until the check is over.

        Only a thread itself can remove its modes, so a profile function waits for a safe moment to do that.
        """
        stack = ExitStack()
        recorder = self._recorder

        def on_event(frame: FrameType, event: str, argument: object) -> None:
            if not recorder.open and _may_leave_modes(frame) and self._router.is_watching():
                stack.close()

        stack.enter_context(self._router.watching_in_lasting_thread())
        if sys.getprofile() is None:
            stack.callback(sys.setprofile, None)
            sys.setprofile(on_event)
        return stack

    def _wrap_apply(self, apply: Work) -> Work:
        """Wrap ``ThreadPool.apply_async`` so that each task gets a lane."""

        def watched(pool: ThreadPool, func: Work, *args: Any, **kwargs: Any) -> Any:
            if lane := self._new_lane("pool"):
                func = self._in_lane(func, lane)
            return apply(pool, func, *args, **kwargs)

        return watched

    def _wrap_map(self, method: Work, *, starred: bool) -> Work:
        """Wrap a map method of ``ThreadPool`` so that each item gets a lane.

        ``starred`` says that the method unpacks each item into arguments, as ``starmap`` does.
        """

        def watched(pool: ThreadPool, func: Work, iterable: Iterable[Any], *args: Any, **kwargs: Any) -> Any:
            """Number the items, so that a worker can tell the lane of each."""
            lane = self._new_lane("pool")
            if lane is None:
                return method(pool, func, iterable, *args, **kwargs)

            def run_item(number: int, item: Any) -> Any:
                if self._state.lane:
                    self._state.lane = f"{lane}.{number}"
                return func(*item) if starred else func(item)

            run = self._in_lane(run_item, lane)
            numbered = enumerate(iterable)
            if starred:
                return method(pool, run, numbered, *args, **kwargs)
            return method(pool, lambda pair: run(*pair), numbered, *args, **kwargs)

        return watched

    def _wrap_get(self, take: Work) -> Work:
        """Wrap a queue's ``_get`` so that each job that the user's code takes begins a lane.

        A queue calls ``_get`` under its lock, even for a worker that began to wait before the check.
        """

        def watched(jobs: queue.Queue[Any]) -> Any:
            if self._recorder.active and threading.current_thread() is not self._owner:
                caller: FrameType | None = sys._getframe(1)
                while caller is not None and caller.f_globals.get("__name__") in ("queue", __name__):
                    caller = caller.f_back
                if caller is not None and not is_library(caller.f_code.co_filename):
                    self._begin_job(jobs)
            return take(jobs)

        return watched

    def _begin_job(self, jobs: queue.Queue[Any]) -> None:
        """Move this thread to the lane of the queue's next job, whichever worker it is."""
        if jobs not in self._queues:
            self._queues[jobs] = next(self._queue_numbers), itertools.count()
        number, counter = self._queues[jobs]
        if not self._state.lane and not self._router.is_watching():
            if self._state.scopes or self._state.inside_op:
                return
            self._watch_until_closed()
        self._state.lane = f"queue{number}.job{next(counter)}"


def _may_leave_modes(frame: FrameType) -> bool:
    """Whether the modes can be removed now: not inside one, nor while torch decides to call one."""
    if frame.f_globals.get("__name__", "").partition(".")[0] in ("torch", "pytest_msprobe", "contextlib"):
        return False
    outer: FrameType | None = frame
    while outer is not None and outer.f_globals is not vars(modes):
        outer = outer.f_back
    return outer is None
