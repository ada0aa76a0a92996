"""Check both ends, let git search between them, and gather what it found."""

from __future__ import annotations

import json
import os
import re
import shutil
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from pytest_msprobe.check.progress import Progress
from pytest_msprobe.errors import MsprobeError
from pytest_msprobe.store import REPROS
from pytest_msprobe.store.location import display_path
from pytest_msprobe.tools.bisect import git, pinned_files, step
from pytest_msprobe.tools.bisect.plan import CommitOutcome
from pytest_msprobe.tools.bisect.wording import Bisection, Commit
from pytest_msprobe.tools.bisect.workspace import Request, Workspace, temporary_workspace

# The program that runs one step. It drops the current folder, which holds a commit's code, from sys.path.
_STEP = (
    "import sys; sys.path[:] = filter(None, sys.path); "
    f"from {step.__name__} import main; sys.exit(main(*sys.argv[1:]))"
)


def bisect(good: str, bad: str, request: Request, progress: Progress) -> Bisection:
    """Find the first commit after ``good``, up to ``bad``, at which the requested tests fail."""
    found = git.run_git_unchecked(Path.cwd(), "rev-parse", "--show-toplevel")
    if found.returncode:
        raise MsprobeError("git finds no working tree here. Run bisect in the project's repository.")
    top = Path(os.fsdecode(found.stdout).removesuffix("\n")).resolve()
    good = git.resolve_commit(top, good, "GOOD")
    bad = git.resolve_commit(top, bad, "BAD")
    bases = git.run_git_unchecked(top, "merge-base", "--all", good, bad).stdout.decode().split()
    if good == bad:
        raise MsprobeError("GOOD and BAD are the same commit. Name an older one that passes as GOOD.")
    if bad in bases:
        raise MsprobeError("BAD is an ancestor of GOOD. Name the older commit, which passes, first.")
    if not bases:
        raise MsprobeError("GOOD and BAD share no history. In a shallow clone, run `git fetch --unshallow`.")
    with temporary_workspace(top, request) as space:
        return _Search(space, good, bad, progress).run(bases)


