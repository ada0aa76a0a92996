"""Make a whole script repeatable."""

from __future__ import annotations

import atexit
import operator
import os
from contextlib import ExitStack
from typing import SupportsIndex

from pytest_msprobe import frameworks
from pytest_msprobe.errors import MsprobeError
from pytest_msprobe.trace.options import flag

_IN_FORCE = ExitStack()  # a script asks for these settings for as long as it runs, or until it asks again
atexit.register(_IN_FORCE.close)  # while there are still modules to put back


def whole_number(taker: str, given: object) -> int:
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
    seed = whole_number("seed_all()", seed)
    deterministic = flag("mode", mode)
    dropout = not flag("rm_dropout", rm_dropout)
    if is_enhanced:
        raise MsprobeError("is_enhanced= is not supported. Leave it out, and seed again where you need to.")
    _IN_FORCE.close()
    os.environ["PYTHONHASHSEED"] = str(seed)  # for the processes that it starts
    _IN_FORCE.enter_context(frameworks.generators())(seed)
    for framework in frameworks.installed():
        _IN_FORCE.enter_context(framework.for_good(deterministic=deterministic, dropout=dropout))
