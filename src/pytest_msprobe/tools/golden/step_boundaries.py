"""Decide when a training step is over, for a program that does not say so."""

from __future__ import annotations

from collections.abc import Callable

ParameterNames = frozenset[str]  # the names of an optimizer's parameters


class StepCounter:
    """Ends a step once its optimizers have updated and the next training pass begins.

    What follows an update, such as a scheduler, a weight average or an evaluation, stays in its step.
    ``has_other_optimizer`` says whether some optimizer holds parameters other than those given.
    """

    def __init__(
        self, end_step: Callable[[], None], has_other_optimizer: Callable[[ParameterNames], bool]
    ) -> None:
        self._end_step = end_step
        self._has_other_optimizer = has_other_optimizer
        self._updated: dict[str, ParameterNames] = {}  # by optimizer, in this step
        self._expected: dict[str, ParameterNames] | None = None  # the same for the last step
        self._has_pass = False

    @property
    def has_begun(self) -> bool:
        """Whether this step has had a training pass or an update."""
        return self._has_pass or bool(self._updated)

    def before_pass(self) -> None:
        """Note that a training pass begins, which ends the last step if all its updates were made."""
        if self._is_complete():
            self._end()
        self._has_pass = True

    def before_update(self, optimizer: str, parameters: ParameterNames) -> None:
        """Note an update. An optimizer's second update ends the step, even if another's is missing."""
        if self._has_updated(optimizer, parameters):
            self._end()
        self._updated[optimizer] = parameters

    def after_update(self) -> None:
        """End a complete step at once if it had no pass, as in code that calls no module."""
        if not self._has_pass and self._is_complete():
            self._end()

    def _has_updated(self, optimizer: str, parameters: ParameterNames) -> bool:
        """Whether this optimizer, or another with the same parameters, has updated in this step."""
        return optimizer in self._updated or parameters in self._updated.values()

    def _is_complete(self) -> bool:
        """Whether all optimizers have updated: those of the last step, or at first all that exist."""
        if not self._updated:
            return False
        if self._expected is None:
            return not self._has_other_optimizer(frozenset[str]().union(*self._updated.values()))
        return all(
            self._has_updated(optimizer, parameters) for optimizer, parameters in self._expected.items()
        )

    def _end(self) -> None:
        self._expected = self._updated
        self._updated = {}
        self._has_pass = False
        self._end_step()