class _Search:
    """One search between two commits, in a workspace that is already set up."""

    def __init__(self, space: Workspace, good: str, bad: str, progress: Progress) -> None:
        self._space = space
        self._plan = space.plan
        self._good = good
        self._bad = bad
        self._progress = progress
        self._notes = list[str]()
        self._step_command = [sys.executable, "-c", _STEP, str(space.plan.scratch)]

    def _choose_tests(self) -> None:
        """Find tests that tell GOOD from BAD: the user's current ones, or else each commit's own."""
        plan = self._plan
        changed = git.file_names(plan.top, "diff", "--name-only", self._good, self._bad, "--")
        changed = [name for name in changed if pinned_files.is_test(name) or name in plan.named]
        if problem := self._check_ends():
            # The model may live among the tests, or today's tests may not fit the older code.
            plan.own_tests = bool(changed)
            if not plan.own_tests or self._check_ends():
                raise MsprobeError(problem)
            self._notes.append(
                "each commit ran its own test files, with any tolerances in them, as those of your working "
                "tree cannot tell GOOD from BAD"
            )
        elif overridden := [name for name in changed if pinned_files.may_be_used_by(name, plan.watched)]:
            self._notes.append(
                f"every commit ran your {overridden[0]}, which changed between GOOD and BAD too: "
                "if it holds part of the model, an earlier commit may be at fault"
            )

    def run(self, bases: list[str]) -> Bisection:
        """Search, given the merge bases of GOOD and BAD."""
        plan = self._plan
        self._choose_tests()
        last = self._let_git_search(bases)
        outcomes = {outcome.commit: outcome for outcome in CommitOutcome.all_in(plan.journal)}
        verdicts = {commit: plan.verdict(outcome) for commit, outcome in outcomes.items()}
        if any(verdicts.get(base) == "bad" for base in bases):
            raise MsprobeError(
                f"The test already fails at {bases[0][:10]}, where GOOD and BAD part. Name an older GOOD."
            )
        first = git.git(plan.tree, "rev-parse", "refs/bisect/bad")
        exclude_good = [f"^{commit}" for commit, verdict in verdicts.items() if verdict == "good"]
        suspects = git.git(plan.tree, "rev-list", "--topo-order", "--reverse", first, *exclude_good).split()
        if verdicts.get(first) != "bad" or any(commit not in verdicts for commit in suspects):
            raise MsprobeError(f"git bisect stopped early: {self._redact_paths_and_logins(last)}")
        parents = git.git(plan.tree, "rev-parse", *(f"{commit}^@" for commit in suspects)).split()
        suspects[:0] = [base for base in bases if base in parents and verdicts.get(base) == "skipped"]
        return self._build_result_and_clean_up(first, suspects, outcomes)

    def _let_git_search(self, bases: list[str]) -> str:
        """Run ``git bisect run``, and return the end of its output."""
        plan = self._plan
        count = int(git.git(plan.tree, "rev-list", "--count", self._bad, f"^{self._good}"))
        advance = self._progress(f"searching {count} commits", count.bit_length())
        sizes = {plan.journal.stat().st_size}

        def advance_progress() -> None:
            if (size := plan.journal.stat().st_size) not in sizes:
                sizes.add(size)
                advance(1)

        git.git(plan.tree, "bisect", "start", "--no-checkout", self._bad, self._good, "--")
        if count == 1 and self._good in bases:
            return ""
        return self._space.run([*git.GIT, "bisect", "run", *self._step_command], advance_progress)

    def _test_commit(self, commit: str, role: str) -> CommitOutcome:
        """Test one commit outside git's search. ``role`` names it in messages."""
        self._progress(f"testing {role}", 1)
        before = len(CommitOutcome.all_in(self._plan.journal))
        last = self._space.run([*self._step_command, commit])
        if not (outcomes := CommitOutcome.all_in(self._plan.journal)[before:]):
            raise MsprobeError(f"Cannot set up {role} ({commit[:10]}): {self._redact_paths_and_logins(last)}")
        return outcomes[0]

    def _check_ends(self) -> str:
        """Check that the tests pass at GOOD and fail at BAD. Returns the problem, or "" if none.

        On the way it records missing goldens at GOOD, and notes in the plan which tests fail at BAD.
        """
        plan = self._plan
        shutil.rmtree(plan.kept / "goldens", ignore_errors=True)
        plan.records = True
        self._notes = []
        good = self._test_commit(self._good, "GOOD")
        plan.records = False
        if good.recorded:
            self._notes.append(
                f"{good.recorded} golden{' was' if good.recorded == 1 else 's were'} recorded at GOOD"
            )
            good = self._test_commit(
                self._good, "GOOD again"
            )  # a test that never repeats would blame any commit
        return self._problem_at_good(good) or self._check_bad(good)

    def _problem_at_good(self, good: CommitOutcome) -> str:
        """Return why GOOD does not pass, or "" if it does."""
        name = f"GOOD ({self._good[:10]})"
        failed = good.having("differs", "fails")
        if failed and not good.stray:
            remedy = "Name an older GOOD."
            if good.having("differs"):
                remedy = "If the golden is newer than GOOD, add --msprobe-golden to TEST to record one there."
            if self._notes and all(good.tests[test] == "differs" for test in failed):
                remedy = "Its golden was just recorded there, so make the test repeatable first."
            return f"{name} fails: {self._describe_failure(good, failed)}. {remedy}"
        if good.stray or good.problem or good.having("error") or not good.having("passed"):
            return self._cannot_run_message(name, good)
        return ""

    def _check_bad(self, good: CommitOutcome) -> str:
        """Test BAD, and watch the tests that newly fail there. Returns the problem, or "" if none."""
        plan = self._plan
        bad = self._test_commit(self._bad, "BAD")
        name = f"BAD ({self._bad[:10]})"
        plan.failures = ["differs"] if bad.having("differs") else ["differs", "fails"]
        plan.watched = [test for test in bad.having(*plan.failures) if good.tests.get(test) == "passed"]
        if plan.watched and not bad.stray:
            return ""
        if bad.stray or bad.problem or any(bad.tests.get(test) != "passed" for test in good.having("passed")):
            return self._cannot_run_message(name, bad)
        return (
            f"{name} passes, with the tests and tolerances of your working tree. If it fails for you, "
            "the cause is not in a commit: look at `git status` and `pytest-msprobe env`."
        )

    def _cannot_run_message(self, name: str, outcome: CommitOutcome) -> str:
        if outcome.stray:
            return (
                f"{name} was not what ran: {self._describe_failure(outcome, [])}. "
                "Put the folder of your project that "
                "holds the package on PYTHONPATH, and bisect will use each commit's."
            )
        why = self._describe_failure(outcome, outcome.having("error") or outcome.having("skipped"))
        return (
            f"{name} cannot run the test: {why}. Check TEST, or name another commit. Files that git ignores "
            "and submodules are not there."
        )

    def _describe_failure(self, outcome: CommitOutcome, tests: Sequence[str]) -> str:
        """Say in one line why the first of these tests did not pass."""
        if outcome.stray:
            return (
                f"{display_path(Path(outcome.stray), self._plan.top)} was imported from outside the worktree"
            )
        failed = [test for test in tests if outcome.tests.get(test, "passed") != "passed"]
        if failed:
            reason = f"{failed[0]}: {outcome.reasons[failed[0]]}"
        else:
            reason = outcome.problem or "the test did not run"
        return self._redact_paths_and_logins(reason)[:400].rstrip(".")

    def _redact_paths_and_logins(self, text: str) -> str:
        """Remove our temporary folders, the home folder and passwords in URLs from text."""
        text = text.replace(f"{self._plan.tree}/", "").replace(f"{self._plan.kept}/", "")
        return re.sub(r"//[^/\s]*@", "//", text.replace(f"{Path.home()}/", "~/"))

    def _describe_commit(self, commit: str, outcomes: dict[str, CommitOutcome]) -> Commit:
        plan = self._plan
        outcome = outcomes[commit]
        text = git.git(plan.tree, "log", "-1", "--no-show-signature", "--format=%p%n%s", commit, "--")
        parents, _, subject = text.partition("\n")
        verdict = plan.verdict(outcome)
        reason = (
            ""
            if verdict == "good"
            else self._describe_failure(outcome, self._failed_tests(outcome) or plan.watched)
        )
        return Commit(
            commit,
            self._redact_paths_and_logins(subject),
            merge=" " in parents,
            verdict=verdict,
            reason=reason,
        )

    def _failed_tests(self, outcome: CommitOutcome) -> list[str]:
        return [test for test in self._plan.watched if outcome.tests.get(test) in self._plan.failures]

    def _culprit_report(self, outcome: CommitOutcome) -> dict[str, Any]:
        """Return the first failed test's report, from the rank at fault. It may be empty."""
        folder = self._plan.out(outcome.commit) / "reports"
        files = [folder / name for name in outcome.reports.get(self._failed_tests(outcome)[0], [])]
        found: list[dict[str, Any]] = [json.loads(file.read_bytes()) for file in files]
        return next((one for one in found if one["culprit"]), {})

    def _build_result_and_clean_up(
        self, first: str, suspects: list[str], outcomes: dict[str, CommitOutcome]
    ) -> Bisection:
        """Build the result, and delete the output of every commit but the first bad one."""
        plan = self._plan
        report = self._culprit_report(outcomes[first])
        at_bad = self._culprit_report(outcomes[self._bad])
        if report and at_bad and report["culprit"]["name"] != at_bad["culprit"]["name"]:
            self._notes.append(
                f"at BAD the culprit is {at_bad['culprit']['name']}, so a later commit has changed more"
            )
        if later := [test for test in plan.watched if test not in self._failed_tests(outcomes[first])]:
            self._notes.append(f"{later[0]} fails at BAD but not yet here; bisect it by itself")
        for commit in outcomes.keys() - {first}:
            shutil.rmtree(plan.out(commit), ignore_errors=True)
        for file in (plan.out(first) / REPROS).glob("*/*.py"):
            self._redirect_repro(file)
        tested = {commit: self._describe_commit(commit, outcomes) for commit in outcomes}
        return Bisection(
            suspects=[tested[commit] for commit in suspects],
            tested=list(tested.values()),
            test=self._failed_tests(outcomes[first])[0],
            report=report,
            folder=display_path(plan.out(first), Path.cwd()),
            notes=self._notes,
        )

    def _redirect_repro(self, repro: Path) -> None:
        """Make a repro import the user's own op from their tree, as the worktree will go."""
        old, new = (
            repr(os.path.relpath(top, repro.parent))[:-1] for top in (self._plan.tree, self._plan.top)
        )
        repro.write_text(repro.read_text("utf-8").replace(old, new), "utf-8")
