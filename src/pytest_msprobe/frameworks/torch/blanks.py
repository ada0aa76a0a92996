"""Which elements of an ``empty`` tensor have been written since. The others must never be compared."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from numpy.lib.stride_tricks import as_strided

from pytest_msprobe.frameworks.torch import host
from pytest_msprobe.frameworks.torch.reading import Reading
from pytest_msprobe.trace.records import Array


def mark_written(reading: Reading, index: Any, *, whole: bool) -> None:
    memory, tensor = reading.memory, reading.tensor
    if whole and index is ...:
        memory.blank, memory.written = False, None
        return
    if memory.written is None:
        memory.written = np.zeros(tensor.untyped_storage().nbytes() // tensor.element_size(), bool)
    if (flags := _flags(reading)) is not None:
        torch.from_numpy(flags)[index] = True
        memory.blank = not memory.written.all()


def is_blank(reading: Reading) -> bool:
    if not reading.memory.blank or 0 in reading.form.shape:
        return False
    flags = _flags(reading)
    return flags is None or not flags.all()


def _flags(reading: Reading) -> Array | None:
    written, form, stride = reading.memory.written, reading.form, reading.tensor.stride()
    if written is None or host.extent(form.shape, stride, form.offset) > written.size:
        return None
    return as_strided(written[form.offset :], form.shape, stride)
