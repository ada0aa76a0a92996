"""Follow the test into its worker threads, which start without torch's modes."""

from __future__ import annotations

import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack
from typing import Any

from pytest_msprobe.frameworks.patches import patched
from pytest_msprobe.frameworks.torch.aside import AsideThread
from pytest_msprobe.frameworks.torch.recorder import Recorder


def follow_threads(
    stack: ExitStack, recorder: Recorder, watching: Callable[[], AbstractContextManager[None]]
) -> None:
    """Each task is a lane, named by the order in which it was handed out, so that timing does not matter."""
    submit, start = ThreadPoolExecutor.submit, threading.Thread.start
    state, owner = recorder.thread, threading.current_thread()

    def in_lane(work: Callable[..., Any]) -> Callable[..., Any]:
        if not recorder.active or (threading.current_thread() is not owner and not state.lane):
            return work
        lane = f"{state.lane}{'.' * bool(state.lane)}task{recorder.builder.count('task', state.lane)}"
        scopes, outer, inside_op = list(state.scopes), state.outer, state.inside_op

        def run(*args: Any, **kwargs: Any) -> Any:
            if not recorder.active:
                return work(*args, **kwargs)
            before = state.lane, state.scopes, state.outer, state.inside_op
            state.lane, state.scopes, state.outer, state.inside_op = lane, scopes, outer, inside_op
            try:
                with watching():
                    return work(*args, **kwargs)
            finally:
                state.lane, state.scopes, state.outer, state.inside_op = before

        return run

    def watched_submit(
        pool: ThreadPoolExecutor, work: Callable[..., Any], /, *args: Any, **kwargs: Any
    ) -> Any:
        return submit(pool, in_lane(work), *args, **kwargs)

    def watched_start(thread: threading.Thread) -> None:
        # A mode cannot be taken off another thread, so threads that may outlive the check get none.
        home = getattr(getattr(thread, "_target", None), "__module__", None) or type(thread).__module__
        if (
            not thread.daemon
            and not isinstance(thread, AsideThread)
            and not home.startswith("concurrent.futures")
        ):
            thread.run = in_lane(thread.run)  # type: ignore[method-assign]
        start(thread)

    stack.enter_context(patched(ThreadPoolExecutor, "submit", watched_submit))
    stack.enter_context(patched(threading.Thread, "start", watched_start))
