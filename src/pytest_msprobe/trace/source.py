"""The user's source line behind a call, spelled without the machine's own paths."""

import os
import sys
from collections.abc import Iterable
from pathlib import Path
from types import FrameType

_PACKAGE = Path(__file__).parent.parent
_STDLIB = Path(os.__file__).parent


def portable(path: Path, root: Path) -> str:
    """Relative to the installed package, the project or the import path; else the bare file name."""
    for index in reversed(range(len(path.parts))):
        if path.parts[index] in ("site-packages", "dist-packages"):
            return "/".join(path.parts[index + 1 :])
    bases = sorted((Path(entry) for entry in sys.path if entry), key=lambda base: -len(base.parts))
    for base in (root, *bases):
        spells_home = base in Path.home().parents and path.is_relative_to(Path.home())
        if path.is_relative_to(base) and not spells_home:
            return path.relative_to(base).as_posix()
    return path.name


class Locator:
    def __init__(self, root: Path, frameworks: Iterable[Path]) -> None:
        self._root = root
        self._hidden = (_PACKAGE, *frameworks)
        self._files: dict[str, str | None] = {}

    def here(self) -> str:
        """``file:line`` of the innermost frame that is neither the framework's, Python's nor ours."""
        frame: FrameType | None = sys._getframe(1)
        while frame is not None:
            file = frame.f_code.co_filename
            if file not in self._files:
                self._files[file] = self._spell(Path(file))
            if shown := self._files[file]:
                return f"{shown}:{frame.f_lineno}"
            frame = frame.f_back
        return ""

    def _spell(self, path: Path) -> str | None:
        standard = path.is_relative_to(_STDLIB) and "site-packages" not in path.parts
        if standard or path.name.startswith("<frozen") or any(map(path.is_relative_to, self._hidden)):
            return None
        return portable(path, self._root)
