"""Make a whole script repeatable."""

from __future__ import annotations

import atexit
import operator
import os
from contextlib import ExitStack
from typing import SupportsIndex

from pytest_msprobe import frameworks
from pytest_msprobe.errors import MsprobeError
from pytest_msprobe.trace.options import parse_flag

# This undoes the last seed_all(). Its settings are the process's, and last until the next call or the exit.
_ACTIVE_SETTINGS = ExitStack()
atexit.register(_ACTIVE_SETTINGS.close)  # at exit, the modules that were patched still exist


def parse_whole_number(taker: str, given: object) -> int:
    """Return an integer of any type as an int below 2**32. ``taker`` names the argument in an error."""
    if (
        isinstance(given, bool)
        or not isinstance(given, SupportsIndex)
        or not 0 <= operator.index(given) < 2**32
    ):
        raise MsprobeError(f"{taker} takes a whole number from 0 to 2**32 - 1, not {given!r}.")
    return operator.index(given)


def seed_all(
    seed: int = 1234, mode: bool = False, rm_dropout: bool = False, is_enhanced: bool = False
) -> None:
    """Seed every generator. ``mode`` turns deterministic algorithms on, and ``rm_dropout`` dropout off."""
    seed = parse_whole_number("seed_all()", seed)
    deterministic = parse_flag("mode", mode)
    dropout = not parse_flag("rm_dropout", rm_dropout)
    if is_enhanced:
        raise MsprobeError("is_enhanced= is not supported. Leave it out, and seed again where you need to.")
    _ACTIVE_SETTINGS.close()
    os.environ["PYTHONHASHSEED"] = str(seed)  # for the processes that it starts
    seed_generators = _ACTIVE_SETTINGS.enter_context(frameworks.seeder_of_all_generators())
    seed_generators(seed)
    for framework in frameworks.installed_frameworks():
        _ACTIVE_SETTINGS.enter_context(
            framework.global_settings(deterministic=deterministic, dropout=dropout)
        )
