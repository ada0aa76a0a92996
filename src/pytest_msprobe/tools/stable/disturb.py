"""The ways to redo a call, and what they do to its inputs."""

from __future__ import annotations

import math

import numpy as np

from pytest_msprobe.errors import MsprobeError, suggest
from pytest_msprobe.judge.call.replay import Arrays
from pytest_msprobe.trace.dtypes import FLOATS, eps_of
from pytest_msprobe.trace.fingerprint import is_mask
from pytest_msprobe.trace.records import Array

# In the order in which they are tried, each with msprobe's name for it.
PERTURBATIONS = {
    "repeat": "no_change",
    "precision": "improve_precision",
    "cpu": "to_cpu",
    "noise": "add_noise",
    "bit": "bit_noise",
    "swap": "change_value",
}
DEFAULT = ("repeat", "precision")
CHANGES = {
    "noise": "with noise on its inputs",
    "bit": "with the last bit of its inputs flipped",
    "swap": "with the first and last element of each input swapped",
}


def chosen(perturb: object) -> tuple[str, ...]:
    if perturb is None:
        return DEFAULT
    names = [perturb] if isinstance(perturb, str) else perturb
    if not isinstance(names, list | tuple | set | frozenset) or not names:
        raise MsprobeError(
            f"perturb takes a name or a list of names, not {perturb!r}. "
            f"Choose from {', '.join(map(repr, PERTURBATIONS))}."
        )
    known = [*PERTURBATIONS, *PERTURBATIONS.values()]
    for name in names:
        if not isinstance(name, str) or name not in known:
            raise MsprobeError(f"perturb: unknown name {name!r}. {suggest(name, known)}")
    return tuple(ours for ours, theirs in PERTURBATIONS.items() if ours in names or theirs in names)


def half_the_digits(eps: float) -> float:
    """The relative error at which a result has lost half of its precision."""
    return math.sqrt(eps) / 2


def is_real(array: Array) -> bool:
    return array.dtype.name in FLOATS and array.dtype.kind != "c" and array.size > 0


def shaken(array: Array, eps: float, random: np.random.Generator) -> Array:
    """In float64, as far off as rounding at ``eps`` could have left it. Masks stay what they are."""
    x = array.astype(np.float64)
    masks = is_mask(x)
    return np.where(masks & ~masks.all(), x, x * (1 + eps / 2 * random.uniform(-1, 1, x.shape)))


def disturbed(arrays: Arrays, how: str) -> dict[str, Array]:
    """In their own dtypes. Only real numbers change: an index or a flag would mean something else."""
    return {slot: _disturb(array, how) if is_real(array) else array for slot, array in arrays.items()}


def _disturb(array: Array, how: str) -> Array:
    flat = np.array(array, order="C").reshape(-1)
    if how == "swap":
        flat[[0, -1]] = flat[[-1, 0]]
        return flat.reshape(array.shape)
    x = flat.astype(np.float64)
    if how == "bit":
        changed = (flat.view(f"u{flat.itemsize}") ^ 1).view(flat.dtype)
    else:  # each input gets the same draws, so that equal inputs stay equal
        changed = shaken(flat, 4 * eps_of(flat.dtype.name), np.random.default_rng(0)).astype(flat.dtype)
    movable = np.isfinite(x) & np.isfinite(changed.astype(np.float64)) & (x != 0) & ~is_mask(x)
    flat[movable] = changed[movable]
    return flat.reshape(array.shape)
