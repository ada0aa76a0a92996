"""What a check asks of a recorder, to tell whether an op is left without a verdict."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from pytest_msprobe.frameworks.protocol import Call, Sink
from pytest_msprobe.judge.unverified import UnverifiedOps

OPAQUE = "it has no reference, and its own kernel cannot vouch for it"
NARROW = "the baseline has no wider kernel for it, and its own cannot vouch for it"


@dataclass
class Inspection:
    """A check offers one as its attribute ``inspection``, and a recorder fills it in when it is made."""

    unverified: UnverifiedOps
    # For a call that was redone by its own code: why that proves nothing, if so. Use it aside.
    why_unproven: Callable[[Call], str] = lambda _: OPAQUE


def inspection_of(sink: Sink) -> Inspection | None:
    found: Inspection | None = getattr(sink, "inspection", None)
    return found
