"""Find the goldens that no test used, and know when that cannot be said."""

from __future__ import annotations

import os
from collections.abc import Iterator
from fnmatch import fnmatch
from pathlib import Path

import pytest

from pytest_msprobe.plugin.ownership import Ownership
from pytest_msprobe.plugin.settings import PluginSettings
from pytest_msprobe.store import location

# The flags that leave tests out, by pytest's name for each option.
_NARROWING_FLAGS = {
    "keyword": "-k",
    "markexpr": "-m",
    "lf": "--lf",
    "stepwise": "--sw",
    "deselect": "--deselect",
    "ignore": "--ignore",
    "ignore_glob": "--ignore-glob",
    "maxfail": "-x or --maxfail",
    "collectonly": "--collect-only",
    "setuponly": "--setup-only",
    "setupplan": "--setup-plan",
    "showfixtures": "--fixtures",
    "pyargs": "--pyargs",
}


def narrowed_by(config: pytest.Config) -> str | None:
    """Say what on the command line leaves tests out, if anything does."""
    for option, flag in _NARROWING_FLAGS.items():
        if config.getoption(option, None):
            return f"{flag} was given"
    return "tests were chosen by name" if any("::" in argument for argument in config.args) else None


def unused_goldens(
    config: pytest.Config, settings: PluginSettings, ran: set[Path], used: set[Path]
) -> dict[Path, Path]:
    """Return this suite's goldens that no test used, each with the test file that recorded it.

    They are sought for the test files that ran, and for those that are gone from the folders that ran.
    """
    files = set(ran)
    ownership = Ownership(settings)
    for argument in config.args:
        if (path := Path(os.path.normpath(config.invocation_params.dir / argument))).is_dir():
            files.update(_removed_files(path, settings, config.getini("norecursedirs")))
    unused = {}
    for file in sorted(files):
        for golden in sorted(ownership.folder(file).glob(f"*{location.SUFFIX}")):
            if golden not in used and golden.is_file() and ownership.owns(file, golden):
                unused[golden] = file
    return unused


def _removed_files(tests: Path, settings: PluginSettings, skipped: list[str]) -> Iterator[Path]:
    """Yield the test files under ``tests`` that no longer exist, but still have a folder of goldens."""
    golden_dir = settings.golden_dir
    if golden_dir is not None and not tests.is_relative_to(settings.root):
        return
    start = tests if golden_dir is None else golden_dir / tests.relative_to(settings.root)
    for top, children, _ in os.walk(start):
        folder = Path(top)
        children[:] = [name for name in children if not any(fnmatch(name, pattern) for pattern in skipped)]
        if golden_dir is None and (folder / "pyvenv.cfg").exists():  # It is a virtual environment.
            children.clear()
        if golden_dir is None and folder.parent.name == location.FOLDER:
            tests_folder = folder.parent.parent
        elif golden_dir is not None and folder != golden_dir:
            tests_folder = settings.root / folder.parent.relative_to(golden_dir)
        else:
            continue
        if not (file := tests_folder / f"{folder.name}.py").exists():
            yield file
