"""Make a port and its reference alike in all but their code."""

from __future__ import annotations

import math
from collections.abc import Iterator

from pytest_msprobe.frameworks.protocol import Framework
from pytest_msprobe.judge.run.port.dialects import HINTS, is_statistic
from pytest_msprobe.judge.verdict import Finding, Verdict
from pytest_msprobe.tools.compare.weights import paired, varied
from pytest_msprobe.trace.records import Op, Scope
from pytest_msprobe.trace.renaming import Renaming

Copy = tuple[Framework, object]


def make_alike(port: Copy, reference: Copy, *, renaming: Renaming, backward: bool) -> Verdict:
    """Returns what is known before either has run."""
    (ours, model) = port
    (theirs, original) = reference
    known = Verdict()
    theirs.load(original, varied(theirs.weights(original)))
    weights = theirs.weights(original)
    ours.load(model, paired(ours.weights(model), weights, renaming, backward=backward))
    # torch's modules start in training mode, and MindSpore's cells do not.
    mode = theirs.training(original)
    switched = mode is not None and ours.training(model, mode) not in (mode, None)
    if switched and any(is_statistic(weight.names[0]) for weight in weights):
        known.notes.append(
            f"the port was run in {'training' if mode else 'inference'} mode, as its reference is"
        )
    if mode:
        rates = {renaming.renamed(path): rate for path, rate in theirs.dropouts(original).items()}
        known.findings += _other_rates(ours.dropouts(model), rates)
    return known


def _other_rates(ours: dict[str, float], theirs: dict[str, float]) -> Iterator[Finding]:
    """Dropout is off while they run."""
    for path, rate in ours.items():
        if not math.isclose(rate, old := theirs.get(path, rate)):
            op = Op(f"{path}/dropout".lstrip("/"), "dropout", Scope(path))
            hint = f"; {HINTS['dropout']}" * math.isclose(rate, 1 - old)
            changes = {"p": (old, round(rate, 9))}
            yield Finding(op, "arguments", f"the reference drops at another rate{hint}", 0, changes=changes)
