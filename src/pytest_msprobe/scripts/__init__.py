"""The recorder for scripts that run outside pytest."""

from pytest_msprobe.scripts.debugger import PrecisionDebugger
from pytest_msprobe.scripts.recording import record
from pytest_msprobe.scripts.seeding import seed_all

__all__ = ["PrecisionDebugger", "record", "seed_all"]
