"""The callback through which a long piece of work reports its progress."""

from __future__ import annotations

from collections.abc import Callable

# Called with the number of units of work that have just been done.
Advance = Callable[[int], None]
# Called as a piece of work begins, with its description and its number of units.
Progress = Callable[[str, int], Advance]


def no_progress(what: str, length: int) -> Advance:
    """Show no progress, for a caller that has no terminal to draw on."""
    return lambda _: None
