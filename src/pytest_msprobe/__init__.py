"""A pytest plugin that judges every op of a model and names the one at fault."""

from typing import TYPE_CHECKING

from pytest_msprobe.errors import MsprobeError, NumericalMismatch

if TYPE_CHECKING:
    from pytest_msprobe.tools.debugger import PrecisionDebugger, record, seed_all

__all__ = ["MsprobeError", "NumericalMismatch", "PrecisionDebugger", "record", "seed_all"]


def __getattr__(name: str) -> object:
    """This module loads in every pytest run, and most have no use for a recorder of their own."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from pytest_msprobe.tools import debugger

    return getattr(debugger, name)
