"""Test one commit. ``git bisect run`` starts this, and takes its status as the verdict."""

from __future__ import annotations

import os
import subprocess
import sys
from pathlib import Path

from pytest_msprobe.tools.bisect import git, pinned_files
from pytest_msprobe.tools.bisect.plan import VARIABLE, CommitOutcome, Plan

# The exit statuses that `git bisect run` understands.
_STATUS = {"good": 0, "bad": 1, "skipped": 125}
_ABORT = 255


def _pytest_environment(plan: Plan, commit: str) -> dict[str, str]:
    """Return pytest's variables, in which the commit's code comes before any installed copy."""
    import_path = []
    for name in plan.import_path:
        folder = plan.tree / name
        is_package = folder.name == "src" and (folder / "__init__.py").exists()
        if folder.is_dir() and not is_package:
            import_path.append(str(folder))
    given = filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))
    import_path += [str(plan.top / plan.here / entry) for entry in given]
    variables = git.environment_without_repo()
    variables.pop("PYTHONPYCACHEPREFIX", None)
    return variables | {
        "PYTHONPATH": os.pathsep.join(import_path),
        "PYTHONDONTWRITEBYTECODE": "1",
        "PWD": str(plan.tree / plan.here),
        VARIABLE: f"{commit}:{plan.scratch}",
    }


def _test_commit(plan: Plan, commit: str) -> CommitOutcome:
    """Check the commit out, put the user's tests over it, and run pytest."""
    for words in (["checkout", "--quiet", "--force", "--detach", commit], ["clean", "-ffdxq"]):
        command = [*git.GIT, "--git-dir=.git", "--work-tree=.", *words]  # never a repository further up
        subprocess.run(command, cwd=plan.tree, env=git.environment_without_repo(), check=True)
    pinned_files.copy_into_worktree(plan)
    plan.latest.unlink(missing_ok=True)
    plan.out(commit).mkdir(parents=True, exist_ok=True)
    log = plan.out(commit) / "pytest.log"
    with log.open("wb") as stream:
        status = subprocess.call(
            [sys.executable, "-m", "pytest", "-p", f"{__package__}.pytest_plugin", *plan.arguments],
            cwd=plan.tree / plan.here,
            env=_pytest_environment(plan, commit),
            stdout=stream,
            stderr=stream,
        )
    [outcome] = CommitOutcome.all_in(plan.latest) or [CommitOutcome()]
    if not outcome.problem and (status not in (0, 1) or not outcome.tests):
        lines = log.read_text("utf-8", "replace").splitlines()
        errors = [line for line in lines if line.startswith(("E ", "ERROR: ")) or ": error: " in line]
        ending = "no test was chosen" if status in (0, 5) else f"pytest ended with status {status}"
        outcome.problem = errors[-1].removeprefix("E ").strip() if errors else ending
    outcome.commit = commit
    return outcome


def main(scratch: str, revision: str = "BISECT_HEAD") -> int:
    """Test a revision, add its outcome to the journal, and return the exit status for git."""
    try:
        plan = Plan.load(Path(scratch))
        outcome = _test_commit(plan, git.git(plan.tree, "rev-parse", revision))
        outcome.save(plan.journal)
    except Exception as error:  # Python's own status would call the commit bad
        print(f"{type(error).__name__}: {error}", file=sys.stderr)
        return _ABORT
    return _STATUS[plan.verdict(outcome)]
