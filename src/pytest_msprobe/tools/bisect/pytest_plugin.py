"""Loaded into each pytest of a search with ``-p``. It holds the goldens fixed, and notes what happens."""

from __future__ import annotations

import os
import shutil
import sys
from pathlib import Path
from typing import Any

from pytest_msprobe.errors import NumericalMismatch
from pytest_msprobe.store.location import golden_folder
from pytest_msprobe.tools.bisect.plan import VARIABLE, Outcome, Plan


def pytest_cmdline_main(config: Any) -> None:
    """Before the plugin reads its options."""
    commit, _, scratch = os.environ.pop(VARIABLE).partition(":")
    plan = Plan.load(Path(scratch))
    option = config.option
    config.pluginmanager.register(_Probe(plan, config.rootpath, getattr(option, "msprobe_dir", None)))
    option.msprobe_dir = str(plan.kept / "goldens")
    option.msprobe_out = str(plan.out(commit))
    option.msprobe_golden = False
    option.msprobe_golden_missing = plan.records
    option.msprobe_prune = False
    option.continue_on_collection_errors = True
    option.usepdb = False
    option.maxfail = 0  # or a test that has no say could keep the others from running
    option.numprocesses, option.dist, option.distload, option.tx = 0, "no", False, []  # imports are seen here


class _Probe:
    def __init__(self, plan: Plan, root: Path, golden_dir: str | None) -> None:
        self._plan = plan
        self._root = root
        self._outcome = Outcome()
        self._chosen = plan.top / plan.here / Path(golden_dir).expanduser() if golden_dir else None
        self._raised: tuple[str, str] = "error", ""

    def _original(self, path: Path) -> Path:
        tree = self._plan.tree
        return self._plan.top / path.relative_to(tree) if path.is_relative_to(tree) else path

    def pytest_collection_finish(self, session: Any) -> None:
        plan = self._plan
        for file in {item.path for item in session.items} if plan.records and not plan.afresh else ():
            users = golden_folder(self._original(file), self._original(self._root), self._chosen)
            if users.is_dir():
                shutil.copytree(
                    users, golden_folder(file, self._root, plan.kept / "goldens"), dirs_exist_ok=True
                )

    def pytest_collectreport(self, report: Any) -> None:
        if report.failed and not self._outcome.problem:
            last = str(report.longrepr).strip().rpartition("\n")[2].removeprefix("E ").strip()
            self._outcome.problem = f"{report.nodeid} cannot be collected: {last}"

    def pytest_runtest_makereport(self, call: Any) -> None:
        self._raised = "error", ""
        if call.excinfo:
            error = call.excinfo.value
            asserts = isinstance(error, AssertionError) or call.excinfo.typename == "Failed"
            state = "fails" if asserts and call.when == "call" else "error"
            first = str(error).strip().partition("\n")[0]
            self._raised = (
                ("differs", first)
                if isinstance(error, NumericalMismatch)
                else (state, f"{call.excinfo.typename}: {first}")
            )

    def pytest_runtest_logreport(self, report: Any) -> None:
        outcome = self._outcome
        test = report.nodeid
        if outcome.tests.get(test, "passed") == "passed" and (report.when == "call" or not report.passed):
            outcome.tests[test] = self._raised[0] if report.failed else report.outcome
            outcome.reasons[test] = self._raised[1]
        if checks := getattr(report, "msprobe", None):
            outcome.recorded += len(checks["written"])
            outcome.reports[test] = next((f.split() for passed, _, f in checks["checks"] if not passed), [])

    def pytest_sessionfinish(self) -> None:
        foreign = set(self._plan.foreign)
        for module in list(sys.modules.values()):
            file = getattr(module, "__dict__", {}).get("__file__")
            if isinstance(file, str) and os.path.realpath(file) in foreign:
                self._outcome.stray = self._outcome.stray or os.path.realpath(file)
        self._outcome.save(self._plan.latest)
