"""Read from a Triton kernel's source which of its parameters it stores to.

Hashing misses an output that already holds the result, as one does after a warm-up.
"""

from __future__ import annotations

import ast
import inspect
import textwrap
from collections.abc import Callable, Iterator
from functools import lru_cache
from typing import Any


@lru_cache(maxsize=1024)
def stored_parameters(function: Callable[..., Any]) -> frozenset[str]:
    """Return the names from which the address of any store or atomic update is computed, in any branch."""
    try:
        tree = ast.parse(textwrap.dedent(inspect.getsource(function)))
    except (OSError, SyntaxError):
        return frozenset()
    sources: dict[str, set[str]] = {}  # for each variable, the names that it is computed from
    todo: list[str] = []
    for node in ast.walk(tree):
        if isinstance(node, ast.Assign | ast.AugAssign | ast.AnnAssign) and node.value is not None:
            for target in node.targets if isinstance(node, ast.Assign) else [node.target]:
                for name, value in _pair_names_with_values(target, node.value):
                    sources.setdefault(name, set()).update(_address_parts(value))
        elif isinstance(node, ast.Call) and (address := _address_written(node)) is not None:
            todo += _address_parts(address)
    found: set[str] = set()
    while todo:
        if (name := todo.pop()) not in found:
            found.add(name)
            todo += sources.get(name, ())
    return frozenset(found)


def _pair_names_with_values(target: ast.expr, value: ast.expr) -> Iterator[tuple[str, ast.expr]]:
    """Yield each variable of an assignment with the expression that it is given."""
    if isinstance(target, ast.Name):
        yield target.id, value
    elif isinstance(target, ast.Tuple) and isinstance(value, ast.Tuple):
        for one_target, one_value in zip(target.elts, value.elts, strict=False):
            yield from _pair_names_with_values(one_target, one_value)


def _address_written(call: ast.Call) -> ast.expr | None:
    """Return the expression for the address that a store or atomic update writes; else None."""
    if not isinstance(call.func, ast.Attribute):
        return None
    if call.func.attr != "store" and not call.func.attr.startswith("atomic_"):
        return None
    if call.args and isinstance(call.args[0], ast.List | ast.Tuple):  # a descriptor's method takes offsets
        return call.func.value
    return call.args[0] if call.args else None


def _address_parts(node: ast.AST) -> Iterator[str]:
    """Yield the names that an address is computed from.

    A loaded offset is a number, so the pointer that it was loaded through does not count. Nor does a name
    whose dtype alone is used.
    """
    if isinstance(node, ast.Name):
        yield node.id
    elif not (isinstance(node, ast.Attribute) and node.attr in ("dtype", "type")) and not _is_load(node):
        for child in ast.iter_child_nodes(node):
            yield from _address_parts(child)


def _is_load(node: ast.AST) -> bool:
    return isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute) and node.func.attr == "load"
