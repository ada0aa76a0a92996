"""Give a port the weights of its reference."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from pytest_msprobe.errors import MsprobeError
from pytest_msprobe.frameworks.protocol import Weight
from pytest_msprobe.judge.run.port.dialects import torch_style_name
from pytest_msprobe.trace.dtypes import FLOATS
from pytest_msprobe.trace.records import Array
from pytest_msprobe.trace.renaming import Renaming

_MOST_LISTED = 6


def vary_constant_weights(weights: Sequence[Weight]) -> dict[str, Array]:
    """Return slightly random values for each weight whose elements are all equal, by name.

    The ones and zeros of a new normalisation layer would hide a mistake in how they are used.
    """
    random = np.random.default_rng(0)
    found = {}
    for weight in weights:
        array = weight.array
        if weight.required and array.dtype.name in FLOATS and array.size and (array == array.flat[0]).all():
            noise = random.uniform(-1, 1, array.shape)
            values = float(array.flat[0]) * (1 + noise / 4) if array.flat[0] else noise / 32
            found[weight.names[0]] = np.asarray(values).astype(array.dtype)
    return found


def pair_weights(
    ours: Sequence[Weight], theirs: Sequence[Weight], renaming: Renaming, *, backward: bool
) -> dict[str, Array]:
    """Return the reference's arrays under the port's names. Raise if a required weight has no partner."""
    by_name = {renaming.renamed(name): weight for weight in theirs for name in weight.names}
    by_common_name = {torch_style_name(name): weight for name, weight in by_name.items()}
    arrays = {}
    taken_by: dict[int, Weight] = {}  # by the id() of a reference's weight, the first of ours that got it
    only_ours = []
    for weight in ours:
        candidates = [by_name.get(name) for name in weight.names]
        candidates += [by_common_name.get(torch_style_name(name)) for name in weight.names]
        partner = next(filter(None, candidates), None)
        if partner is None:
            only_ours.append(weight)
            continue
        first = taken_by.setdefault(id(partner), weight)
        if first is not weight and backward and weight.required:
            raise MsprobeError(
                f"The reference ties {' and '.join(partner.names)}, and the port's {first.names[0]} and "
                f"{weight.names[0]} are two weights, which would train apart. Use one for both."
            )
        # A table that no checkpoint holds is the port's own work, so only its rounding may be replaced.
        if (weight.saved and partner.saved) or _is_near(partner.array, weight.array):
            arrays[weight.names[0]] = _reshaped_for(partner, weight)
    _require_no_unpaired(only_ours, [weight for weight in theirs if id(weight) not in taken_by])
    return arrays


def _require_no_unpaired(only_ours: list[Weight], only_theirs: list[Weight]) -> None:
    """Raise if a required weight is among those that only one side has. A constant may stay unpaired."""
    ours = [weight for weight in only_ours if weight.required]
    theirs = [weight for weight in only_theirs if weight.required]
    sides = []
    if ours:
        sides.append(f"only the port has {_with_shapes(ours)}")
    if theirs:
        sides.append(f"only the reference has {_with_shapes(theirs)}")
    if sides:
        advice = _advice_for_unpaired(ours, theirs)
        raise MsprobeError(f"Some weights have no partner: {'; '.join(sides)}. {advice}")


def _is_near(theirs: Array, ours: Array) -> bool:
    """Whether two arrays hold the same numbers, to about the precision of float16."""
    return theirs.size == ours.size and np.allclose(
        theirs.ravel().astype(float), ours.ravel().astype(float), rtol=1e-3, atol=1e-3
    )


def _reshaped_for(source: Weight, target: Weight) -> Array:
    """Return the source's array in the target's shape, which may differ only by axes of size 1.

    MindSpore's Conv1d has such an extra axis.
    """
    have = source.array.shape
    want = target.array.shape
    if [size for size in have if size != 1] != [size for size in want if size != 1]:
        hint = (
            "Keep it as the reference does, and transpose it in the call."
            if have == want[::-1]
            else "Check the sizes that the layer is built with."
        )
        raise MsprobeError(
            f"The port's {_with_shapes([target])} cannot take the reference's "
            f"{_with_shapes([source])}. {hint}"
        )
    return source.array.reshape(want)


def _with_shapes(weights: Sequence[Weight]) -> str:
    shown = ", ".join(f"{weight.names[0]} {list(weight.array.shape)}" for weight in weights[:_MOST_LISTED])
    return shown + (f" and {len(weights) - _MOST_LISTED} more" if len(weights) > _MOST_LISTED else "")


def _advice_for_unpaired(ours: Sequence[Weight], theirs: Sequence[Weight]) -> str:
    """Suggest a ``mapping=`` if two unpaired weights have the same shape, or else a likely cause."""
    pairs = [
        (weight.names[0], other.names[0])
        for weight in ours
        for other in theirs
        if weight.array.shape == other.array.shape
    ]
    if pairs:
        our_name, their_name = next((pair for pair in pairs if _have_same_role(*pair)), pairs[0])
        our_module = our_name.rpartition(".")[0]
        their_module = their_name.rpartition(".")[0]
        if our_module and their_module and _have_same_role(our_name, their_name):
            return f"Pair them with mapping=, as in {{{our_module!r}: {their_module!r}}}."
        return f"Pair them with mapping=, as in {{{our_name!r}: {their_name!r}}}."
    if any(torch_style_name(weight.names[0]).endswith("bias") for weight in theirs):
        return "MindSpore's convolutions need has_bias=True to have a bias."
    return "Give both sides the same layers."


def _have_same_role(our_name: str, their_name: str) -> bool:
    """Whether the last parts of two names mean the same, as ``gamma`` and ``weight`` do."""
    return torch_style_name(our_name.rpartition(".")[2]) == torch_style_name(their_name.rpartition(".")[2])
