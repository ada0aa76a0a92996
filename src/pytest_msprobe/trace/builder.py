"""Grow a trace: name its ops and summarise each distinct tensor once."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Iterable

from pytest_msprobe.trace.fingerprint import summarise
from pytest_msprobe.trace.options import Options
from pytest_msprobe.trace.passing import PassingTrace
from pytest_msprobe.trace.records import Array, Scope, Summary, Trace
from pytest_msprobe.trace.selection import Selection


class Builder:
    def __init__(self, options: Options, known: Iterable[Summary] = (), *, forgets: bool = False) -> None:
        self.options, self.forgets = options, forgets
        self.trace = (PassingTrace if forgets else Trace)(options=options.recorded())
        self.selection = Selection(options)
        self.step = 0
        self.notes: dict[str, None] = {}
        # A tensor with the bytes of one in the golden needs hashing and nothing more.
        self._summaries = {summary.digest: summary for summary in known}
        self._counts: Counter[Hashable] = Counter()

    def next_step(self) -> None:
        self.step += 1
        self._counts.clear()
        self.selection.next_step()

    def count(self, *key: Hashable) -> int:
        """How often this was asked before, in this step."""
        self._counts[key] += 1
        return self._counts[key] - 1

    def name(self, scope: Scope, base: str) -> str:
        if self.forgets and ".backward" in base:  # it holds its forward op's number, so each is a new key
            return base
        earlier = self.count("name", scope.lane, base)
        return f"{base}#{earlier}" if earlier else base

    def summary(self, digest: str | None, flat: Array | None, dtype: str) -> Summary | None:
        if digest is None or flat is None:
            return None
        if self.forgets:
            return Summary(digest)
        if digest not in self._summaries:
            plain = self.options.store == "checksum"
            self._summaries[digest] = Summary(digest) if plain else summarise(flat, dtype, digest)
        return self._summaries[digest]

    def note(self, text: str) -> None:
        self.notes[text] = None
