"""Note the ops that take or give a tensor subclass whose values cannot be read."""

from __future__ import annotations

from collections.abc import Mapping

from pytest_msprobe.frameworks.torch import subclasses
from pytest_msprobe.frameworks.torch.capture.reading import Reading
from pytest_msprobe.trace.builder import Builder, UnreadableTensor
from pytest_msprobe.trace.records import Op


def note_unreadable_tensors(builder: Builder, op: Op, readings: Mapping[str, Reading]) -> None:
    """Tell the builder of each of the op's tensors that cannot be read, once for each op and module."""
    if op.phase == "backward" and op.kind == "op":  # its forward op has been noted
        return
    for slot, reading in readings.items():
        if reading.digest is not None or not subclasses.is_wrapper(tensor := reading.tensor):
            continue
        if builder.options.store != "structure" and not subclasses.is_placeholder(tensor):
            found = UnreadableTensor(op, slot, reading.form.dtype, type(tensor).__name__)
            builder.unreadable.setdefault((op.op, op.scope.module), found)
