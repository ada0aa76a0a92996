"""What pyproject.toml asks for. This loads in every pytest run, so the parser waits until needed."""

from __future__ import annotations

import codecs
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from pytest_msprobe.judge.rules import Rule


class Project(NamedTuple):
    seed: int = 0
    rules: tuple[Rule, ...] = ()
    devices: tuple[str, ...] = ("cpu", "cuda", "npu")
    shrink_seconds: float = 10.0
    rank_timeout: float = 120.0
    tensor_store: str = ""
    tensor_cache: str = ".msprobe/tensors"
    mindspore_dump: str = ""


def nearest_project(folder: Path) -> tuple[Path, Project]:
    """Outside pytest: the folder of the nearest pyproject.toml, and what that says."""
    root = next(
        (place for place in (folder, *folder.parents) if (place / "pyproject.toml").is_file()), folder
    )
    return root, read_project(root / "pyproject.toml")


def read_project(path: Path) -> Project:
    try:
        raw = path.read_bytes()
    except OSError:
        return Project()
    wide = raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    text = raw.decode("utf-16" if wide else "utf-8-sig", errors="replace")
    if "probe" not in text.lower():  # a project that does not configure us is not ours to criticise
        return Project()
    from pytest_msprobe.config.table import parse_project

    return parse_project(text, path)
