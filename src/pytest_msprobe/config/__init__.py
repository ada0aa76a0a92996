"""The project's settings, from pyproject.toml.

This module loads in every pytest run, so it imports the parser only for a file that mentions this plugin.
"""

from __future__ import annotations

import json
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from pytest_msprobe.judge.rules import Rule


class Project(NamedTuple):
    """The settings of the [tool.pytest-msprobe] table, with their defaults."""

    seed: int = 0
    rules: tuple[Rule, ...] = ()
    devices: tuple[str, ...] = ("cpu", "cuda", "npu")
    shrink_seconds: float = 10.0
    rank_timeout: float = 120.0
    tensor_store: str = ""
    tensor_cache: str = ".msprobe/tensors"
    mindspore_dump: str = ""


def nearest_project(folder: Path) -> tuple[Path, Project]:
    """Find the nearest pyproject.toml at or above ``folder``, and return its folder and its settings.

    This is for commands and scripts, which have no pytest rootdir.
    """
    for root in (folder, *folder.parents):
        if (root / "pyproject.toml").is_file():
            return root, read_project(root / "pyproject.toml")
    return folder, read_project(folder / "pyproject.toml")


def read_project(path: Path) -> Project:
    """Return the settings in a pyproject.toml, or the defaults if there is no such file."""
    try:
        raw = path.read_bytes()
    except OSError:
        return Project()
    # TOML is Unicode by its specification, so `files.decode_text` has nothing to guess, and is slow to
    # import.
    text = raw.decode(json.detect_encoding(raw), errors="replace")
    if "probe" not in text.lower():  # mistakes in a file that does not mention us are not ours to report
        return Project()
    from pytest_msprobe.config.table import parse_project

    return parse_project(text, path)
