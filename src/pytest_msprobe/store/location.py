"""Where goldens live. Standard library only: the plugin's summary uses it in every run."""

import hashlib
import re
from pathlib import Path

SUFFIX = ".msprobe"
FOLDER = "goldens"
REPROS, REPRO_MARK = "repros", ".msprobe-repros"


def file_stem(label: str, owner: str = "") -> str:
    """Short and safe on every disk. The hash keeps apart labels that differ in case or beyond ASCII."""
    readable = re.sub(r"[^A-Za-z0-9_]+", "-", label.replace("::", "-")).strip("-")[:80].rstrip("-")
    digest = hashlib.sha256((owner + label).encode(errors="backslashreplace")).hexdigest()
    return f"{readable or 'check'}.{digest[:8]}"


def of_rank(golden: Path, rank: int, size: int) -> Path:
    return golden.with_suffix(f".rank{rank}of{size}{SUFFIX}")


def golden_folder(test_file: Path, root: Path, chosen: Path | None) -> Path:
    """The folder that holds the goldens of one test file, and nothing else."""
    if chosen is None:
        return test_file.parent / FOLDER / test_file.stem
    if test_file.is_relative_to(root):
        return chosen / test_file.relative_to(root).with_suffix("")
    return chosen / file_stem("/".join(test_file.parts[-3:]))
