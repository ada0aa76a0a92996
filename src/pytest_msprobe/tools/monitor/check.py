"""The monitor: follow a training run, and judge it by its own history."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pytest_msprobe import frameworks
from pytest_msprobe.check.lifecycle import Check, Idle, Setup
from pytest_msprobe.check.rank_merge import Together
from pytest_msprobe.errors import MsprobeError, suggest
from pytest_msprobe.frameworks.both import owner_of
from pytest_msprobe.frameworks.protocol import Surroundings
from pytest_msprobe.tools.monitor import history
from pytest_msprobe.tools.monitor.alarms import Alarms
from pytest_msprobe.tools.monitor.run import Training
from pytest_msprobe.tools.monitor.samples import Sample
from pytest_msprobe.trace.builder import Builder

if TYPE_CHECKING:
    import pandas as pd

TARGETS = ("activations", "gradients", "weights", "moments", "updates", "signs", "collectives")
_LIMITS = {"huge": (1e12, 0), "jump": (4.0, 1)}  # the default, and what it must exceed


class Monitor(Check):
    """It records no ops, so it has no recorder. The rest of a check's life is the same."""

    def __init__(self, setup: Setup, training: Training, watch: frozenset[str]) -> None:
        super().__init__(None, setup, lambda _: Idle(setup))
        self._training: Training | None = training
        self._samples = training.log.samples
        self._watch = watch

    @property
    def running(self) -> bool:
        return self.entered and self._training is not None

    def _inside(self, method: str) -> Training:
        __tracebackhide__ = True
        if self._training is None or not self.entered:
            raise MsprobeError(f"{method}() works only inside the with block of its check.")
        return self._training

    def step(self, loss: object = None) -> None:
        """End a training step, and record its loss. Without it, each update of the optimizer ends one."""
        __tracebackhide__ = True
        if loss is not None:
            self.save(loss, "loss")
        self._inside("step").end_step()

    def save(self, value: object, name: str) -> None:
        """Add a tensor, array, number or nest of them to the history."""
        __tracebackhide__ = True
        if not isinstance(name, str) or not name:
            raise MsprobeError("save(value, name) takes the value first, then a name as text.")
        try:
            self._inside("save").save(value, name)
        except MsprobeError as error:
            raise error.with_traceback(None) from None

    @property
    def history(self) -> pd.DataFrame:
        """A row for each tensor that has been seen so far."""
        return history.to_dataframe(self._samples)

    def to_csv(self, path: str | os.PathLike[str]) -> None:
        __tracebackhide__ = True
        self._write("to_csv", history.write_csv, path)

    def to_tensorboard(self, folder: str | os.PathLike[str]) -> None:
        __tracebackhide__ = True
        self._write("to_tensorboard", history.write_events, folder)

    def _write(self, method: str, write: Callable[[Sequence[Sample], Path], None], path: object) -> None:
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

    def _start(self) -> None:
        setup = self._setup
        training = self._inside("monitor")
        watch = self._watch
        if setup.team is not None and setup.team.size > 1:
            self._together = Together(setup.team, setup.context.topic, setup.options)
        training.begin()
        following = training.follower.following(
            training,
            calls="activations" in watch,
            passes="gradients" in watch,
            collectives="collectives" in watch,
        )
        with ExitStack() as stack:
            stack.callback(setattr, training, "open", False)
            stack.enter_context(following)
            self._resources = stack.pop_all()

    def _stop(self, *, completed: bool, error: BaseException | None = None) -> None:
        training, self._training = self._inside("monitor"), None  # the history must not keep the model alive
        self._resources.close()
        if completed:
            report = training.conclude(self._setup.context.environment())
            together = self._together
            self._together = None
            self._report = (
                together.conclude(report, Builder(self._setup.options), None) if together else report
            )
        elif isinstance(error, Exception):  # such as the test's own assertion that the loss is finite
            with suppress(MsprobeError):
                report = training.conclude(self._setup.context.environment())
                self._report = report if report.culprit and report.culprit.cause != "stuck" else None


def _watched(given: object) -> frozenset[str]:
    items = [given] if isinstance(given, str) else given
    if not isinstance(items, list | tuple | set | frozenset) or not items:
        raise MsprobeError(f"watch= takes one or several of {', '.join(map(repr, TARGETS))}, not {given!r}.")
    for item in items:
        if not isinstance(item, str) or item not in TARGETS:
            raise MsprobeError(f"watch= does not know {item!r}. {suggest(item, TARGETS)}")
    return frozenset(items)


def _limit(key: str, options: Mapping[str, Any]) -> float:
    default, least = _LIMITS[key]
    value = options.get(key, default)
    if isinstance(value, bool) or not isinstance(value, int | float) or not value > least:
        raise MsprobeError(
            f"{key}= takes a number above {least}, or math.inf for no such alarm, not {value!r}."
        )
    return float(value)


def monitor(model: object, optimizer: object, setup: Setup, options: Mapping[str, Any]) -> Monitor:
    for key in options.keys() - {"watch", *_LIMITS}:
        raise MsprobeError(
            f"Unknown option {key!r}. {suggest(key, ['watch', *_LIMITS, 'name', 'tolerance'])}"
        )
    for rule in setup.rules.rules:
        if rule.source.startswith("tolerance=") and rule.limits.keys() - {"ignore"}:
            raise MsprobeError(
                f"{rule.describe()}: a monitor's rules can only ignore. Set huge= or jump= instead."
            )
    watch = _watched(options.get("watch", TARGETS))
    alarms = Alarms(setup.rules, _limit("huge", options), _limit("jump", options))
    if owner_of(model) is None:
        raise MsprobeError(
            f"monitor() takes a module or a cell first, or several, not {type(model).__name__}."
        )
    context = setup.context
    around = Surroundings((), context.root, context.dumps, setup.team.network if setup.team else None)
    follower = frameworks.require(model).follower(model, optimizer, around)
    return Monitor(setup, Training(follower, alarms, watch), watch)
