"""Pieces of source code that the repros of every framework share."""

from __future__ import annotations

import keyword
import re
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path

from pytest_msprobe.repro.case import NoRepro


def variable_names(slots: Iterable[str]) -> dict[str, str]:
    """Give each slot a distinct Python variable name."""
    names: dict[str, str] = {}
    for slot in slots:
        name = re.sub("[^A-Za-z0-9]+", "_", slot)
        if name[0].isdigit():
            name = f"x{name}"
        elif not name.startswith("grad_"):
            name = f"x_{name}"
        names[slot] = name if name not in names.values() else f"{name}_{len(names)}"
    return names


def with_statement(contexts: Sequence[str], lines: list[str]) -> list[str]:
    """Put the lines in a ``with`` statement of these context managers, if there are any."""
    return [f"with {', '.join(contexts)}:", *(f"    {line}" for line in lines)] if contexts else lines


def spell_argument(key: str, source: str) -> str:
    """Spell one argument of a call. ``key`` is its position or its keyword."""
    if key.isdigit():
        return source
    if key.isidentifier() and not keyword.iskeyword(key):
        return f"{key}={source}"
    return f"**{{{key!r}: {source}}}"


def function_source(func: object, root: Path) -> tuple[str, list[str], Path | None]:
    """Return the source code for a user's function, the modules to import, and the folder to find them in."""
    # The ``apply`` of an autograd function is reached through its class.
    owner = getattr(func, "__self__", None) if getattr(func, "__name__", "") == "apply" else func
    module = getattr(owner, "__module__", "")
    qualified = getattr(owner, "__qualname__", "<")
    if not all(part.isidentifier() for part in f"{module}.{qualified}".split(".")) or module == "__main__":
        raise NoRepro("the op is defined where it cannot be imported from")
    source = f"{module}.{qualified}"
    if owner is not func:
        source += ".apply"
    return source, *module_imports(module, root)


def module_imports(module: str, root: Path) -> tuple[list[str], Path | None]:
    """Return the modules to import, and the folder to add to ``sys.path`` if the module is the project's."""
    file = Path(getattr(sys.modules.get(module), "__file__", None) or "")
    if not file.is_relative_to(root) or "site-packages" in file.parts:
        return [module], None
    depth = module.count(".")
    if file.stem == "__init__":
        depth += 1
    return [module], file.parents[depth]
