"""Pieces of source code that the repros of every framework share."""

from __future__ import annotations

import keyword
import re
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path

from pytest_msprobe.repro.case import NoRepro


def variables(slots: Iterable[str]) -> dict[str, str]:
    names: dict[str, str] = {}
    for slot in slots:
        name = re.sub("[^A-Za-z0-9]+", "_", slot)
        name = name if name.startswith("grad_") else f"x{name}" if name[0].isdigit() else f"x_{name}"
        names[slot] = name if name not in names.values() else f"{name}_{len(names)}"
    return names


def within(contexts: Sequence[str], lines: list[str]) -> list[str]:
    return [f"with {', '.join(contexts)}:", *(f"    {line}" for line in lines)] if contexts else lines


def argument(key: str, source: str) -> str:
    if key.isdigit():
        return source
    return (
        f"{key}={source}" if key.isidentifier() and not keyword.iskeyword(key) else f"**{{{key!r}: {source}}}"
    )


def imported(func: object, root: Path) -> tuple[str, list[str], Path | None]:
    """How to spell a user's function, what to import for it, and from where."""
    owner = getattr(func, "__self__", None) if getattr(func, "__name__", "") == "apply" else func
    module = getattr(owner, "__module__", "")
    qualified = getattr(owner, "__qualname__", "<")
    if not all(part.isidentifier() for part in f"{module}.{qualified}".split(".")) or module == "__main__":
        raise NoRepro("the op is defined where it cannot be imported from")
    return f"{module}.{qualified}{'.apply' * (owner is not func)}", *importing(module, root)


def importing(module: str, root: Path) -> tuple[list[str], Path | None]:
    file = Path(getattr(sys.modules.get(module), "__file__", None) or "")
    if not file.is_relative_to(root) or "site-packages" in file.parts:
        return [module], None
    return [module], file.parents[module.count(".") + (file.stem == "__init__")]
