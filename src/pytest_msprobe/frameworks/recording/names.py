"""How the paths of models, and the names of things inside them, are spelled."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any


def join_module_path(path: str, name: str) -> str:
    """Join a module's path and a name inside it. The path of a sole model is empty."""
    return f"{path}.{name}".lstrip(".")


def number_repeats(names: Sequence[str]) -> list[str]:
    """Add its position to each name that occurs several times, as in ``Net0, Head, Net2``."""
    return [f"{name}{position}" if names.count(name) > 1 else name for position, name in enumerate(names)]


def listed_models(given: object) -> list[Any]:
    """Return the items of a dict, list or tuple of models. Anything else is the only item."""
    if isinstance(given, Mapping):
        return list(given.values())
    if isinstance(given, list | tuple):
        return list(given)
    return [given]


def name_models(given: object, class_name: Callable[[Any], str]) -> dict[str, Any]:
    """Give each of several models its path: its key in a dict, or else the name of its class."""
    if isinstance(given, Mapping):
        return {str(key): model for key, model in given.items()}
    models = listed_models(given)
    paths = number_repeats([class_name(model) for model in models])
    return dict(zip(paths, models, strict=True))
