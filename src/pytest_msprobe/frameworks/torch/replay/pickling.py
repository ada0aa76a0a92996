"""Pickle torch's dispatched ops by name, for a process that has yet to load them."""

from __future__ import annotations

import importlib
import sys
from functools import reduce
from typing import Any

import torch

from pytest_msprobe.frameworks.torch import private


def reduce_op(value: object) -> Any:
    """A pickler's ``reducer_override``."""
    if not isinstance(value, private.OpOverload | private.OpPacket):
        return NotImplemented
    parts = str(value).split(".")
    definition = private.probe("torch._library.custom_ops:OPDEFS", {}).get("::".join(parts[:2]))
    home = getattr(getattr(definition, "_init_fn", None), "__module__", None)
    modules = [name for name in (parts[0], home) if name in sys.modules]  # a namespace is often a package
    return _find_op, (parts, modules, sorted(torch.ops.loaded_libraries))


def _find_op(parts: list[str], modules: list[str], libraries: list[str]) -> Any:
    for name in modules:
        importlib.import_module(name)
    for library in libraries:
        torch.ops.load_library(library)
    return reduce(getattr, parts, torch.ops)
