"""Grow a trace: name its ops and summarise each distinct tensor once."""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from typing import NamedTuple

from pytest_msprobe.errors import MsprobeError
from pytest_msprobe.trace import bounds
from pytest_msprobe.trace.fingerprint import Figures, extremes_and_mean, summarise, with_statistics
from pytest_msprobe.trace.options import Options
from pytest_msprobe.trace.records import Array, Op, Scope, Summary, Trace
from pytest_msprobe.trace.selection import Selection
from pytest_msprobe.trace.shards import Piece
from pytest_msprobe.trace.stopwatch import Stopwatch
from pytest_msprobe.trace.streaming import PassingTrace


class Dropout(NamedTuple):
    """A call that was run without its dropout."""

    op: Op
    rate: float
    elements: int = 0  # how many it could have dropped, if that is known
    content: str | None = None  # their digest


class Unreadable(NamedTuple):
    """A tensor of an op whose values cannot be read."""

    op: Op
    slot: str
    dtype: str
    kind: str  # the name of its class


class Builder:
    def __init__(self, options: Options, golden: Trace | None = None, *, forgets: bool = False) -> None:
        self.options = options
        self.golden = golden
        self.forgets = forgets
        self.trace = (PassingTrace if forgets else Trace)(options=options.recorded())
        self.selection = Selection(options)
        self.step = options.first_step
        self.latest = 0  # the index of the latest op
        self.keeps_statistics = False  # only a trace that is stored can meet a msprobe dump
        self.communicates = False  # whether the run is known to involve other ranks
        self.crossings: list[tuple[str, int]] = []  # each collective's key, and how many ops came before it
        self.pieces: list[Piece] | None = None  # set to a list to have the parameters and gradients put there
        self.dropouts: list[Dropout] | None = None  # set to a list to have the calls put there
        self.unreadable: dict[tuple[str, str], Unreadable] = {}  # the first of each op in each module
        self.notes: dict[str, None] = {}
        self.stopwatch: Stopwatch | None = None  # set before the recorder is made, to have ops timed
        # A tensor with the bytes of one in the golden needs hashing and nothing more.
        self._summaries = {v.summary.digest: v.summary for v in golden.values if v.summary} if golden else {}
        self.trace.aliases = dict(golden.aliases) if golden else {}
        self._counts: dict[Hashable, int] = {}

    @property
    def has_old_golden(self) -> bool:
        """Whether the golden is from before format 5, so that the run must be seen as that one was."""
        return self.golden is not None and self.golden.version < 5

    def next_step(self) -> None:
        self.step += 1
        self._counts.clear()
        self.selection.next_step()

    def count(self, *key: Hashable) -> int:
        """How often this was asked before, in this step."""
        earlier = self._counts.get(key, 0)
        self._counts[key] = earlier + 1
        return earlier

    @property
    def counts(self) -> Mapping[Hashable, int]:
        return self._counts

    def counted(self, *key: Hashable) -> int:
        return self._counts.get(key, 0)

    def name(self, scope: Scope, base: str) -> str:
        if self.forgets and ".backward" in base:  # it holds its forward op's number, so each is a new key
            return base
        earlier = self.count("name", scope.lane, base)
        return f"{base}#{earlier}" if earlier else base

    def append(self, op: Op) -> int:
        index = self.latest = self.trace.append(op)
        if index >= bounds.OPS and not self.forgets:
            raise MsprobeError(
                f"The check is beyond the limit of {bounds.OPS:,} ops. "
                "Watch less with steps=, modules= or ops=."
            )
        return index

    def known(self, digest: str) -> Summary | None:
        """The summary, if it takes no look at the elements."""
        found = self._summaries.get(digest)
        if found is None and self.options.store == "checksum":
            found = Summary(digest)
            if not self.forgets:
                self._summaries[digest] = found
        return found

    def learn(self, digest: str, flat: Array, dtype: str) -> Summary:
        if not self.keeps_statistics or not flat.size:
            return self.remember(summarise(flat, dtype, digest))
        figures: Figures = []
        summary = summarise(flat, dtype, digest, figures)
        return self.remember(with_statistics(summary, *extremes_and_mean(flat, dtype, figures)))

    def remember(self, summary: Summary) -> Summary:
        self._summaries[summary.digest] = summary
        return summary

    def note(self, text: str) -> None:
        self.notes[text] = None
