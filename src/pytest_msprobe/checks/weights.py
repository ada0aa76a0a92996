"""Give a port the weights of its reference."""

from __future__ import annotations

from collections.abc import Sequence

from pytest_msprobe.errors import MsprobeError
from pytest_msprobe.frameworks.protocol import Weight
from pytest_msprobe.trace.records import Array
from pytest_msprobe.trace.renaming import Renaming
from pytest_msprobe.verdict.port.dialects import common, is_statistic

_LISTED = 6


def paired(ours: Sequence[Weight], theirs: Sequence[Weight], renaming: Renaming) -> dict[str, Array]:
    """The reference's arrays, by the port's names. A buffer may stay unpaired, as a constant may be one."""
    names = {name: renaming.renamed(name) for weight in theirs for name in weight.names}
    exact = {names[name]: weight for weight in theirs for name in weight.names}
    alike = {common(name): weight for name, weight in exact.items()}
    arrays, used, spare = {}, set[int](), []
    for weight in ours:
        found = [exact.get(name) for name in weight.names] + [
            alike.get(common(name)) for name in weight.names
        ]
        if (partner := next(filter(None, found), None)) is None:
            spare.append(weight)
            continue
        used.add(id(partner))
        arrays[weight.names[0]] = _fitted(partner, weight)
    unpaired = [
        [w for w in side if w.learned or is_statistic(w.names[0])]
        for side in (spare, [w for w in theirs if id(w) not in used])
    ]
    if any(unpaired):
        sides = [
            f"only the {owner} has {_list(side)}"
            for owner, side in zip(("port", "reference"), unpaired, strict=True)
            if side
        ]
        raise MsprobeError(f"Some weights have no partner: {'; '.join(sides)}. {_way_out(*unpaired)}")
    return arrays


def _fitted(source: Weight, target: Weight) -> Array:
    """MindSpore's Conv1d keeps a weight with one more axis."""
    have, want = source.array.shape, target.array.shape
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
    for mine in ours:
        for other in theirs:
            if mine.array.shape == other.array.shape:
                (module, _, leaf), (their_module, _, their_leaf) = (
                    w.names[0].rpartition(".") for w in (mine, other)
                )
                whole = module and their_module and common(leaf) == common(their_leaf)
                pair = (module, their_module) if whole else (mine.names[0], other.names[0])
                return f"Pair them with mapping=, as in {{{pair[0]!r}: {pair[1]!r}}}."
    biased = any(common(weight.names[0]).endswith("bias") for weight in theirs)
    return (
        "MindSpore's convolutions need has_bias=True to have a bias."
        if biased
        else "Give both sides the same layers."
    )
