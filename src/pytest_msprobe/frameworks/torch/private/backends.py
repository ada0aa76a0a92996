"""The private names of torch's kernel libraries and profiler, and of torch_npu."""

import importlib
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from types import ModuleType
from typing import Any

import torch

from pytest_msprobe.frameworks.patches import patched
from pytest_msprobe.frameworks.torch.private.lookup import probe

# Whether oneDNN, and cuDNN, are switched on.
mkldnn_enabled: Callable[[], bool] = probe("torch:_C._get_mkldnn_enabled")
cudnn_enabled: Callable[[], bool] = probe("torch:_C._get_cudnn_enabled")


@contextmanager
def without_mkldnn() -> Iterator[None]:
    """Turn oneDNN off within the block. ``torch.backends.mkldnn.flags`` would set other switches too."""
    was = mkldnn_enabled()
    switch = probe("torch:_C._set_mkldnn_enabled")
    switch(False)
    try:
        yield
    finally:
        switch(was)


def extension_device_type() -> str:
    """Return the name that an extension has given to torch's spare device type, such as ``npu``."""
    return torch._C._get_privateuse1_backend_name()


def npu_option(torch_npu: Any, name: str) -> bytes | None:
    """Return one of torch_npu's options, or None if it is unset or this release cannot tell."""
    read = getattr(torch_npu._C, "_npu_getOption", None)
    return read(name) if read else None


def is_profiler_enabled() -> bool:
    """Whether a profiler is recording. One that is only warming up does not count."""
    return bool(probe("torch.autograd:_profiler_enabled")())


def profiler_host_type() -> Any:
    """Return the ``device_type`` of the profiler's events that ran on the host."""
    return probe("torch.autograd:DeviceType.CPU")


def profiler_starts() -> list[tuple[ModuleType, str]]:
    """List the functions that prepare or start a profiler, each as its module and its name there."""
    legacy = importlib.import_module("torch.autograd.profiler_legacy")
    return [
        (torch.autograd.profiler, "_prepare_profiler"),
        (torch.autograd.profiler, "_enable_profiler"),
        (legacy, "_enable_profiler_legacy"),
    ]


def without_profiler_ranges() -> AbstractContextManager[None]:
    """Have the profiler that starts in this block leave out ``record_function`` ranges."""
    scope = probe("torch._C._profiler:RecordScope")
    enable = probe("torch.autograd.profiler:_enable_profiler")
    scopes = {scope.FUNCTION, scope.BACKWARD_FUNCTION}
    return patched(torch.autograd.profiler, "_enable_profiler", lambda *given: enable(*given[:2], scopes))
