"""A tensor that leaps out of its own history. docs/internals/tolerances-training.md explains each number."""

from __future__ import annotations

import math
from collections import Counter, defaultdict, deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from statistics import median

from pytest_msprobe.tools.monitor.samples import TensorSample

_WINDOW = 10
_SETTLED = 5  # how many values make a history
_LASTING = 3
_AT_ONCE = 5  # more is asked of a single value: a last batch of 1 in place of 256 has 16 times the noise
_WITNESS = "activation_gradient"  # it varies with the size of the batch, so it only shows where a jump began


@dataclass(frozen=True)
class Jump:
    sample: TensorSample  # the first tensor of its pass to have grown
    usual: float
    others: int


@dataclass
class _Series:
    recent: deque[float] = field(default_factory=lambda: deque(maxlen=_WINDOW))
    peak: float = 0.0
    high: list[float] = field(default_factory=list)  # kept out of the history while they may be a fault
    onset: Jump | None = None

    def accept(self, size: float) -> None:
        self.recent.extend([*self.high, size])
        self.peak = max(self.peak, size, *self.high)
        self.high = []
        self.onset = None


class Jumps:
    def __init__(self, factor: float) -> None:
        self._factor = factor
        self._series: dict[tuple[str, str, int], _Series] = defaultdict(_Series)

    def judge(self, samples: Sequence[TensorSample]) -> list[Jump]:
        """Takes the tensors of one pass or one update, in the order in which they were made."""
        calls: Counter[tuple[str, str]] = Counter()
        known: list[tuple[TensorSample, _Series]] = []
        for sample in samples:
            calls[key := (sample.kind, sample.name)] += 1
            if sample.figures.finite and sample.figures.norm:  # a zero says nothing about a scale
                series = self._series[(*key, calls[key])]
                if len(series.recent) >= (1 if sample.kind == "weight" else _SETTLED):
                    known.append((sample, series))
                else:
                    series.accept(sample.figures.rms)
        peers = [series for sample, series in known if sample.kind != _WITNESS]
        typical = median(max(series.recent) for series in peers) if peers else 0.0
        # A tensor that was next to nothing, being noise or initialised to zero, is free to wake up.
        floor = 0.01 * typical if known and "gradient" in known[0][0].kind else max(0.25 * typical, 0.01)
        growth = []
        for sample, series in known:
            usual = max(*series.recent, 0.0 if sample.kind == _WITNESS else floor)
            growth.append((sample, usual, sample.figures.rms / usual))
        # A hard batch lifts all gradients together, as far back up as they have ever been.
        common = max(1.0, median([ratio for sample, _, ratio in growth if sample.kind != _WITNESS] or [1.0]))
        found = []
        for (sample, usual, ratio), (_, series) in zip(growth, known, strict=True):
            excess = sample.figures.rms / min(usual * common, max(series.peak, usual))
            limit = self._factor * (1 if len(series.recent) >= _SETTLED else _AT_ONCE)
            if sample.kind == _WITNESS or excess <= limit:
                series.accept(sample.figures.rms)
                continue
            series.high.append(sample.figures.rms)
            series.onset = series.onset or self._source(growth, ratio)
            if len(series.high) >= _LASTING or excess > self._factor * _AT_ONCE:
                found.append(series.onset)
                series.accept(series.high.pop())
        return found

    def _source(self, growth: list[tuple[TensorSample, float, float]], ratio: float) -> Jump:
        least = min(ratio, max(self._factor / 2, math.sqrt(ratio)))
        grown = [(sample, size) for sample, size, own in growth if own >= least]
        return Jump(*grown[0], len(grown) - 1)
