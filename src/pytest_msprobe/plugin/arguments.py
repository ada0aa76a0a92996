"""Validate the arguments that a test passes to the fixture."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any

from pytest_msprobe.errors import MsprobeError
from pytest_msprobe.plugin.checks import Checks
from pytest_msprobe.trace import dtypes
from pytest_msprobe.trace.options import Options

if TYPE_CHECKING:
    from pytest_msprobe.frameworks.protocol import Framework, Side

_SIDE_DTYPES = ("float64", "float32", "float16", "bfloat16")


class HideOurFrames:
    """A context manager that strips our frames from an MsprobeError, so the user sees only the message."""

    def __enter__(self) -> None:
        return None

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        __tracebackhide__ = True
        if isinstance(error, MsprobeError):
            raise error.with_traceback(None) from error.__cause__


def require_callable(value: object, rule: str) -> None:
    """Refuse a value that cannot be called. ``rule`` is the start of the message."""
    if not callable(value):
        raise MsprobeError(f"{rule}, not {type(value).__name__}.")


def require_torch(check: str, *subjects: object) -> None:
    """Refuse a check of torch.compile if its subjects are MindSpore's, or torch is not installed."""
    from pytest_msprobe import frameworks
    from pytest_msprobe.frameworks.both import owner_of

    why = f"{check} is for torch.compile. For MindSpore's jit, use golden() or compare()"
    if next(filter(None, map(owner_of, subjects)), None) == "mindspore":
        raise MsprobeError(f"{why}.")
    frameworks.require_framework_named("torch", why)


def parse_op_options(given: dict[str, Any], others: Iterable[str] = ()) -> Options:
    """Parse the options of a check that judges each op on its own, and so cannot select results."""
    for key in ("outputs", "positions"):
        if key in given:
            raise MsprobeError(f"{key}= is for golden(), wrap() and compare(). Leave it out here.")
    return Options.parse(given, others)


def parse_kwargs(kwargs: object) -> dict[str, Any]:
    """Validate ``kwargs=``, and return it as a dict."""
    if kwargs is not None and not isinstance(kwargs, Mapping):
        raise MsprobeError(f"kwargs takes a dict of keyword arguments, not {type(kwargs).__name__}.")
    return dict(kwargs or {})


def parse_side(checks: Checks, key: str, given: object, default_device: str, framework: Framework) -> Side:
    """Parse one side of a comparison, which the option ``key`` gives as a device, a dtype or both."""
    __tracebackhide__ = True
    from pytest_msprobe.frameworks.protocol import Side

    parts = list(given) if isinstance(given, tuple | list) else [given]
    dtype_names = [name for name in map(dtypes.canonical_dtype, parts) if name in dtypes.NAMES]
    devices = [str(part) for part in parts if dtypes.canonical_dtype(part) not in dtypes.NAMES]
    if not parts or len(dtype_names) > 1 or len(devices) > 1 or not set(dtype_names) <= set(_SIDE_DTYPES):
        raise MsprobeError(
            f"{key}= takes a device, a floating-point dtype or both, "
            f"as in ('npu', 'bfloat16'), not {given!r}."
        )
    found = Side(devices[0] if devices else default_device, dtype_names[0] if dtype_names else None)
    checks.require_device(found.device, framework)
    return found
