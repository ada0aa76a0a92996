"""Stage a golden in a hidden file, so that one rename can later put it in its place."""

from __future__ import annotations

import errno
import filecmp
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from pytest_msprobe.errors import MsprobeError
from pytest_msprobe.files import partial_path

_RETRIES = 8


@dataclass(frozen=True)
class StagedGolden:
    """A golden in the hidden ``file``, waiting to be committed to ``path`` or discarded.

    This is ``files.atomic_write`` in two steps: whether to commit is decided later, and may be decided by
    another process.
    """

    path: Path
    shown: str
    file: Path

    @classmethod
    def beside(cls, path: Path, shown: str) -> StagedGolden:
        """Create the empty hidden file for a golden that is to go to ``path``."""
        staged = cls(path, shown, partial_path(path))
        with staged.writing():
            for _ in range(_RETRIES):  # another rank or worker may remove the folder while it is empty
                with suppress(FileNotFoundError, FileExistsError):
                    return staged._create()
            return staged._create()

    def _create(self) -> StagedGolden:
        self.path.parent.mkdir(parents=True, exist_ok=True)
        for leftover in self.path.parent.glob(f".{self.path.name}.*.partial"):  # from a run that was killed
            leftover.unlink(missing_ok=True)
        self.file.touch()
        return self

    @contextmanager
    def writing(self) -> Iterator[None]:
        """Turn an OSError in the block into a message for the user, and discard the hidden file."""
        try:
            yield
        except OSError as error:
            self.discard()
            full = error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
            remedy = "Free some space" if full else "Make the folder writable"
            raise MsprobeError(
                f"Cannot write the golden {self.shown}: {error.strerror}. {remedy}, or choose another "
                "(for a test, with --msprobe-dir). An earlier golden, if there is one, is unchanged."
            ) from None

    def commit(self) -> bool:
        """Put the golden in its place. Returns False if the same bytes were there already."""
        with self.writing():
            filecmp.clear_cache()
            if self.path.is_file() and filecmp.cmp(self.path, self.file, shallow=False):
                self.file.unlink()
                return False
            self.file.replace(self.path)
        return True

    def discard(self) -> None:
        """Delete the hidden file, and its folder if nothing else is in it."""
        with suppress(OSError):
            self.file.unlink(missing_ok=True)
            self.path.parent.rmdir()
