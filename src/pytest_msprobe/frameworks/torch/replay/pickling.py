"""Pickle torch's dispatched ops by name, for a process that has yet to load them."""

from __future__ import annotations

import importlib
import sys
from functools import reduce
from typing import Any

import torch

from pytest_msprobe.frameworks.torch import private


def reduce_op(value: object) -> Any:
    """Serve as a pickler's ``reducer_override`` for the ops of ``torch.ops``."""
    if not isinstance(value, private.OpOverload | private.OpPacket):
        return NotImplemented
    parts = str(value).split(".")
    defining_module = private.custom_op_module("::".join(parts[:2]))
    # An op's namespace is often the name of the package that registers it.
    modules = [name for name in (parts[0], defining_module) if name in sys.modules]
    return _find_op, (parts, modules, sorted(torch.ops.loaded_libraries))


def _find_op(parts: list[str], modules: list[str], libraries: list[str]) -> Any:
    """Load what defines an op, and return the op. Unpickling calls this."""
    for name in modules:
        importlib.import_module(name)
    for library in libraries:
        torch.ops.load_library(library)
    return reduce(getattr, parts, torch.ops)
