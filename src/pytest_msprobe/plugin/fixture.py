"""The object behind the ``msprobe`` fixture."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, TypeVar

from pytest_msprobe.errors import MsprobeError
from pytest_msprobe.plugin.checks import Checks

if TYPE_CHECKING:
    from pytest_msprobe.checks.golden import GoldenCheck

Model = TypeVar("Model")


class Msprobe:
    def __init__(self, checks: Checks) -> None:
        self._checks = checks

    def __repr__(self) -> str:
        return "<msprobe>"

    def golden(
        self,
        model: object = None,
        *,
        name: str | None = None,
        tolerance: object = None,
        strict: bool = False,
        **capture: Any,
    ) -> GoldenCheck:
        """Watch a ``with`` block: record it under --msprobe-golden, and otherwise judge it op by op.

        ``model`` is a module, a list or dict of modules, or nothing for plain functions. ``capture`` takes
        level, store, ops, modules, between, phase, tokens, tensors, dropout and deterministic.
        """
        __tracebackhide__ = True
        try:
            return self._checks.new(model, name, tolerance, strict, capture)
        except MsprobeError as error:
            raise error.with_traceback(None) from None

    def wrap(self, model: Model, **options: Any) -> Model:
        """The same check as ``golden``, from now to the end of the test. Returns the model itself."""
        __tracebackhide__ = True
        self._checks.keep_open(self.golden(model, **options))
        return model

    def register_op(self, owner: object, name: str) -> None:
        """Record the function ``owner.name`` as one op in this test's later checks."""
        __tracebackhide__ = True
        self._checks.register(owner, name)
