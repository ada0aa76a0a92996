"""Do our own torch work without the test noticing."""

import threading
import warnings
from collections.abc import Callable
from typing import Any, TypeVar

import torch

from pytest_msprobe.frameworks.torch.environment import preserved_generators

T = TypeVar("T")


class AsideThread(threading.Thread):
    """Recorders leave threads of this class alone."""


def aside(work: Callable[[], T]) -> T:
    """Modes, autocast, grad mode and transforms all belong to a thread, and a new one has none."""
    outcome: dict[str, Any] = {}

    def run() -> None:
        try:
            # The device's own autograd thread may be the one that is waiting for us.
            with (
                torch.autograd.set_multithreading_enabled(False),
                preserved_generators(),
                warnings.catch_warnings(),
            ):
                warnings.simplefilter("ignore")
                outcome["result"] = work()
        except BaseException as error:
            outcome["error"] = error

    thread = AsideThread(target=run, name="pytest-msprobe")
    thread.start()
    thread.join()
    if "error" in outcome:
        raise outcome.pop("error")
    result: T = outcome["result"]
    return result
