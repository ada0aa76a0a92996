"""Pin the user's current tests and configuration, so that every commit runs the same ones."""

from __future__ import annotations

import os
import re
import shutil
from pathlib import Path, PurePosixPath

from pytest_msprobe.store.location import SUFFIX
from pytest_msprobe.tools.bisect import git
from pytest_msprobe.tools.bisect.plan import Plan

_CONFIGURATION = re.compile(r"(.*/)?(pyproject\.toml|\.?pytest\.(ini|toml)|tox\.ini|setup\.cfg)")
_COLLECTED = re.compile(r"(.*/)?(conftest|test_[^/]*|[^/]*_test)\.py")
_AMONG_TESTS = re.compile(r"(.*/)?tests?/")


def is_test(name: str) -> bool:
    """Whether a file is test code or lies in a folder of tests. Goldens do not count."""
    return bool(_COLLECTED.fullmatch(name) or _AMONG_TESTS.match(name)) and not name.endswith(SUFFIX)


def may_be_used_by(name: str, tests: list[str]) -> bool:
    """Whether it is the file of one of these tests, or code that any test may use."""
    own = PurePosixPath(name).name
    if own == "conftest.py" or not _COLLECTED.fullmatch(name):
        return own.endswith(".py")
    return any(PurePosixPath(test.partition("::")[0]).name == own for test in tests)


def snapshot(plan: Plan) -> None:
    """Copy the pinned files and the tensor store aside once, so that the user may go on working."""
    listed = git.file_names(plan.top, "ls-files", "--cached", "--others", "--exclude-standard")
    for name in {*plan.named, *(name for name in listed if is_test(name) or _CONFIGURATION.fullmatch(name))}:
        if (plan.top / name).is_file():
            (plan.held / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(plan.top / name, plan.held / name)
    if plan.store and (plan.top / plan.store).is_dir():
        shutil.copytree(plan.top / plan.store, plan.scratch / "store")
    (plan.scratch / "store").mkdir(exist_ok=True)


def copy_into_worktree(plan: Plan) -> None:
    """Replace the tests and configuration of the checked-out commit with the pinned ones."""
    for name in git.file_names(plan.tree, "ls-files"):
        configures = _CONFIGURATION.fullmatch(name) or (name in plan.named and not name.endswith(".py"))
        if configures or (_COLLECTED.fullmatch(name) and not plan.own_tests):
            _clear_path(plan.tree, name)
    for file in plan.held.rglob("*"):
        name = file.relative_to(plan.held).as_posix()
        if file.is_file() and not (plan.own_tests and (plan.tree / name).is_file()):
            shutil.copy(file, _clear_path(plan.tree, name))
    if plan.store:
        _clear_path(plan.tree, plan.store).symlink_to(plan.scratch / "store")
    (plan.tree / plan.here).mkdir(parents=True, exist_ok=True)


def _clear_path(tree: Path, name: str) -> Path:
    """Remove whatever is in the way of a file in the worktree, and return the file's path.

    Links on the way are removed too, since one that a commit holds may lead out of the worktree.
    """
    place = tree
    for part in PurePosixPath(name).parts:
        place.mkdir(exist_ok=True)
        place /= part
        if place.is_symlink() or place.is_file():
            place.unlink()
    if os.path.lexists(place):
        shutil.rmtree(place)
    return place
