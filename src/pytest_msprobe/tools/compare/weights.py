"""Give a port the weights of its reference."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from pytest_msprobe.errors import MsprobeError
from pytest_msprobe.frameworks.protocol import Weight
from pytest_msprobe.judge.run.port.dialects import common
from pytest_msprobe.trace.dtypes import FLOATS
from pytest_msprobe.trace.records import Array
from pytest_msprobe.trace.renaming import Renaming

_LISTED = 6


def varied(weights: Sequence[Weight]) -> dict[str, Array]:
    """Other values for those of one value throughout: a new norm's ones and zeros would hide a mistake."""
    random = np.random.default_rng(0)
    found = {}
    for weight in weights:
        array = weight.array
        if weight.required and array.dtype.name in FLOATS and array.size and (array == array.flat[0]).all():
            noise = random.uniform(-1, 1, array.shape)
            values = float(array.flat[0]) * (1 + noise / 4) if array.flat[0] else noise / 32
            found[weight.names[0]] = np.asarray(values).astype(array.dtype)
    return found


def paired(
    ours: Sequence[Weight], theirs: Sequence[Weight], renaming: Renaming, *, backward: bool
) -> dict[str, Array]:
    """The reference's arrays, by the port's names. A constant may stay unpaired."""
    names = {name: renaming.renamed(name) for weight in theirs for name in weight.names}
    exact = {names[name]: weight for weight in theirs for name in weight.names}
    alike = {common(name): weight for name, weight in exact.items()}
    arrays = {}
    used = dict[int, Weight]()
    spare = []
    for weight in ours:
        found = [exact.get(name) for name in weight.names] + [
            alike.get(common(name)) for name in weight.names
        ]
        if (partner := next(filter(None, found), None)) is None:
            spare.append(weight)
            continue
        if (first := used.setdefault(id(partner), weight)) is not weight and backward and weight.required:
            raise MsprobeError(
                f"The reference ties {' and '.join(partner.names)}, and the port's {first.names[0]} and "
                f"{weight.names[0]} are two weights, which would train apart. Use one for both."
            )
        if (weight.saved and partner.saved) or _is_near(partner.array, weight.array):
            arrays[weight.names[0]] = _fitted(partner, weight)
    unpaired = [[w for w in side if w.required] for side in (spare, [w for w in theirs if id(w) not in used])]
    if any(unpaired):
        sides = [
            f"only the {owner} has {_list(side)}"
            for owner, side in zip(("port", "reference"), unpaired, strict=True)
            if side
        ]
        raise MsprobeError(f"Some weights have no partner: {'; '.join(sides)}. {_way_out(*unpaired)}")
    return arrays


def _is_near(theirs: Array, ours: Array) -> bool:
    """A table that no checkpoint holds is the port's own work, and only its rounding is replaced."""
    return theirs.size == ours.size and np.allclose(
        theirs.ravel().astype(float), ours.ravel().astype(float), 1e-3, 1e-3
    )


def _fitted(source: Weight, target: Weight) -> Array:
    """MindSpore's Conv1d keeps a weight with one more axis."""
    have = source.array.shape
    want = target.array.shape
    if [size for size in have if size != 1] != [size for size in want if size != 1]:
        hint = (
            "Keep it as the reference does, and transpose it in the call."
            if have == want[::-1]
            else "Check the sizes that the layer is built with."
        )
        raise MsprobeError(
            f"The port's {_list([target])} cannot take the reference's {_list([source])}. {hint}"
        )
    return source.array.reshape(want)


def _list(weights: Sequence[Weight]) -> str:
    shown = ", ".join(f"{weight.names[0]} {list(weight.array.shape)}" for weight in weights[:_LISTED])
    return shown + (f" and {len(weights) - _LISTED} more" if len(weights) > _LISTED else "")


def _way_out(ours: Sequence[Weight], theirs: Sequence[Weight]) -> str:
    fitting = [
        (mine.names[0].rpartition("."), other.names[0].rpartition("."))
        for mine in ours
        for other in theirs
        if mine.array.shape == other.array.shape
    ]
    if fitting:
        mine, other = min(fitting, key=lambda pair: common(pair[0][2]) != common(pair[1][2]))
        whole = mine[0] and other[0] and common(mine[2]) == common(other[2])
        pair = (mine[0], other[0]) if whole else ("".join(mine), "".join(other))
        return f"Pair them with mapping=, as in {{{pair[0]!r}: {pair[1]!r}}}."
    biased = any(common(weight.names[0]).endswith("bias") for weight in theirs)
    return (
        "MindSpore's convolutions need has_bias=True to have a bias."
        if biased
        else "Give both sides the same layers."
    )
