"""Tell a check which op has raised, and how to call it again."""

from __future__ import annotations

from functools import partial

from msgspec.structs import replace

from pytest_msprobe.frameworks.nonfinite_events import HearsErrors
from pytest_msprobe.frameworks.torch.capture.backward import Backward, replay_of
from pytest_msprobe.frameworks.torch.capture.recorder import Call, Recorder
from pytest_msprobe.frameworks.torch.replay.call import Replay
from pytest_msprobe.trace.slots import gradient_slot


def in_forward(recorder: Recorder, call: Call | None, error: Exception) -> None:
    if call is not None and call.watched and isinstance(recorder.sink, HearsErrors):
        snapshot = call.snapshot and replace(call.snapshot, written=tuple(call.declared))
        recorder.sink.raised(call.op, error, partial(Replay, snapshot, {}) if snapshot else None, ["out"])


def in_backward(recorder: Recorder, backward: Backward, error: Exception) -> None:
    """The call whose nodes have been given their gradients, and have not all returned."""
    if backward.pending and isinstance(recorder.sink, HearsErrors):
        group = next(reversed(backward.pending))
        op = replace(group.op, name=f"{group.op.name}.backward", phase="backward")
        snapshot = group.snapshot
        offer = partial(replay_of, snapshot, dict(group.incoming), {}) if snapshot else None
        recorder.sink.raised(
            op, error, offer, [gradient_slot(s) for s in snapshot.needs_grad] if snapshot else []
        )
