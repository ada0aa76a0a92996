"""Decide when a training step is over, for a program that does not say so."""

from __future__ import annotations

from collections.abc import Callable

Held = frozenset[str]  # the names of an optimizer's parameters


class StepCounter:
    """A step is over once its optimizers have updated and the next training pass begins.

    What follows an update, such as a scheduler, a weight average or an evaluation, stays in its step.
    ``others_wait`` says whether some optimizer holds other parameters than those given.
    """

    def __init__(self, end_step: Callable[[], None], others_wait: Callable[[Held], bool]) -> None:
        self._end_step = end_step
        self._others_wait = others_wait
        self._updated: dict[str, Held] = {}  # by optimizer, in this step
        self._expected: dict[str, Held] | None = None  # the same of the last step
        self._has_pass = False

    @property
    def has_begun(self) -> bool:
        """Whether this step has had a training pass or an update."""
        return self._has_pass or bool(self._updated)

    def before_pass(self) -> None:
        if self._is_complete():
            self._end()
        self._has_pass = True

    def before_update(self, optimizer: str, held: Held) -> None:
        """No optimizer updates twice in a step, even if another that was expected has not come."""
        if self._has_updated(optimizer, held):
            self._end()
        self._updated[optimizer] = held

    def after_update(self) -> None:
        """Code that calls no module has no pass to wait for."""
        if not self._has_pass and self._is_complete():
            self._end()

    def _has_updated(self, optimizer: str, held: Held) -> bool:
        return optimizer in self._updated or held in self._updated.values()

    def _is_complete(self) -> bool:
        if not self._updated:
            return False
        if self._expected is None:
            return not self._others_wait(frozenset[str]().union(*self._updated.values()))
        return all(self._has_updated(optimizer, held) for optimizer, held in self._expected.items())

    def _end(self) -> None:
        self._expected = self._updated
        self._updated = {}
        self._has_pass = False
        self._end_step()
