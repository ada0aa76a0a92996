"""Globs and regular expressions over op names and module paths."""

import re
from fnmatch import fnmatchcase

Pattern = str | re.Pattern[str]


def matches(pattern: Pattern, text: str) -> bool:
    """Whether a pattern matches. A glob must match the whole text, a regular expression any part."""
    if isinstance(pattern, str):
        return pattern == text or fnmatchcase(text, pattern)
    return pattern.search(text) is not None


def matches_module(pattern: Pattern, path: str) -> bool:
    """Whether a pattern matches this dotted module path, or that of a module that contains it."""
    while not matches(pattern, path):
        path = path.rpartition(".")[0]
        if not path:
            return False
    return True


def pattern_text(pattern: Pattern) -> str:
    """Return a pattern as text, for messages and for a golden's options."""
    return pattern if isinstance(pattern, str) else f"re.compile({pattern.pattern!r})"
