"""Judge a compiled run of a model, or of a subgraph, against the same program in eager mode."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property

from pytest_msprobe.judge.rules import Rule
from pytest_msprobe.tools.compiled import stages
from pytest_msprobe.tools.compiled.judge import (
    NEAR_TIES,
    SAME_BITS,
    CompiledJudge,
    JudgedResult,
    TieAllowance,
)
from pytest_msprobe.tools.compiled.program import Program, Results
from pytest_msprobe.tools.compiled.stages import CompiledRun
from pytest_msprobe.tools.compiled.subgraph import Subgraph
from pytest_msprobe.trace.dtypes import EPS32, eps_of
from pytest_msprobe.trace.slots import is_gradient_slot


@dataclass
class JudgedRun:
    """A compiled run with the judgement of each result. ``subgraph`` is None for the whole model."""

    run: CompiledRun
    judged: dict[str, JudgedResult] = field(default_factory=dict)
    subgraph: Subgraph | None = None

    @property
    def wrong(self) -> list[str]:
        """The slots that failed, with outputs before gradients."""
        failed = (slot for slot, judged in self.judged.items() if judged.outcome.failed)
        return sorted(failed, key=is_gradient_slot)

    @property
    def _rules_applied(self) -> set[str]:
        return {judged.outcome.ruling.rule for judged in self.judged.values() if judged.outcome.ruling}

    @property
    def tied(self) -> bool:
        """Whether a result passes only because near ties could explain it."""
        return NEAR_TIES in self._rules_applied

    @property
    def same_bits(self) -> bool:
        """Whether every result that was compared is bit for bit that of eager mode."""
        return self._rules_applied <= {SAME_BITS}

    @property
    def failed(self) -> bool:
        return self.run.error is not None or bool(self.wrong)


class EagerReference:
    """What a program gives in eager mode, as it is and in float64, for judging its compiled runs.

    ``eps`` is the coarsest rounding inside the program, as far as that is known. ``independent`` says that
    it is a subgraph of calls that do not feed each other.
    """

    def __init__(self, program: Program, eager: Results, eps: float, *, independent: bool = False) -> None:
        self.program = program
        self._eager = eager
        self._independent = independent
        self.eps = max([eps, *(eps_of(array.dtype.name) for array in eager.values())]) or EPS32

    def _run_eagerly(self, *, precise: bool, nudge: float = 0.0, draw: int = 0) -> Results | None:
        """Run the program uncompiled, or return None if it cannot run in that way."""
        with stages.force_eager_mode(), suppress(Exception):  # the CPU may lack a kernel, or float64
            return self.program.instance(precise=precise, nudge=nudge, draw=draw).run()
        return None

    @cached_property
    def exact(self) -> Results | None:
        """The results on the CPU in float64, or None if the program does not run there."""
        return self._run_eagerly(precise=True)

    @cached_property
    def _judge(self) -> CompiledJudge:
        """The judge of results, which measures the program's sensitivity by nudging its inputs.

        The nudge stands for the rounding inside the program. Within a single call, that is float32's.
        """
        precise = self.exact is not None
        if precise and (self._independent or self.eps <= EPS32):
            size = 8 * min(self.eps, EPS32)
        else:
            size = self.eps / 2
        return CompiledJudge(
            self._eager,
            self.exact,
            lambda draw: self._run_eagerly(precise=precise, nudge=size, draw=draw),
            self.eps,
        )

    def judge(
        self,
        run: CompiledRun,
        ties: TieAllowance | None,
        rule_of: Callable[[str, str], Rule | None] = lambda *_: None,
    ) -> JudgedRun:
        """Judge each result of a run. ``rule_of`` gives the user's rule for a slot and a dtype."""
        if run.error:
            return JudgedRun(run)
        return JudgedRun(run, self._judge.judge(run.results, ties, rule_of))
