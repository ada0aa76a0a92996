"""The checks of one test: their names, their files, and what the test's report says of them."""

from __future__ import annotations

import copy
import json
import os
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from pytest_msprobe.errors import MsprobeError, suggest
from pytest_msprobe.judge.rules import RuleBook, parse_rules
from pytest_msprobe.plugin import devices
from pytest_msprobe.plugin.facts import Facts
from pytest_msprobe.plugin.goldens import Goldens
from pytest_msprobe.plugin.settings import Settings
from pytest_msprobe.store import location, output
from pytest_msprobe.trace.options import Options

if TYPE_CHECKING:
    from pytest_msprobe.check.lifecycle import Handle, Setup
    from pytest_msprobe.check.rank_group import Team
    from pytest_msprobe.frameworks.protocol import CustomOp, Framework
    from pytest_msprobe.report.model import Report
    from pytest_msprobe.trace.records import Op
    from pytest_msprobe.trace.stopwatch import Stopwatch

Tracked = TypeVar("Tracked", bound="Handle")
_LISTS = ("used", "written", "claimed", "kept", "checks", "notes", "timelines")
_JSON_STARTS = {"report": r'\{"test": ".*", "text": "', "timeline": r'\{"traceEvents": \['}


def _follow_up_compiled_code(
    report: Report, unverified: Iterable[tuple[Op, Any]], setup: Setup, *, finite: bool
) -> None:
    """Examine the compiled code that a check has met. The import waits until then, as it needs torch."""
    from pytest_msprobe.tools.compiled.follow_up import follow_up

    follow_up(report, unverified, setup, finite=finite)


