"""The recorder for scripts that run outside pytest."""

from pytest_msprobe.tools.debugger.debugger import PrecisionDebugger
from pytest_msprobe.tools.debugger.recording import record
from pytest_msprobe.tools.debugger.seeding import seed_all

__all__ = ["PrecisionDebugger", "record", "seed_all"]
