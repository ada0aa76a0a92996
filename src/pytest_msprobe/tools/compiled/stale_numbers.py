"""Find the op in compiled code that still uses a number from an earlier call."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from pytest_msprobe.frameworks import nests
from pytest_msprobe.frameworks.torch import catalog
from pytest_msprobe.frameworks.torch.compiling.region import Region
from pytest_msprobe.frameworks.torch.distributed import callers
from pytest_msprobe.frameworks.torch.replay import execute
from pytest_msprobe.judge.call.distance import abs_diff, flat_float64
from pytest_msprobe.trace.fingerprint import norm
from pytest_msprobe.trace.records import Array, Op, Scope

_MOST_OPS = 32  # how many ops are tried for each number
_EXPLAINED = 0.1  # an old number explains the error if it leaves less than this share of it


@dataclass(frozen=True)
class StaleNumber:
    """An op that was given the number ``new``, but computed with ``old`` from an earlier call."""

    op: Op
    old: float
    new: float


class _SubstitutingMode(torch.overrides.TorchFunctionMode):
    """Gives ``old`` in place of ``new`` to one call: the one at ``position`` among those that take it."""

    def __init__(self, new: float, old: float, position: int, root: Path) -> None:
        super().__init__()
        self._new = new
        self._old = old
        self._left = position
        self._root = root
        self.op: Op | None = None

    def _is_new(self, leaf: Any) -> bool:
        return type(leaf) is type(self._new) and leaf == self._new

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        given = args, kwargs or {}
        if any(self._is_new(leaf) for _, leaf in nests.leaves(given, "")):
            if not self._left:
                name = catalog.describe_function(func).name
                self.op = Op(name, name, Scope(), location=callers.make_user_line_locator(self._root).here())
                given = nests.map_leaves(given, "", lambda _, leaf: self._old if self._is_new(leaf) else leaf)
            self._left -= 1
        return func(*given[0], **given[1])


def _changed_scalar_arguments(region: Region) -> Iterator[tuple[float, float]]:
    """Yield each number among the arguments with each other value that it has had, the latest first."""
    for earlier in reversed(region.earlier):
        for key, new in region.scalars.items():
            old: Any = earlier.get(key)
            if type(new) in (int, float) and type(old) is type(new) and old != new:
                yield new, old


def eager_output(region: Region, slot: str) -> Array:
    """Return one output of the region when it runs uncompiled, flat and in float64."""
    with region.with_grad_and_autocast():
        return flat_float64(execute.read_arrays(region(**region.copied_inputs()))[slot.removeprefix("out.")])


def stale_number(region: Region, slot: str, got: Array, root: Path) -> StaleNumber | None:
    """Find the op that, given an earlier call's number, makes eager mode give ``got`` at ``slot``."""

    def distance_from_eager() -> float:
        return norm(abs_diff(eager_output(region, slot), got))

    whole = distance_from_eager()
    for new, old in dict.fromkeys(_changed_scalar_arguments(region)):
        for position in range(_MOST_OPS):
            with _SubstitutingMode(new, old, position, root) as mode:
                try:
                    left = distance_from_eager()
                except Exception:  # the old number does not fit there
                    left = whole
            if mode.op is None:
                break
            if left < _EXPLAINED * whole:
                return StaleNumber(mode.op, old, new)
    return None
