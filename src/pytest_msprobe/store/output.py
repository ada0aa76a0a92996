"""Tell the plugin's own output from the user's files, which may share a folder with it.

This module loads in every pytest run.
"""

from __future__ import annotations

import re
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from pytest_msprobe.store import REPROS

SIGNATURE = "# Written by pytest-msprobe."  # the second line of a repro
_MARK = ".msprobe-repros"
_OWN_NAMES = re.compile(r"(repro-)?report\.(md|html)|reports|repros|timelines|kernels|exceptions|tensors")


def free_name(path: Path, is_ours: Callable[[Path], bool]) -> Path:
    """Return ``path``, or the same name with a prefix if something of the user's is there."""
    candidate = path
    number = 0
    with suppress(OSError):  # whatever writes there reports a folder that cannot be searched
        while (candidate.exists() or candidate.is_symlink()) and not is_ours(candidate):
            number += 1
            prefix = "msprobe" if number == 1 else f"msprobe{number}"
            candidate = path.with_name(f"{prefix}-{path.name}")
    return candidate


def starts_with(file: Path, pattern: str) -> bool:
    """Whether it is a readable file whose start matches the regular expression."""
    try:
        if not file.is_file():
            return False
        with file.open(encoding="utf-8", errors="replace") as stream:
            return re.match(pattern, stream.read(8192)) is not None
    except OSError:
        return False


def ignore_in_git(folder: Path) -> None:
    """Keep the default output folder out of git, unless the user keeps files there."""
    if all(_OWN_NAMES.fullmatch(entry.name) for entry in folder.iterdir()):
        (folder / ".gitignore").write_text("*\n")


def repros_folder(out: Path) -> Path:
    """Choose the folder for repros in ``out``. It will be marked, so it must not be one of the user's."""
    return free_name(out / REPROS, lambda folder: is_marked(folder) or _is_empty(folder))


def _is_empty(folder: Path) -> bool:
    return folder.is_dir() and not any(folder.iterdir())


def mark_repros(folder: Path) -> None:
    """Mark a folder as holding repros, so that pytest collects them only when asked by name."""
    (folder / _MARK).write_text("pytest collects the repros in this folder only when asked by name.\n")


def is_marked(folder: Path) -> bool:
    """Whether ``mark_repros`` has marked the folder."""
    return folder.name.endswith(REPROS) and (folder / _MARK).exists()


def repro_tag(folder: Path) -> str:
    """Return the tag in a repro's file names. It is unique, so pytest can run several repros at once."""
    return folder.name.rpartition(".")[2].replace("-", "_")


def is_repro(file: Path) -> bool:
    """Whether it is a test that the plugin wrote, under the name that the plugin gave it."""
    name = rf"test_\w*_{re.escape(repro_tag(file.parent))}(_\w+)?\.py"
    return bool(re.fullmatch(name, file.name)) and starts_with(file, rf"# Op .*\n{re.escape(SIGNATURE)}")


def repro_files(folder: Path) -> set[Path]:
    """Return the tests that the plugin wrote in a repro's folder, and the files that they load."""
    files = set(filter(is_repro, folder.glob("test_*.py")))
    for test in list(files):
        source = test.read_text("utf-8", "replace")
        files.update(folder / name for name in re.findall(r"with_name\('(\w+\.safetensors)'\)", source))
    return files


def holds_only_a_repro(folder: Path) -> bool:
    """Whether the folder can be replaced with no loss to the user."""
    return folder.is_dir() and set(folder.iterdir()) - {folder / "__pycache__"} <= repro_files(folder)
