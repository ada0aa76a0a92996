"""Globs and regular expressions over op names and module paths."""

import re
from fnmatch import fnmatchcase

Pattern = str | re.Pattern[str]


def matches(pattern: Pattern, text: str) -> bool:
    """A string is a glob over the whole text; a compiled expression may match any part of it."""
    if isinstance(pattern, str):
        return pattern == text or fnmatchcase(text, pattern)
    return pattern.search(text) is not None


def matches_module(pattern: Pattern, path: str) -> bool:
    """A module stands for everything that runs inside it."""
    while not matches(pattern, path):
        path = path.rpartition(".")[0]
        if not path:
            return False
    return True


def spell(pattern: Pattern) -> str:
    return pattern if isinstance(pattern, str) else f"re.compile({pattern.pattern!r})"
