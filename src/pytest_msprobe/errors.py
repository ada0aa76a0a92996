"""The two ways a check fails, and the wording that their messages share."""

from collections.abc import Iterable, Sequence
from typing import Any


class MsprobeError(Exception):
    """The check could not be made: a bad option, rule or golden, or a file that cannot be written."""


class NumericalMismatch(AssertionError):
    """The run differs from its golden or its baseline. ``report`` names the op at fault."""

    def __init__(self, message: str, report: Any = None) -> None:
        super().__init__(message)
        self.report = report


def first_few(names: Sequence[str]) -> str:
    return ", ".join(names[:3]) + f" and {len(names) - 3} more" * (len(names) > 3)


def suggest(word: object, choices: Iterable[str]) -> str:
    """A sentence that offers the likeliest spelling, or else the choices."""
    import difflib  # this module loads in every pytest run

    known = sorted(set(choices))
    close = difflib.get_close_matches(str(word), known, n=1)
    if close:
        return f"Did you mean {close[0]!r}?"
    if not known:
        return "There is nothing to choose from."
    return f"Choose from {', '.join(map(repr, known[:12]))}{', ...' if len(known) > 12 else '.'}"
