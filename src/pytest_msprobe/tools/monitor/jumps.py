"""Find a tensor that suddenly grows far beyond its own history.

A tensor's size is its root mean square. docs/internals/tolerances-training.md states the rules.
"""

from __future__ import annotations

import math
from collections import Counter, defaultdict, deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from statistics import median
from typing import NamedTuple

from pytest_msprobe.tools.monitor.samples import TensorSample

# A tensor's usual size is the largest of this many. That spans a large batch that recurs every few steps,
# and forgets the large gradients with which training starts.
_WINDOW = 10
# The first sizes of a run swing widely, so an activation or a gradient is judged only after this many.
_MIN_HISTORY = 5
# Growth is a fault once it has lasted this many passes. One or two hard batches are none.
_LASTING_PASSES = 3
# A single pass must exceed the limit this many times: a last batch of 1, not 256, has 16 times the noise.
_SINGLE_PASS_FACTOR = 5
# A tensor that was next to nothing is free to grow, so its usual size counts as at least a share of the
# median of its peers. The gradients of one model differ far more in size than its weights or activations.
_GRADIENT_FLOOR_SHARE = 0.01  # for a gradient that was mere noise
_VALUE_FLOOR_SHARE = 0.25  # for a bias or a layer that starts at zero
_VALUE_FLOOR = 0.01  # for a model in which most weights start near zero


@dataclass(frozen=True)
class Jump:
    """A sudden growth, named by the first tensor of its pass that grew."""

    sample: TensorSample
    usual: float  # that tensor's size in the steps before
    followers: int  # how many later tensors of the pass grew too


@dataclass
class _SizeHistory:
    """The sizes that one tensor has had."""

    recent: deque[float] = field(default_factory=lambda: deque(maxlen=_WINDOW))
    peak: float = 0.0  # the largest size of the whole run
    suspect: list[float] = field(default_factory=list)  # sizes that are held back while they may be a fault
    onset: Jump | None = None  # where the suspect sizes began

    def accept(self, size: float) -> None:
        """Take this size, and the suspect ones before it, as normal from now on."""
        self.recent.extend([*self.suspect, size])
        self.peak = max(self.peak, size, *self.suspect)
        self.suspect = []
        self.onset = None


class _Growth(NamedTuple):
    """One tensor's size in this pass, against its usual size."""

    sample: TensorSample
    history: _SizeHistory
    usual: float
    ratio: float


class JumpDetector:
    """Keeps each tensor's sizes, and finds those that grow by more than ``factor``."""

    def __init__(self, factor: float) -> None:
        self._factor = factor
        # The key is a tensor's kind, its name, and which call of its module within the pass made it.
        self._histories: dict[tuple[str, str, int], _SizeHistory] = defaultdict(_SizeHistory)

    def judge(self, samples: Sequence[TensorSample]) -> list[Jump]:
        """Return the jumps among the tensors of one pass or update, given in the order of their making."""
        growths = _measure_growth(self._select_with_history(samples))
        # A hard batch lifts all gradients together, as far back up as they have ever been.
        ratios = [growth.ratio for growth in growths if _can_raise_alarm(growth.sample)]
        common_ratio = max(1.0, median(ratios or [1.0]))
        jumps = []
        for sample, history, usual, ratio in growths:
            size = sample.stats.rms
            excess = size / min(usual * common_ratio, max(history.peak, usual))
            single_pass_limit = self._factor * _SINGLE_PASS_FACTOR
            limit = self._factor if len(history.recent) >= _MIN_HISTORY else single_pass_limit
            if not _can_raise_alarm(sample) or excess <= limit:
                history.accept(size)
                continue
            history.suspect.append(size)
            history.onset = history.onset or self._find_onset(growths, ratio)
            if len(history.suspect) >= _LASTING_PASSES or excess > single_pass_limit:
                jumps.append(history.onset)
                history.accept(history.suspect.pop())
        return jumps

    def _select_with_history(
        self, samples: Sequence[TensorSample]
    ) -> list[tuple[TensorSample, _SizeHistory]]:
        """Return the samples whose history is long enough to judge by. Add the others to their histories."""
        calls: Counter[tuple[str, str]] = Counter()
        selected = []
        for sample in samples:
            key = (sample.kind, sample.name)
            calls[key] += 1
            if not (sample.stats.finite and sample.stats.norm):  # A zero says nothing about a scale.
                continue
            history = self._histories[(*key, calls[key])]
            needed = 1 if sample.kind == "weight" else _MIN_HISTORY
            if len(history.recent) >= needed:
                selected.append((sample, history))
            else:
                history.accept(sample.stats.rms)
        return selected

    def _find_onset(self, growths: list[_Growth], ratio: float) -> Jump:
        """Find the first tensor of the pass that has a real part in a growth by ``ratio``.

        That is one that grew by the root of the ratio, and by half the factor. This only chooses whom to
        blame, and does not decide whether there is a fault.
        """
        least = min(ratio, max(self._factor / 2, math.sqrt(ratio)))
        grown = [growth for growth in growths if growth.ratio >= least]
        return Jump(grown[0].sample, grown[0].usual, followers=len(grown) - 1)


def _can_raise_alarm(sample: TensorSample) -> bool:
    """Whether its growth counts. An activation's gradient varies with the batch, so it only locates jumps."""
    return sample.kind != "activation_gradient"


def _measure_growth(known: list[tuple[TensorSample, _SizeHistory]]) -> list[_Growth]:
    """Set each tensor of a pass against its usual size."""
    peer_sizes = [max(history.recent) for sample, history in known if _can_raise_alarm(sample)]
    typical = median(peer_sizes) if peer_sizes else 0.0
    if known and "gradient" in known[0][0].kind:
        floor = _GRADIENT_FLOOR_SHARE * typical
    else:
        floor = max(_VALUE_FLOOR_SHARE * typical, _VALUE_FLOOR)
    growths = []
    for sample, history in known:
        usual = max(*history.recent, floor if _can_raise_alarm(sample) else 0.0)
        growths.append(_Growth(sample, history, usual, sample.stats.rms / usual))
    return growths
