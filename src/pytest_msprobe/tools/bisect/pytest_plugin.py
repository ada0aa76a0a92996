"""The plugin that each pytest of a search loads with ``-p``. It pins the goldens, and records the outcome."""

from __future__ import annotations

import os
import shutil
import sys
from pathlib import Path
from typing import Any

from pytest_msprobe.errors import NumericalMismatch
from pytest_msprobe.store.location import golden_folder
from pytest_msprobe.tools.bisect.plan import VARIABLE, CommitOutcome, Plan


def pytest_cmdline_main(config: Any) -> None:
    """Override pytest's options, before the main plugin reads them."""
    commit, _, scratch = os.environ.pop(VARIABLE).partition(":")
    plan = Plan.load(Path(scratch))
    option = config.option
    config.pluginmanager.register(
        _OutcomeRecorder(plan, config.rootpath, getattr(option, "msprobe_dir", None))
    )
    option.msprobe_dir = str(plan.kept / "goldens")
    option.msprobe_out = str(plan.out(commit))
    option.msprobe_golden = False
    option.msprobe_golden_missing = plan.records
    option.msprobe_prune = False
    option.continue_on_collection_errors = True
    option.usepdb = False
    option.maxfail = 0  # an unrelated failure must not keep the watched tests from running
    # Turn xdist off, since stray imports are looked for in this process.
    option.numprocesses = 0
    option.dist = "no"
    option.distload = False
    option.tx = []


class _OutcomeRecorder:
    """Notes how each test ends, and saves the ``CommitOutcome`` when the session finishes."""

    def __init__(self, plan: Plan, root: Path, golden_dir: str | None) -> None:
        self._plan = plan
        self._root = root
        self._outcome = CommitOutcome()
        self._golden_dir = plan.top / plan.here / Path(golden_dir).expanduser() if golden_dir else None
        self._raised: tuple[str, str] = "error", ""  # the state and reason, should the current phase fail

    def _in_users_tree(self, path: Path) -> Path:
        tree = self._plan.tree
        return self._plan.top / path.relative_to(tree) if path.is_relative_to(tree) else path

    def pytest_collection_finish(self, session: Any) -> None:
        """Start from copies of the user's goldens, so that only the missing ones are recorded at GOOD."""
        plan = self._plan
        if not plan.records or plan.afresh:
            return
        for file in {item.path for item in session.items}:
            users = golden_folder(
                self._in_users_tree(file), self._in_users_tree(self._root), self._golden_dir
            )
            if users.is_dir():
                copy = golden_folder(file, self._root, plan.kept / "goldens")
                shutil.copytree(users, copy, dirs_exist_ok=True)

    def pytest_collectreport(self, report: Any) -> None:
        if report.failed and not self._outcome.problem:
            last = str(report.longrepr).strip().rpartition("\n")[2].removeprefix("E ").strip()
            self._outcome.problem = f"{report.nodeid} cannot be collected: {last}"

    def pytest_runtest_makereport(self, call: Any) -> None:
        """Classify the exception of a test's phase, which the report will hold only as text."""
        self._raised = "error", ""
        if not call.excinfo:
            return
        error = call.excinfo.value
        first_line = str(error).strip().partition("\n")[0]
        if isinstance(error, NumericalMismatch):
            self._raised = "differs", first_line
        else:
            is_assertion = isinstance(error, AssertionError) or call.excinfo.typename == "Failed"
            state = "fails" if is_assertion and call.when == "call" else "error"
            self._raised = state, f"{call.excinfo.typename}: {first_line}"

    def pytest_runtest_logreport(self, report: Any) -> None:
        outcome = self._outcome
        test = report.nodeid
        if outcome.tests.get(test, "passed") == "passed" and (report.when == "call" or not report.passed):
            outcome.tests[test] = self._raised[0] if report.failed else report.outcome
            outcome.reasons[test] = self._raised[1]
        if checks := getattr(report, "msprobe", None):
            outcome.recorded += len(checks["written"])
            failed = [files for passed, _, files in checks["checks"] if not passed]
            outcome.reports[test] = failed[0].split() if failed else []

    def pytest_sessionfinish(self) -> None:
        """Note any of the project's files imported from elsewhere, and save."""
        foreign = set(self._plan.foreign)
        for module in list(sys.modules.values()):
            file = getattr(module, "__dict__", {}).get("__file__")
            if isinstance(file, str) and os.path.realpath(file) in foreign:
                self._outcome.stray = self._outcome.stray or os.path.realpath(file)
        self._outcome.save(self._plan.latest)
