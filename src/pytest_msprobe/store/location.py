"""Where goldens live."""

import hashlib
import os
import re
import shlex
from pathlib import Path

SUFFIX = ".msprobe"
FOLDER = "goldens"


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


def show(path: Path, root: Path) -> str:
    """Relative to the project where that is short, and never with the name of the home folder."""
    if path.is_relative_to(root):
        return path.relative_to(root).as_posix()
    if not path.is_relative_to(Path.home()):
        return path.as_posix()
    if root.is_relative_to(Path.home()):
        return Path(os.path.relpath(path, root)).as_posix()
    return f"~/{path.relative_to(Path.home()).as_posix()}"


def quoted(shown: str) -> str:
    """For a shell, which must still see the tilde."""
    return f"~/{shlex.quote(shown[2:])}" if shown.startswith("~/") else shlex.quote(shown)
