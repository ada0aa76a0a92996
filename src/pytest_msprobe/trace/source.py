"""Find the line of the user's code that made a call, and write its path so that it is the same anywhere."""

import os
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path
from types import CodeType, FrameType

_PACKAGE = Path(__file__).parent.parent
_STDLIB = Path(os.__file__).parent


def portable_path(path: Path, root: Path) -> str:
    """Return a path without the parts that depend on the machine.

    It is relative to site-packages, the project's root or an entry of ``sys.path``. Failing those, it is the
    bare file name.
    """
    for index in reversed(range(len(path.parts))):
        if path.parts[index] in ("site-packages", "dist-packages"):
            return "/".join(path.parts[index + 1 :])
    bases = sorted((Path(entry) for entry in sys.path if entry), key=lambda base: -len(base.parts))
    for base in (root, *bases):
        reveals_home = base in Path.home().parents and path.is_relative_to(Path.home())
        if path.is_relative_to(base) and not reveals_home:
            return path.relative_to(base).as_posix()
    return path.name


def is_library(file: str) -> bool:
    """Whether the file belongs to an installed package or to Python itself."""
    return "site-packages" in file or "dist-packages" in file or file.startswith(f"{_STDLIB}{os.sep}")


class Locator:
    """Finds the user's innermost frame on a stack. ``frameworks`` are the folders whose frames to skip."""

    def __init__(self, root: Path, frameworks: Iterable[Path]) -> None:
        self._root = root
        self._hidden = (_PACKAGE, *frameworks)
        self._shown_paths: dict[str, str | None] = {}
        # Caches locations by code id and instruction. Holding the code object keeps its id from being reused.
        self._lines: dict[tuple[int, int], tuple[str, CodeType]] = {}

    def here(self, skip: int = 0) -> str:
        """Return ``file:line`` of the innermost frame that is neither the framework's, Python's nor ours.

        ``skip`` frames above the caller's are known to be ours, and are not looked at.
        """
        frame: FrameType | None = sys._getframe(1 + skip)
        while frame is not None:
            code = frame.f_code
            try:
                shown = self._shown_paths[code.co_filename]
            except KeyError:
                shown = self._shown_paths[code.co_filename] = self._shown_path(Path(code.co_filename))
            if shown:
                key = id(code), frame.f_lasti
                if key not in self._lines:
                    self._lines[key] = f"{shown}:{frame.f_lineno}", code
                return self._lines[key][0]
            frame = frame.f_back
        return ""

    def innermost(self, frames: Sequence[tuple[Path, object]]) -> str:
        """Do what ``here`` does for a saved stack, given as files and lines from the outside in."""
        shown = ((self._shown_path(file), line) for file, line in reversed(frames) if file.name[:1] != "<")
        return next((f"{file}:{line}" for file, line in shown if file), "")

    def _shown_path(self, path: Path) -> str | None:
        """Return the path as reports show it, or None if the file is not the user's."""
        standard = path.is_relative_to(_STDLIB) and "site-packages" not in path.parts
        if standard or path.name.startswith("<frozen") or any(map(path.is_relative_to, self._hidden)):
            return None
        return portable_path(path, self._root)
