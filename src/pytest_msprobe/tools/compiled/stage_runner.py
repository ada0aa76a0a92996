"""Run a model, or a piece of its graph, through one stage, and judge what comes out."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property

from pytest_msprobe.judge.rules import Rule
from pytest_msprobe.tools.compiled import stages
from pytest_msprobe.tools.compiled.judge import NEAR_TIES, SAME_BITS, Judged, Ties, Yardstick
from pytest_msprobe.tools.compiled.program import Program, Results
from pytest_msprobe.tools.compiled.stages import Run
from pytest_msprobe.tools.compiled.subgraph import Piece
from pytest_msprobe.trace.dtypes import EPS32, eps_of
from pytest_msprobe.trace.slots import is_gradient_slot


@dataclass
class Attempt:
    run: Run
    judged: dict[str, Judged] = field(default_factory=dict)
    piece: Piece | None = None

    @property
    def wrong(self) -> list[str]:
        """Results before gradients."""
        failed = (slot for slot, judged in self.judged.items() if judged.outcome.failed)
        return sorted(failed, key=lambda slot: is_gradient_slot(slot))

    @property
    def _grounds(self) -> set[str]:
        return {judged.outcome.ruling.rule for judged in self.judged.values() if judged.outcome.ruling}

    @property
    def tied(self) -> bool:
        """Whether a result passes only because near ties could explain it."""
        return NEAR_TIES in self._grounds

    @property
    def same_bits(self) -> bool:
        return self._grounds <= {SAME_BITS}

    @property
    def failed(self) -> bool:
        return self.run.error is not None or bool(self.wrong)


class Bench:
    """``eps`` is the coarsest rounding inside the program, as far as that is known."""

    def __init__(self, program: Program, eager: Results, eps: float, *, apart: bool = False) -> None:
        self.program = program
        self._eager = eager
        self._apart = apart
        self.eps = max([eps, *(eps_of(array.dtype.name) for array in eager.values())]) or EPS32

    def _plainly(self, *, precise: bool, nudge: float = 0.0, draw: int = 0) -> Results | None:
        with stages.uncompiled(), suppress(Exception):  # the CPU may lack a kernel, or float64
            return self.program.instance(precise=precise, nudge=nudge, draw=draw).run()
        return None

    @cached_property
    def exact(self) -> Results | None:
        return self._plainly(precise=True)

    @cached_property
    def _yardstick(self) -> Yardstick:
        """Nudged inputs stand for the rounding inside, which in a single call is that of float32."""
        precise = self.exact is not None
        size = 8 * min(self.eps, EPS32) if precise and (self._apart or self.eps <= EPS32) else self.eps / 2
        return Yardstick(
            self._eager,
            self.exact,
            lambda draw: self._plainly(precise=precise, nudge=size, draw=draw),
            self.eps,
        )

    def judge(
        self, run: Run, ties: Ties | None, rule_of: Callable[[str, str], Rule | None] = lambda *_: None
    ) -> Attempt:
        return Attempt(run, {} if run.error else self._yardstick.judge(run.results, ties, rule_of))
