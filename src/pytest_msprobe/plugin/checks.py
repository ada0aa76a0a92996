"""The checks of one test: their names, their files, and what the test's report says of them."""

from __future__ import annotations

import json
from collections import Counter
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pytest

from pytest_msprobe.errors import MsprobeError, suggest
from pytest_msprobe.plugin import devices
from pytest_msprobe.plugin.settings import Settings
from pytest_msprobe.store import location
from pytest_msprobe.trace.options import Options
from pytest_msprobe.verdict.rules import Rule, RuleBook, parse_rules

if TYPE_CHECKING:
    from pytest_msprobe.checks.check import Check, Setup
    from pytest_msprobe.frameworks.protocol import CustomOp
    from pytest_msprobe.report.model import Report
    from pytest_msprobe.store.golden import GoldenWriter

MARKER = "msprobe_tolerance"
REPROS, REPRO_MARK = "repros", ".msprobe-repros"


class Checks:
    def __init__(self, item: pytest.Item, settings: Settings) -> None:
        self._item, self.settings = item, settings
        self._label, self._test = devices.identity(item, with_device=True)
        self._names: Counter[tuple[str, str | None]] = Counter()
        self.references: dict[str, Callable[..., Any]] = {}
        self._custom: list[CustomOp] = []
        self._open: list[Check] = []
        self._wrapped: list[Check] = []
        self._writers: list[GoldenWriter] = []
        # Plain data, so that it can travel from an xdist worker on the test's report.
        self.outcome: dict[str, Any] = {
            "used": [],
            "written": [],
            "kept": [],
            "checks": [],
            "notes": [],
            "rules": {},
        }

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

        if not callable(reference) or not (callable(op) or (isinstance(op, str) and op)):
            raise MsprobeError(
                "register_reference(op, reference) takes an op or its name, and then a function."
            )
        self.references[op if isinstance(op, str) else frameworks.require().name_of(op)] = reference

    def setup(self, options: Options, tolerance: object, suffix: str) -> Setup:
        from pytest_msprobe.checks.check import Setup
        from pytest_msprobe.checks.context import Context

        settings, project = self.settings, self.settings.project
        given = parse_rules(tolerance, f"tolerance= in {self._item.name.partition('[')[0]}")
        rules = RuleBook([*project.rules, *self._marked(), *given], self._test)
        stem, out = location.file_stem(self._label + suffix, self._test), settings.out_dir
        started_in = self._item.config.invocation_params.dir
        context = Context(
            settings.root,
            out / REPROS / stem,
            out / "kernels" / stem,
            project.seed,
            project.shrink_seconds,
            started_in,
        )
        return Setup(options, rules, context, self._custom, partial(self._closed, rules, stem))

    def golden(self, model: object, setup: Setup, suffix: str, *, strict: bool, per_device: bool) -> Check:
        from pytest_msprobe.checks import golden
        from pytest_msprobe.frameworks.protocol import Baseline

        settings, device = self.settings, devices.of(self._item)
        folder = location.golden_folder(self._item.path, settings.root, settings.golden_dir)
        stem = location.file_stem(devices.identity(self._item)[0] + suffix)
        path = folder / (stem + location.SUFFIX)
        if per_device:
            if device is None:
                raise MsprobeError("per_device=True needs the test to take the msprobe_device fixture.")
            path = folder / f"{stem}.{device.partition(':')[0]}{location.SUFFIX}"
            self.outcome["used"] += map(str, folder.glob(f"{stem}.*{location.SUFFIX}"))
        self.outcome["used"].append(str(path))
        if not settings.record and not (settings.record_missing and not path.exists()):
            return golden.judge(model, setup, path, Baseline(references=self.references), strict=strict)
        recorder = devices.recorder(self._item, settings, same_kind=per_device)
        if device == recorder:
            return golden.record(model, setup, path, self._writers.append)
        self.outcome["notes"].append(
            f"{recorder} records this golden for every device; to record on {device}, name it first in "
            "--msprobe-device or pass per_device=True"
        )
        return golden.record(model, setup, path, lambda writer: writer.discard())

    def track(self, check: Check) -> Check:
        self._open.append(check)
        return check

    def suffix(self, kind: str, name: object) -> str:
        """Each kind of check counts for itself, so that adding a shadow check renames no golden."""
        if name is not None and (not isinstance(name, str) or not name):
            raise MsprobeError(f"name= takes some text, not {name!r}.")
        self._names[kind, name] += 1
        count, prefix = self._names[kind, name], f"::{kind}" * (kind != "golden")
        if name is None:
            return f"{prefix}::{count}" if count > 1 else prefix
        if count > 1:
            file = "golden" if kind == "golden" else "report"
            raise MsprobeError(
                f"This test has two checks named {name!r}, which would share a {file}. Rename one."
            )
        return f"{prefix}::={name}"

    def _marked(self) -> list[Rule]:
        """The marker nearest to the test comes last, and so wins."""
        markers = reversed(list(self._item.iter_markers(MARKER)))
        given = [table for marker in markers for table in (*marker.args, *filter(None, [marker.kwargs]))]
        return [
            rule
            for table in given
            for rule in parse_rules(table, f"@pytest.mark.{MARKER} in {self._item.path.name}")
        ]

    def require_device(self, name: str) -> None:
        __tracebackhide__ = True
        devices.require(name, self.settings)

    def keep_open(self, check: Check) -> None:
        __tracebackhide__ = True
        if any(other.running and other not in self._wrapped for other in self._open):
            self._open.remove(check)
            raise MsprobeError(
                "wrap() lasts to the end of the test, so call it outside the with block of another check."
            )
        self._wrapped.append(check.__enter__())

    def end(self, *, completed: bool) -> None:
        """Close what ``wrap`` left open. Each check gets its verdict, and the first failure is raised."""
        __tracebackhide__ = True
        failures: list[Exception] = []
        checks, self._open = self._open, []
        for check in reversed(checks):
            try:
                if check.running:
                    check.__exit__(None if completed else GeneratorExit, None, None)
                elif completed and not check.entered:
                    raise MsprobeError(
                        "msprobe.golden() does nothing by itself, nor does shadow(). "
                        "Write `with msprobe.golden(model):`."
                    )
            except Exception as failure:
                failures.append(failure)
        if failures:
            raise failures[-1]

    def _closed(self, rules: RuleBook, stem: str, report: Report) -> None:
        for rule in rules.rules:
            self.outcome["rules"][rule.describe()] = (
                self.outcome["rules"].get(rule.describe()) or rule in rules.used
            )
        self.outcome["notes"] += report.notes
        if not report.recorded:
            self.outcome["checks"].append([report.passed, report.compared])
            self._item.user_properties.append(("msprobe_compared", report.compared))
        if report.passed and not self.settings.report_all:
            return
        document = report.to_dict()
        if culprit := document["culprit"]:
            keys = ("op", "module", "phase", "location", "cause", "error", "limit")
            facts = {
                "culprit": culprit["name"],
                **{key: culprit[key] for key in keys},
                "repro": document["repro"],
            }
            self._item.user_properties += [
                (f"msprobe_{key}", value) for key, value in facts.items() if value is not None
            ]
        self._write_report(
            self.settings.out_dir / "reports" / f"{stem}.json", {"test": self._test, **document}
        )

    def _write_report(self, path: Path, document: dict[str, Any]) -> None:
        out = self.settings.out_dir
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            if not self.settings.report_all:  # the folder is ours, not one that the user chose
                (out / ".gitignore").write_text("*\n")
            if (out / REPROS).is_dir():
                (out / REPROS / REPRO_MARK).write_text(
                    "pytest collects the repros in this folder only when asked by name.\n"
                )
            path.write_text(json.dumps(document, allow_nan=False), encoding="utf-8")
            self.outcome["reports"] = True
        except OSError as error:
            self.outcome["notes"].append(
                f"cannot write the report ({error.strerror}); choose a folder with --msprobe-out"
            )

    def commit(self) -> None:
        """Only a test that passed replaces its goldens."""
        while self._writers:
            writer = self._writers.pop(0)
            self.outcome["written"].append([writer.shown, writer.commit()])

    def discard(self) -> None:
        while self._writers:
            writer = self._writers.pop()
            writer.discard()
            self.outcome["kept"].append(writer.shown)
