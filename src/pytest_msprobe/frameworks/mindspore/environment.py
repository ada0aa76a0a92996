"""Generators, determinism, and the facts about a machine that can explain a difference."""

from __future__ import annotations

import os
import random
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import TypeVar

import mindspore as ms
import numpy as np

from pytest_msprobe.frameworks.mindspore import devices
from pytest_msprobe.frameworks.mindspore.private import context, executor, native, seeds, settings

T = TypeVar("T")

_VARIABLES = (
    "MS_JIT",
    "ONEDNN_MAX_CPU_ISA",
    "DNNL_MAX_CPU_ISA",
    "HCCL_DETERMINISTIC",
    "MS_ASCEND_CHECK_OVERFLOW_MODE",
)


class _Thread(threading.local):
    aside = False
    in_order = 0


thread = _Thread()


def _set_generator(seed: int, offset: int) -> None:
    """``manual_seed`` runs a kernel, after which the test could no longer call ``set_device``."""
    generator = ms.default_generator
    for parameter, number in ((generator._seed, seed), (generator._offset, offset)):
        parameter.assign_value(ms.Tensor(number, ms.int64))


def _alone(set_seed: Callable[[int], None], number: int) -> None:
    """MindSpore's seeding functions reseed Python and NumPy too."""
    states = random.getstate(), np.random.get_state()
    set_seed(number)
    random.setstate(states[0])
    np.random.set_state(states[1])


def _seed(number: int) -> None:
    _alone(ms.set_seed, number)
    _set_generator(number, 0)


@contextmanager
def _preserved_generators() -> Iterator[None]:
    generator = ms.default_generator
    kernels = dict(seeds._KERNEL_SEED)
    state = int(generator._seed.asnumpy()), int(generator._offset.asnumpy())
    try:
        yield
    finally:
        _set_generator(*state)
        seeds._KERNEL_SEED.clear()
        seeds._KERNEL_SEED.update(kernels)


@contextmanager
def seeded() -> Iterator[Callable[[int], None]]:
    with _preserved_generators(), ExitStack() as stack:
        stack.callback(setattr, seeds, "_GLOBAL_SEED", seeds._GLOBAL_SEED)
        stack.callback(_alone, ms.dataset.config.set_seed, ms.dataset.config.get_seed())
        yield _seed


@contextmanager
def in_order() -> Iterator[None]:
    """Without its worker threads, an op's autograd node is there at once, and no read sleeps on a queue."""
    executor.sync()
    executor.disable_frontend_and_bprop_pipeline()
    thread.in_order += 1
    try:
        yield
    finally:
        thread.in_order -= 1
        if not thread.in_order:
            executor.enable_frontend_and_bprop_pipeline()


def aside(work: Callable[[], T]) -> T:
    """In the test's own thread, as a test's dispatch modes are part of what it ships. Nothing is compiled."""
    with ExitStack() as stack:
        stack.callback(setattr, thread, "aside", thread.aside)
        thread.aside = True
        stack.enter_context(in_order())
        stack.enter_context(_preserved_generators())
        stack.enter_context(np.errstate(all="ignore"))
        stack.callback(executor.set_enable_grad, executor.enable_grad())
        executor.set_enable_grad(True)
        if context.get_mode() == ms.GRAPH_MODE:
            stack.callback(context.set_mode, ms.GRAPH_MODE)
            context.set_mode(ms.PYNATIVE_MODE)
        stack.enter_context(variable("MS_JIT", "0"))
        return work()


@contextmanager
def variable(name: str, text: str) -> Iterator[None]:
    before = os.environ.get(name)
    os.environ[name] = text
    try:
        yield
    finally:
        os.environ.pop(name, None)
        if before is not None:
            os.environ[name] = before


def make_deterministic() -> None:
    """MindSpore takes this setting once, and keeps it for the rest of the process."""
    if not native.DeviceManagerConf.get_instance().is_deterministic_configured():
        ms.set_deterministic(True)


def describe() -> dict[str, str]:
    """An allow-list: a golden is committed, and must not carry the whole environment."""
    facts = {
        "mindspore": str(ms.__version__),
        "mindspore device": devices.TARGETS[devices.current()],
        "mindspore mode": "graph" if context.get_mode() == ms.GRAPH_MODE else "pynative",
    }
    if devices.current() == "npu":
        facts["npu device"] = str(settings.get_ascend_soc_version())
        facts |= {
            f"npu {op} precision": devices.declared_precision(op) or "float32" for op in ("matmul", "conv")
        }
    return facts | {name: os.environ[name] for name in _VARIABLES if name in os.environ}
