"""Keep the old contents of a custom op's output argument from counting as an input that has changed.

A schema says that an argument is written, but not whether it is read first. So where a tensor from before the
check differs from the golden's, the op is rerun with other contents in it to find out.
"""

from __future__ import annotations

from collections.abc import Mapping
from functools import cached_property, partial

import numpy as np
import torch
from msgspec import structs

from pytest_msprobe.frameworks.torch.replay import execute
from pytest_msprobe.frameworks.torch.replay.snapshot import Snapshot, copy_storages, view_of
from pytest_msprobe.frameworks.torch.unwatched import run_unwatched
from pytest_msprobe.trace.builder import Builder
from pytest_msprobe.trace.records import Op


class OutArguments:
    """Finds the arguments that a custom op only writes, so that their old contents are not compared."""

    def __init__(self, builder: Builder) -> None:
        self._builder = builder

    @cached_property
    def _golden_digests(self) -> set[str]:
        values = self._builder.golden.values if self._builder.golden else []
        return {value.summary.digest for value in values if value.summary}

    def ignore_unread_inputs(self, op: Op, snapshot: Snapshot, results: Mapping[str, torch.Tensor]) -> None:
        """Drop the summary of each changed input that the call has overwritten without reading it."""
        if self._builder.golden is None or snapshot.function.native:
            return
        values = self._builder.trace.values
        for slot in op.inputs.keys() & snapshot.written:
            value = values[op.inputs[slot]]
            if value.origin not in ("input", "buffer") or value.summary is None:
                continue
            if value.summary.digest in self._golden_digests:
                continue
            if run_unwatched(partial(_ignores_contents, snapshot, slot, results)):
                values[op.inputs[slot]] = structs.replace(value, summary=None)


def _ignores_contents(snapshot: Snapshot, slot: str, results: Mapping[str, torch.Tensor]) -> bool:
    """Whether the call gives the same results, bit for bit, with other contents in the argument ``slot``."""
    try:
        memories, layouts = copy_storages(snapshot)
        old = view_of(memories, layouts[slot])
        other = np.full(old.shape, 0 if old.any() else 1, old.dtype)  # 0 and 1 are valid as indices too
        tensors = execute.build_tensors(memories, layouts, {slot: other}, execute.NO_OVERRIDES)
        rerun_results = execute.read_arrays(execute.execute_snapshot(snapshot, tensors, execute.NO_OVERRIDES))
    except Exception:  # an op that refuses other contents has read them
        return False
    return all(
        name in rerun_results and rerun_results[name].tobytes() == array.tobytes()
        for name, array in execute.read_arrays(results).items()
    )
