"""The perturbations under which a call is rerun, and what they do to its inputs."""

from __future__ import annotations

import math

import numpy as np

from pytest_msprobe.errors import MsprobeError, suggest_choice
from pytest_msprobe.judge.call.replay import Arrays
from pytest_msprobe.trace.dtypes import FLOATS, eps_of
from pytest_msprobe.trace.fingerprint import is_mask
from pytest_msprobe.trace.records import Array

# The perturbations in the order in which they are tried, each with msprobe's name for it.
PERTURBATIONS = {
    "repeat": "no_change",
    "precision": "improve_precision",
    "cpu": "to_cpu",
    "noise": "add_noise",
    "bit": "bit_noise",
    "swap": "change_value",
}
_DEFAULT_PERTURBATIONS = ("repeat", "precision")
# Noise moves an element by up to half this many epsilons. With 1, the cast back would round most of it away.
_NOISE_EPSILONS = 4
# The perturbations that change the inputs, each with the words for it in a report.
INPUT_CHANGES = {
    "noise": "with noise on its inputs",
    "bit": "with the last bit of its inputs flipped",
    "swap": "with the first and last element of each input swapped",
}


def parse_perturbations(perturb: object) -> tuple[str, ...]:
    """Check the option ``perturb=``, and return our names for it in the order in which they are tried."""
    if perturb is None:
        return _DEFAULT_PERTURBATIONS
    names = [perturb] if isinstance(perturb, str) else perturb
    if not isinstance(names, list | tuple | set | frozenset) or not names:
        raise MsprobeError(
            f"perturb takes a name or a list of names, not {perturb!r}. "
            f"Choose from {', '.join(map(repr, PERTURBATIONS))}."
        )
    known = [*PERTURBATIONS, *PERTURBATIONS.values()]
    for name in names:
        if not isinstance(name, str) or name not in known:
            raise MsprobeError(f"perturb: unknown name {name!r}. {suggest_choice(name, known)}")
    return tuple(ours for ours, theirs in PERTURBATIONS.items() if ours in names or theirs in names)


def half_the_digits(eps: float) -> float:
    """Return the relative error at which a result has lost half of its digits.

    That is the root of epsilon. It is halved, as rounding to the nearest is off by half an epsilon at most.
    """
    return math.sqrt(eps) / 2


def is_real_float(array: Array) -> bool:
    """Whether the array has elements, and they are floating-point numbers that are not complex."""
    return array.dtype.name in FLOATS and array.dtype.kind != "c" and array.size > 0


def with_rounding_noise(array: Array, eps: float, random: np.random.Generator) -> Array:
    """Return a float64 copy that is as far off as rounding at ``eps`` could leave it. Masks stay."""
    x = array.astype(np.float64)
    masks = is_mask(x)
    return np.where(masks & ~masks.all(), x, x * (1 + eps / 2 * random.uniform(-1, 1, x.shape)))


def perturb_inputs(arrays: Arrays, perturbation: str) -> dict[str, Array]:
    """Return the inputs with one of ``INPUT_CHANGES`` applied, in their own dtypes.

    Only real floats change, since an index or a flag would mean something else.
    """
    return {
        slot: _make_perturbed_copy(array, perturbation) if is_real_float(array) else array
        for slot, array in arrays.items()
    }


def _make_perturbed_copy(array: Array, perturbation: str) -> Array:
    """Return a changed copy. Noise and bit flips spare zeros, masks and whatever is or would be infinite."""
    flat = np.array(array, order="C").reshape(-1)
    if perturbation == "swap":
        flat[[0, -1]] = flat[[-1, 0]]
        return flat.reshape(array.shape)
    x = flat.astype(np.float64)
    if perturbation == "bit":
        changed = (flat.view(f"u{flat.itemsize}") ^ 1).view(flat.dtype)
    else:  # Each input gets the same random numbers, so that equal inputs stay equal.
        changed = with_rounding_noise(
            flat, _NOISE_EPSILONS * eps_of(flat.dtype.name), np.random.default_rng(0)
        ).astype(flat.dtype)
    movable = np.isfinite(x) & np.isfinite(changed.astype(np.float64)) & (x != 0) & ~is_mask(x)
    flat[movable] = changed[movable]
    return flat.reshape(array.shape)
