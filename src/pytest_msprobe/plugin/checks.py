"""The checks of one test: their names, their files, and what the test's report says of them."""

from __future__ import annotations

import json
from collections import Counter
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pytest

from pytest_msprobe.errors import MsprobeError, suggest
from pytest_msprobe.plugin.settings import Settings
from pytest_msprobe.store import location
from pytest_msprobe.trace.options import Options, flag
from pytest_msprobe.verdict.rules import Rule, RuleBook, parse_rules

if TYPE_CHECKING:
    from pytest_msprobe.checks.golden import GoldenCheck
    from pytest_msprobe.frameworks.protocol import CustomOp
    from pytest_msprobe.report.model import Report
    from pytest_msprobe.store.golden import GoldenWriter

MARKER = "msprobe_tolerance"
REPROS, REPRO_MARK = "repros", ".msprobe-repros"


class Checks:
    def __init__(self, item: pytest.Item, settings: Settings) -> None:
        self._item, self._settings = item, settings
        chain = item.listchain()
        file = max(position for position, node in enumerate(chain) if isinstance(node, pytest.File))
        self._label = "::".join(node.name for node in chain[file + 1 :])  # xdist may add to the node id
        self._test = f"{chain[file].nodeid}::{self._label}"
        self._names: Counter[str | None] = Counter()
        self._custom: list[CustomOp] = []
        self._open: list[GoldenCheck] = []
        self._wrapped: list[GoldenCheck] = []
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

    def new(
        self, model: object, name: object, tolerance: object, strict: object, capture: dict[str, Any]
    ) -> GoldenCheck:
        from pytest_msprobe.checks.context import Context
        from pytest_msprobe.checks.golden import GoldenCheck

        settings, options = self._settings, Options.parse(capture)
        rules = RuleBook(
            [
                *settings.rules,
                *self._marked(),
                *parse_rules(tolerance, f"tolerance= in {self._item.name.partition('[')[0]}"),
            ],
            self._test,
        )
        suffix = self._suffix(name)
        golden = location.golden_folder(self._item.path, settings.root, settings.golden_dir) / (
            location.file_stem(self._label + suffix) + location.SUFFIX
        )
        stem = location.file_stem(self._label + suffix, self._test)
        started_in = self._item.config.invocation_params.dir
        self.outcome["used"].append(str(golden))
        check = GoldenCheck(
            model,
            options,
            rules,
            Context(settings.root, golden, settings.out_dir / REPROS / stem, settings.seed, started_in),
            record=settings.record or (settings.record_missing and not golden.exists()),
            strict=flag("strict", strict),
            custom=self._custom,
            on_close=partial(self._closed, rules, stem),
        )
        self._open.append(check)
        return check

    def _suffix(self, name: object) -> str:
        if name is not None and (not isinstance(name, str) or not name):
            raise MsprobeError(f"name= takes some text, not {name!r}.")
        self._names[name] += 1
        if name is None:
            return f"::{self._names[name]}" if self._names[name] > 1 else ""
        if self._names[name] > 1:
            raise MsprobeError(
                f"This test has two checks named {name!r}, which would share a golden. Rename one."
            )
        return f"::={name}"

    def _marked(self) -> list[Rule]:
        """The marker nearest to the test comes last, and so wins."""
        markers = reversed(list(self._item.iter_markers(MARKER)))
        given = [table for marker in markers for table in (*marker.args, *filter(None, [marker.kwargs]))]
        return [
            rule
            for table in given
            for rule in parse_rules(table, f"@pytest.mark.{MARKER} in {self._item.path.name}")
        ]

    def keep_open(self, check: GoldenCheck) -> None:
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
                        "msprobe.golden() does nothing by itself. Write `with msprobe.golden(model):`."
                    )
            except Exception as failure:
                failures.append(failure)
        if failures:
            raise failures[-1]

    def _closed(self, rules: RuleBook, stem: str, report: Report | None, writer: GoldenWriter | None) -> None:
        if report is None:
            return
        self._writers += [writer] if writer else []
        for rule in rules.rules:
            self.outcome["rules"][rule.describe()] = (
                self.outcome["rules"].get(rule.describe()) or rule in rules.used
            )
        self.outcome["notes"] += report.notes
        if not report.recorded:
            self.outcome["checks"].append([report.passed, report.compared])
            self._item.user_properties.append(("msprobe_compared", report.compared))
        if report.passed and not self._settings.report_all:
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
            self._settings.out_dir / "reports" / f"{stem}.json", {"test": self._test, **document}
        )

    def _write_report(self, path: Path, document: dict[str, Any]) -> None:
        out = self._settings.out_dir
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            if not self._settings.report_all:  # the folder is ours, not one that the user chose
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
