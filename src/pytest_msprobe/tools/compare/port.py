"""Give a port the weights and the mode of its reference, so that the two differ only in their code."""

from __future__ import annotations

import math
from collections.abc import Iterator

from pytest_msprobe.frameworks.protocol import Framework
from pytest_msprobe.judge.run.port.dialects import HINTS, is_statistic
from pytest_msprobe.judge.verdict import Finding, Verdict
from pytest_msprobe.tools.compare.weights import pair_weights, vary_constant_weights
from pytest_msprobe.trace.records import Op, Scope
from pytest_msprobe.trace.renaming import Renaming

ModelInFramework = tuple[Framework, object]


def copy_reference_state(
    port: ModelInFramework, reference: ModelInFramework, *, renaming: Renaming, backward: bool
) -> Verdict:
    """Copy the reference's weights and training mode to the port.

    The verdict that is returned holds the notes and faults that are known before either model has run.
    """
    ours, model = port
    theirs, original = reference
    verdict = Verdict()
    theirs.load(original, vary_constant_weights(theirs.weights(original)))
    weights = theirs.weights(original)
    ours.load(model, pair_weights(ours.weights(model), weights, renaming, backward=backward))
    # torch's modules start in training mode, and MindSpore's cells do not.
    mode = theirs.training(original)
    switched = mode is not None and ours.training(model, mode) not in (mode, None)
    if switched and any(is_statistic(weight.names[0]) for weight in weights):
        verdict.notes.append(
            f"the port was run in {'training' if mode else 'inference'} mode, as its reference is"
        )
    if mode:
        rates = {renaming.renamed(path): rate for path, rate in theirs.dropouts(original).items()}
        verdict.findings += _other_rates(ours.dropouts(model), rates)
    return verdict


def _other_rates(ours: dict[str, float], theirs: dict[str, float]) -> Iterator[Finding]:
    """Yield a finding for each dropout module with another rate. A run cannot show it, as dropout is off."""
    for path, rate in ours.items():
        their_rate = theirs.get(path, rate)
        if math.isclose(rate, their_rate):
            continue
        detail = "the reference drops at another rate"
        if math.isclose(rate, 1 - their_rate):
            detail += f"; {HINTS['dropout']}"
        op = Op(f"{path}/dropout".lstrip("/"), "dropout", Scope(path))
        yield Finding(op, "arguments", detail, position=0, changes={"p": (their_rate, round(rate, 9))})
