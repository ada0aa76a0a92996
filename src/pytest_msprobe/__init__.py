"""A pytest plugin that judges every op of a model and names the one at fault."""

from pytest_msprobe.errors import MsprobeError, NumericalMismatch

__all__ = ["MsprobeError", "NumericalMismatch"]
