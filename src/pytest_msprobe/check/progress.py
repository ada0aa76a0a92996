"""The callback through which a long piece of work reports its progress."""

from __future__ import annotations

from collections.abc import Callable

Advance = Callable[[int], None]


Progress = Callable[[str, int], Advance]  # begins a piece of work of some length


def no_progress(what: str, length: int) -> Advance:
    return lambda _: None
