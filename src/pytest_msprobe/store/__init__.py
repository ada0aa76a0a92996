"""Goldens and dumps: where they live, and their formats. This module loads in every pytest run."""

from pathlib import Path

REPROS, REPRO_MARK = "repros", ".msprobe-repros"


def mark_repros(folder: Path) -> None:
    (folder / REPRO_MARK).write_text("pytest collects the repros in this folder only when asked by name.\n")
