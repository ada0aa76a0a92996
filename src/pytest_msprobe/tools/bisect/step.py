"""Test one commit. ``git bisect run`` starts this, and takes its status as the verdict."""

from __future__ import annotations

import os
import subprocess
import sys
from pathlib import Path

from pytest_msprobe.tools.bisect import git, pinned_files
from pytest_msprobe.tools.bisect.plan import VARIABLE, Outcome, Plan

_STATUS = {"good": 0, "bad": 1, "skipped": 125}
_ABORT = 255


def _environment(plan: Plan, commit: str) -> dict[str, str]:
    """The commit's code comes before an editable or installed copy. A src with an __init__ is a package."""
    folders = [plan.tree / name for name in plan.import_path]
    path = [str(f) for f in folders if f.is_dir() and not (f.name == "src" and (f / "__init__.py").exists())]
    given = filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))
    path += [str(plan.top / plan.here / entry) for entry in given]
    return {name: text for name, text in git.environment().items() if name != "PYTHONPYCACHEPREFIX"} | {
        "PYTHONPATH": os.pathsep.join(path),
        "PYTHONDONTWRITEBYTECODE": "1",
        "PWD": str(plan.tree / plan.here),
        VARIABLE: f"{commit}:{plan.scratch}",
    }


def _test(plan: Plan, commit: str) -> Outcome:
    for words in (["checkout", "--quiet", "--force", "--detach", commit], ["clean", "-ffdxq"]):
        command = [*git.GIT, "--git-dir=.git", "--work-tree=.", *words]  # never a repository further up
        subprocess.run(command, cwd=plan.tree, env=git.environment(), check=True)
    pinned_files.lay_over(plan)
    plan.latest.unlink(missing_ok=True)
    plan.out(commit).mkdir(parents=True, exist_ok=True)
    log = plan.out(commit) / "pytest.log"
    with log.open("wb") as stream:
        status = subprocess.call(
            [sys.executable, "-m", "pytest", "-p", f"{__package__}.pytest_plugin", *plan.arguments],
            cwd=plan.tree / plan.here,
            env=_environment(plan, commit),
            stdout=stream,
            stderr=stream,
        )
    [outcome] = Outcome.all_in(plan.latest) or [Outcome()]
    if not outcome.problem and (status not in (0, 1) or not outcome.tests):
        lines = log.read_text("utf-8", "replace").splitlines()
        errors = [line for line in lines if line.startswith(("E ", "ERROR: ")) or ": error: " in line]
        ending = "no test was chosen" if status in (0, 5) else f"pytest ended with status {status}"
        outcome.problem = errors[-1].removeprefix("E ").strip() if errors else ending
    outcome.commit = commit
    return outcome


def main(scratch: str, revision: str = "BISECT_HEAD") -> int:
    try:
        plan = Plan.load(Path(scratch))
        outcome = _test(plan, git.git(plan.tree, "rev-parse", revision))
        outcome.save(plan.journal)
    except Exception as error:  # Python's own status would call the commit bad
        print(f"{type(error).__name__}: {error}", file=sys.stderr)
        return _ABORT
    return _STATUS[plan.verdict(outcome)]
