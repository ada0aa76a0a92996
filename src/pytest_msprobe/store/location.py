"""The paths of goldens, and how paths are shown to the user."""

import hashlib
import os
import re
import shlex
from pathlib import Path

SUFFIX = ".msprobe"
FOLDER = "goldens"


def file_stem(label: str, owner: str = "") -> str:
    """Turn a label into a short file name that is valid on every file system.

    The name ends in a hash of ``owner`` and the label, which keeps apart labels that differ only in case or
    in characters beyond ASCII.
    """
    readable = re.sub(r"[^A-Za-z0-9_]+", "-", label.replace("::", "-")).strip("-")[:80].rstrip("-")
    digest = hashlib.sha256((owner + label).encode(errors="backslashreplace")).hexdigest()
    return f"{readable or 'check'}.{digest[:8]}"


def of_rank(golden: Path, rank: int, size: int) -> Path:
    """Return the path of one rank's golden, in a run of ``size`` ranks."""
    return golden.with_suffix(f".rank{rank}of{size}{SUFFIX}")


def golden_folder(test_file: Path, root: Path, chosen: Path | None) -> Path:
    """Return the folder that holds the goldens of one test file, and nothing else.

    ``chosen`` is the folder given as --msprobe-dir, if any.
    """
    if chosen is None:
        return test_file.parent / FOLDER / test_file.stem
    if test_file.is_relative_to(root):
        return chosen / test_file.relative_to(root).with_suffix("")
    return chosen / file_stem("/".join(test_file.parts[-3:]))


def display_path(path: Path, root: Path) -> str:
    """Spell a path for a message: relative to ``root`` where possible, and without the home folder's name."""
    if path.is_relative_to(root):
        return path.relative_to(root).as_posix()
    if not path.is_relative_to(Path.home()):
        return path.as_posix()
    if root.is_relative_to(Path.home()):
        return Path(os.path.relpath(path, root)).as_posix()
    return f"~/{path.relative_to(Path.home()).as_posix()}"


def shell_quote_path(shown: str) -> str:
    """Quote a path from ``display_path`` for a shell, leaving a leading tilde for the shell to expand."""
    return f"~/{shlex.quote(shown[2:])}" if shown.startswith("~/") else shlex.quote(shown)
