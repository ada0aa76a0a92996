"""What a check asks of a recorder, to tell whether an op is left without a verdict."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from pytest_msprobe.frameworks.protocol import CapturedCall, Sink
from pytest_msprobe.judge.skips import Skip, SkipReason
from pytest_msprobe.judge.unverified import UnverifiedOps


@dataclass
class Inspection:
    """Lets a check ask the adapter which ops its reruns have not verified.

    A sink offers one as its attribute ``inspection``, and a recorder fills it in when it is made.
    """

    unverified: UnverifiedOps
    # Given a call that was rerun by its own code, it returns why that does not verify the call, or None
    # if it does. Call it with recording paused.
    why_unproven: Callable[[CapturedCall], SkipReason | None] = lambda _: SkipReason(Skip.NO_REFERENCE)


def inspection_of(sink: Sink) -> Inspection | None:
    """Return the sink's ``Inspection``, or None if it does not track unverified ops."""
    found: Inspection | None = getattr(sink, "inspection", None)
    return found
