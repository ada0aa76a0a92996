"""The two exceptions that a check raises, and helpers that word their messages."""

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
    """List the first three names, and count the rest."""
    text = ", ".join(names[:3])
    if len(names) > 3:
        text += f" and {len(names) - 3} more"
    return text


def suggest_choice(word: object, choices: Iterable[str]) -> str:
    """Return a sentence that offers the choice nearest to a misspelled word, or else lists the choices."""
    import difflib  # this module loads in every pytest run

    known = sorted(set(choices))
    close = difflib.get_close_matches(str(word), known, n=1)
    if close:
        return f"Did you mean {close[0]!r}?"
    if not known:
        return "There is nothing to choose from."
    return f"Choose from {', '.join(map(repr, known[:12]))}{', ...' if len(known) > 12 else '.'}"


def require_valid(value: object, kind: object, message: str) -> None:
    """Raise MsprobeError with ``message`` unless the value has the type ``kind``.

    The type may carry bounds, as in ``Annotated[int, msgspec.Meta(ge=0)]``. A bool is no number here.
    """
    import msgspec  # this module loads in every pytest run

    if isinstance(value, float):
        value = float(value)  # NumPy's float64 is a subclass, which msgspec refuses
    try:
        msgspec.convert(value, kind)
    except msgspec.ValidationError:
        raise MsprobeError(message) from None
