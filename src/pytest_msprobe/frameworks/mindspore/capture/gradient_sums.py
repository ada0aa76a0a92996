"""Check the additions that autograd makes, unseen, when several gradients flow into one tensor."""

from __future__ import annotations

from collections.abc import Sequence

import mindspore as ms

from pytest_msprobe.frameworks.autograd_calls import HiddenCall, HiddenSink
from pytest_msprobe.frameworks.mindspore.environment import run_unwatched
from pytest_msprobe.frameworks.mindspore.replay.call import Replay
from pytest_msprobe.frameworks.mindspore.replay.snapshot import Callee, Snapshot, run_snapshot
from pytest_msprobe.judge.call.gradient_sums import is_chain_of_adds
from pytest_msprobe.trace.records import Array, Op, Value


def is_in_doubt(total: Array, parts: Sequence[Array]) -> bool:
    """Whether ``total`` is something other than what correctly rounded additions of the parts give."""
    alike = all((part.dtype, part.shape) == (total.dtype, total.shape) for part in parts)
    return len(parts) > 1 and alike and not is_chain_of_adds(total, parts)


def check_sum(sink: HiddenSink, owner: Op, parts: Sequence[Array]) -> None:
    """Add the parts again on the device, and have that addition judged if it is in doubt too.

    The sum that autograd made cannot be judged itself, since a hook may have changed it unseen.
    """
    if not sink.is_wanted():
        return
    if len(parts) == 2:
        callee = Callee({"0": None, "1": None}, function=ms.ops.add)
        arrays = {"0": parts[0], "1": parts[1]}
    else:
        callee = Callee({"0": [None] * (len(parts) - 1), "1": None}, function=sum)
        arrays = {f"0.{n}": part for n, part in enumerate(parts[1:])} | {"1": parts[0]}
    snapshot = Snapshot("add", callee, arrays, (), owner.device)
    results = run_unwatched(lambda: run_snapshot(snapshot))
    if is_in_doubt(results["out"], parts):
        form = Value(parts[0].dtype.name, parts[0].shape)
        sink.check(
            HiddenCall(owner, "add", dict.fromkeys(arrays, form), {"out": form}, Replay(snapshot, results))
        )