class Checks:
    def __init__(self, facts: Facts, settings: Settings, attempt: int = 0) -> None:
        """``attempt`` counts the earlier runs of the same test."""
        self.facts = facts
        self.settings = settings
        self._attempt = attempt
        self._names: Counter[tuple[str, str | None]] = Counter()
        self.references: dict[str, Callable[..., Any]] = {}
        self._custom: list[CustomOp] = []
        self._open: list[Handle] = []
        self._wrapped: list[Handle] = []
        self._of_fixtures: list[Handle] = []
        self._stopwatches: list[Stopwatch] = []
        self._team: Team | None = None
        self._teams = 0
        self._met = False
        self._left = False
        self._process = os.getpid()
        self.failed_at: float | None = None  # when this rank told the others that it had failed
        self.properties: list[tuple[str, object]] = []  # for JUnit
        # Plain data, so that it can travel from an xdist worker on the test's report.
        self.outcome: dict[str, Any] = {key: [] for key in _LISTS} | {"rules": {}}
        self.goldens = Goldens(facts, settings, self.outcome)

    def for_rank(self) -> Checks:
        """A fresh one for a spawned rank, which goes on counting this test's checks."""
        twin = Checks(self.facts, self.settings)
        twin._names = self._names.copy()
        twin.references = self.references
        twin._custom = self._custom
        return twin

    def own_process(self) -> None:
        self._process = os.getpid()
        self.join()

    def bare(self) -> Checks:
        """What a spawned rank sends back."""
        twin = copy.copy(self)
        twin.references = {}
        twin._custom = []
        twin._open = []
        twin._wrapped = []
        twin._team = None
        twin._of_fixtures = []
        return twin

    def absorb(self, ranks: Sequence[Checks]) -> None:
        """All ranks have the same verdicts, so those of one will do."""
        first = len(self.outcome["checks"])
        for number, twin in enumerate(ranks):
            self._names |= twin._names
            self.goldens.staged += twin.goldens.staged
            for mine, its in zip(self.outcome["checks"][first:], twin.outcome["checks"], strict=False):
                mine[2] += f" {its[2]}"  # each rank has written its own table
            for key in ("used", "kept", "timelines") if number else _LISTS:
                self.outcome[key] += twin.outcome[key]
            self.properties += [] if number else twin.properties
            self.outcome["reports"] = self.outcome.get("reports") or twin.outcome.get("reports")
            for rule, used in twin.outcome["rules"].items():
                self.outcome["rules"][rule] = self.outcome["rules"].get(rule) or used

    def join(self) -> Team | None:
        """With the other ranks, if this process is in a group. A test may make one group after another."""
        from pytest_msprobe import frameworks
        from pytest_msprobe.check.rank_group import Team

        if self._team is not None and not self._team.network.is_current():
            self._team.leave("", wait=False)
            self._team = None
        for framework in frameworks.installed() if self._team is None else ():
            if (network := framework.connect()) is not None:
                self._teams += 1
                test = f"{location.file_stem('', self.facts.test)}/{self._attempt}/{self._teams}"
                self._team = Team(network, test, self.settings.project.rank_timeout)
        return self._team

    def register(self, owner: object, name: str) -> None:
        __tracebackhide__ = True
        from pytest_msprobe.frameworks.protocol import CustomOp

        if not isinstance(name, str) or not callable(getattr(owner, name, None)):
            hint = suggest(name, (key for key in dir(owner) if not key.startswith("_")))
            raise MsprobeError(f"register_op(owner, name) finds no function named {name!r}. {hint}")
        if not any(op.owner is owner and op.name == name for op in self._custom):
            self._custom.append(CustomOp(owner, name))

    def register_reference(self, op: object, reference: Callable[..., Any]) -> None:
        __tracebackhide__ = True
        from pytest_msprobe import frameworks

        is_kernel = hasattr(op, "arg_names")  # of Triton, which cannot be called if it is autotuned
        if not callable(reference) or not (callable(op) or is_kernel or (isinstance(op, str) and op)):
            raise MsprobeError(
                "register_reference(op, reference) takes an op or its name, and then a function."
            )
        self.references[op if isinstance(op, str) else frameworks.require(op).name_of(op)] = reference

    def setup(self, options: Options, tolerance: object, suffix: str, *, together: bool = False) -> Setup:
        """``together`` makes it one check across the ranks, if there are any."""
        from pytest_msprobe.check.context import Context
        from pytest_msprobe.check.lifecycle import Setup
        from pytest_msprobe.check.timing import Timing

        if os.getpid() != self._process:
            raise MsprobeError(
                "This msprobe belongs to the test's own process. Start ranks with msprobe.spawn."
            )
        facts = self.facts
        settings = self.settings
        project = self.settings.project
        given = parse_rules(tolerance, f"tolerance= in {facts.name}")
        rules = RuleBook([*project.rules, *facts.rules(), *given], facts.test)
        topic = location.file_stem(facts.label + suffix, facts.test)
        out = settings.out_dir
        team = self.join()
        self._met |= together and team is not None
        rank = team.rank if team and team.size > 1 else settings.launched_as or None
        stem = topic if rank is None else f"{topic}-rank{rank}"
        context = Context(
            settings.root,
            output.free_name(settings.repro_dir / stem, output.holds_only_a_repro),
            out / "kernels" / stem,
            project.seed,
            project.shrink_seconds,
            facts.started_in,
            topic,
            project.tensor_store,
            settings.root / project.tensor_cache,
        )
        if together and (team is None or team.size == 1):
            options = replace(options, ranks=None)  # as when the golden for a sharded run is recorded
        closed = partial(self._closed, rules, stem)
        title = "pytest-msprobe" if rank is None else f"rank {rank}"
        write = partial(self._timeline, stem)
        timing = Timing(title, self._stopwatches, write) if settings.trace else None
        return Setup(
            options,
            rules,
            context,
            self._custom,
            closed,
            team if together else None,
            timing=timing,
            follow_up=_follow_up_compiled_code,
        )

    def track(self, check: Tracked) -> Tracked:
        self._open.append(check)
        return check

    def suffix(self, kind: str, name: object) -> str:
        """Each kind of check counts for itself, so that adding a shadow check renames no golden."""
        if name is not None and (not isinstance(name, str) or not name):
            raise MsprobeError(f"name= takes some text, not {name!r}.")
        self._names[kind, name] += 1
        count = self._names[kind, name]
        prefix = f"::{kind}" * (kind != "golden")
        if name is None:
            return f"{prefix}::{count}" if count > 1 else prefix
        if count > 1:
            file = "golden" if kind == "golden" else "report"
            raise MsprobeError(
                f"This test has two checks named {name!r}, which would share a {file}. Rename one."
            )
        return f"{prefix}::={name}"

    def require_device(self, name: str, framework: Framework | None = None) -> None:
        __tracebackhide__ = True
        devices.require(name, self.settings, framework)

    def keep_open(self, check: Handle) -> None:
        __tracebackhide__ = True
        if any(other.running and other not in self._wrapped for other in self._open):
            self._open.remove(check)
            raise MsprobeError(
                "wrap() lasts to the end of the test, so call it outside the with block of another check."
            )
        self._wrapped.append(check.__enter__())

    def begin_test(self) -> None:
        """Note the checks whose ``with`` block a fixture has left open. That fixture will end them."""
        running = [check for check in self._open if check.running]
        while running and running[-1] in self._wrapped:
            running.pop()
        self._of_fixtures = running

    @property
    def awaits_teardown(self) -> bool:
        """Whether a fixture's check has yet to give its verdict."""
        return any(check.running for check in self._of_fixtures)

    def end_test(self) -> None:
        """End the checks of a test function that has returned."""
        __tracebackhide__ = True
        if not self.awaits_teardown:
            self.end(None)
            return
        own = [check for check in self._open if check not in self._of_fixtures]
        self._open = list(self._of_fixtures)
        if failure := self._close(own, None):
            self.end(failure)
            raise failure

    def end(self, error: BaseException | None) -> None:
        """Close every check that is open. With no error, each gives its verdict, and a failure is raised."""
        __tracebackhide__ = True
        checks = self._open
        self._open = []
        failure = self._close(checks, error)
        self._mark_repros()
        self._leave(error or failure)
        if failure:
            raise failure

    def _close(self, checks: list[Handle], error: BaseException | None) -> Exception | None:
        """Return the failure of the earliest check that has one."""
        __tracebackhide__ = True
        failures: list[Exception] = []
        for check in reversed(checks):
            try:
                if check.running:
                    check.__exit__(type(error) if error else None, error, None)
                elif error is None and not check.entered:
                    raise MsprobeError(
                        "msprobe.golden() does nothing by itself, nor do shadow() and the like. "
                        "Write `with msprobe.golden(model):`."
                    )
            except Exception as failure:
                failures.append(failure)
        return failures[-1] if failures else None

    def _mark_repros(self) -> None:
        """Keep the repros that have been written out of later runs."""
        with suppress(OSError):
            if any(self.settings.repro_dir.iterdir()):
                output.mark_repros(self.settings.repro_dir)

    def _leave(self, error: BaseException | None) -> None:
        """Even a test with no check on this rank tells the others that it is over, lest they wait."""
        from pytest_msprobe.check.rank_merge import failure

        left = self._left
        self._left = True
        if left or (team := self._team or self.join()) is None:
            return
        waits = (
            team.size > 1 and (self._met or error is not None) and not isinstance(error, KeyboardInterrupt)
        )
        if (others := team.leave(failure(error) if error else "", wait=waits)) and self.goldens.staged:
            self.goldens.discard()
            self.outcome["notes"].append(others)
        self.failed_at = team.failed_at

    def _closed(self, rules: RuleBook, stem: str, report: Report) -> None:
        from pytest_msprobe.report import terminal

        for rule in rules.rules:
            self.outcome["rules"][rule.describe()] = (
                self.outcome["rules"].get(rule.describe()) or rule in rules.used
            )
        self.outcome["notes"] += report.notes
        if not report.recorded:
            self.outcome["checks"].append([report.passed, report.compared, ""])
            self.properties.append(("msprobe_compared", report.compared))
        if report.passed and not self.settings.report_all:
            return
        document = report.to_dict()
        if culprit := document["culprit"]:
            keys = ("op", "module", "phase", "location", "cause", "rank", "error", "limit")
            facts = {
                "culprit": culprit["name"],
                **{key: culprit[key] for key in keys},
                "repro": document["repro"],
            }
            self.properties += [
                (f"msprobe_{key}", value) for key, value in facts.items() if value is not None
            ]
        text = terminal.render(report) if report.culprit or report.unverified else ""
        if path := self._write("report", stem, {"test": self.facts.test, "text": text, **document}):
            self.outcome["reports"] = True
            if not report.recorded:
                self.outcome["checks"][-1][2] = path.name

    def _timeline(self, stem: str, document: dict[str, Any]) -> None:
        """A check that runs several times leaves that of its last run: the target's, in a comparison."""
        if path := self._write("timeline", stem, document):
            self.outcome["timelines"].append(location.show(path, self.settings.root))

    def _write(self, what: str, stem: str, document: dict[str, Any]) -> Path | None:
        """Write a report or a timeline. Return its file, or None if that failed."""
        out = self.settings.out_dir
        path = output.free_name(
            out / f"{what}s" / f"{stem}.json", lambda file: output.starts_with(file, _JSON_STARTS[what])
        )
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            if not self.settings.report_all:  # the folder is ours, not one that the user chose
                output.ignore_in_git(out)
            path.write_text(json.dumps(document, allow_nan=False), encoding="utf-8")
        except OSError as error:
            self.outcome["notes"].append(
                f"cannot write the {what} ({error.strerror}); choose a folder with --msprobe-out"
            )
            return None
        return path
