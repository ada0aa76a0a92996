"""The monitor: follow a training run, and judge it by its own history."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pytest_msprobe import frameworks
from pytest_msprobe.check.lifecycle import Check, Session
from pytest_msprobe.check.setup import Setup
from pytest_msprobe.errors import MsprobeError, suggest_choice
from pytest_msprobe.frameworks.both import owner_of
from pytest_msprobe.frameworks.protocol import RecorderContext
from pytest_msprobe.report.model import Report
from pytest_msprobe.tools.monitor import history
from pytest_msprobe.tools.monitor.alarms import DEFAULT_HUGE, DEFAULT_JUMP, Alarms
from pytest_msprobe.tools.monitor.run import MonitoredRun
from pytest_msprobe.tools.monitor.samples import TensorSample

if TYPE_CHECKING:
    import pandas as pd

TARGETS = ("activations", "gradients", "weights", "moments", "updates", "signs", "collectives")
# Each option's default, and the number that it must exceed.
_LIMITS = {"huge": (DEFAULT_HUGE, 0), "jump": (DEFAULT_JUMP, 1)}


class _MonitorSession(Session):
    """Follows a training run through its framework's hooks. It records no ops."""

    def __init__(self, setup: Setup, run: MonitoredRun, watch: frozenset[str]) -> None:
        self._context = setup.context
        self._run = run
        self._watch = watch
        self._hooks = ExitStack()

    def start(self, resources: ExitStack, *, watched: bool) -> None:
        """Measure the model as it is, and install the hooks that ``watch=`` needs."""
        run = self._run
        run.begin()
        following = run.observed_training.reporting_to(
            run,
            calls="activations" in self._watch,
            passes="gradients" in self._watch,
            collectives="collectives" in self._watch,
        )
        self._hooks.enter_context(following)
        resources.callback(self._release_run)

    def _release_run(self) -> None:
        """Let go of the model, since the user may keep the handle for its history."""
        del self._run

    def step(self, loss: object) -> None:
        """End a step, and record its loss. Until this is called, each update of the optimizer ends one."""
        __tracebackhide__ = True
        if loss is not None:
            self.save(loss, "loss")
        self._run.end_step()

    def save(self, value: object, name: str) -> None:
        """Add a tensor, array, number or nest of them to the history."""
        __tracebackhide__ = True
        try:
            self._run.save(value, name)
        except MsprobeError as error:
            raise error.with_traceback(None) from None

    def _stop_following(self) -> None:
        try:
            self._hooks.close()
        finally:
            self._run.open = False

    def finish(self) -> Report:
        self._stop_following()
        return self._run.conclude(self._context.environment())

    def abort(self, error: BaseException) -> Report | None:
        """Report an alarm that may explain the error, such as a failed assertion that the loss is finite."""
        self._stop_following()
        if isinstance(error, Exception):
            with suppress(MsprobeError):
                report = self._run.conclude(self._context.environment())
                if report.culprit and report.culprit.cause != "stuck":
                    return report
        return None


class Monitor(Check):
    """The handle of a monitor, which also gives the history of the run."""

    def __init__(self, setup: Setup, run: MonitoredRun, watch: frozenset[str]) -> None:
        super().__init__(setup, _MonitorSession(setup, run, watch))
        self._samples = run.log.samples

    @property
    def history(self) -> pd.DataFrame:
        """A table with a row for each tensor that has been seen so far."""
        return history.to_dataframe(self._samples)

    def to_csv(self, path: str | os.PathLike[str]) -> None:
        """Write the history as a CSV file."""
        __tracebackhide__ = True
        self._export_history("to_csv", history.write_csv, path)

    def to_tensorboard(self, folder: str | os.PathLike[str]) -> None:
        """Write the history as TensorBoard events into a folder."""
        __tracebackhide__ = True
        self._export_history("to_tensorboard", history.write_events, folder)

    def _export_history(
        self, method: str, write: Callable[[Sequence[TensorSample], Path], None], path: object
    ) -> None:
        """Write the history with ``write``, and word any failure as one of the public ``method``."""
        __tracebackhide__ = True
        if not isinstance(path, str | os.PathLike) or not str(path) or "\0" in str(path):
            raise MsprobeError(f"{method}() takes a path, not {path!r}.")
        try:
            write(self._samples, Path(path).expanduser())
        except OSError as error:
            why = f"{method}() cannot write {Path(path).name}: {error.strerror}. Choose another path."
            raise MsprobeError(why) from None
        except MsprobeError as error:
            raise error.with_traceback(None) from None


def _parse_watch(given: object) -> frozenset[str]:
    items = [given] if isinstance(given, str) else given
    if not isinstance(items, list | tuple | set | frozenset) or not items:
        raise MsprobeError(f"watch= takes one or several of {', '.join(map(repr, TARGETS))}, not {given!r}.")
    for item in items:
        if not isinstance(item, str) or item not in TARGETS:
            raise MsprobeError(f"watch= does not know {item!r}. {suggest_choice(item, TARGETS)}")
    return frozenset(items)


def _parse_limit(key: str, options: Mapping[str, Any]) -> float:
    default, least = _LIMITS[key]
    value = options.get(key, default)
    if isinstance(value, bool) or not isinstance(value, int | float) or not value > least:
        raise MsprobeError(
            f"{key}= takes a number above {least}, or math.inf for no such alarm, not {value!r}."
        )
    return float(value)


def monitor(model: object, optimizer: object, setup: Setup, options: Mapping[str, Any]) -> Monitor:
    """Check the arguments of ``msprobe.monitor``, and return its handle."""
    if unknown := options.keys() - {"watch", *_LIMITS}:
        key = min(unknown)
        raise MsprobeError(
            f"Unknown option {key!r}. {suggest_choice(key, ['watch', *_LIMITS, 'name', 'tolerance'])}"
        )
    for rule in setup.rules.passed_to_check:
        if rule.limits.keys() - {"ignore"}:
            raise MsprobeError(
                f"{rule.describe()}: a monitor's rules can only ignore. Set huge= or jump= instead."
            )
    watch = _parse_watch(options.get("watch", TARGETS))
    alarms = Alarms(setup.rules, _parse_limit("huge", options), _parse_limit("jump", options))
    if owner_of(model) is None:
        raise MsprobeError(
            f"monitor() takes a module or a cell first, or several, not {type(model).__name__}."
        )
    context = setup.context
    recorder_context = RecorderContext(
        (), context.root, context.dumps, setup.team.network if setup.team else None
    )
    observed_training = frameworks.require_framework_for(model).observed_training(
        model, optimizer, recorder_context
    )
    return Monitor(setup, MonitoredRun(observed_training, alarms, watch), watch)
