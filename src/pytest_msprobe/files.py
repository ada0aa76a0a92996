"""Read text in whatever encoding it was saved in, and write files atomically."""

import math
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from pytest_msprobe.errors import MsprobeError

# GB18030 includes GBK. With single-byte encodings among the candidates, some short GBK files are misread.
ENCODINGS = ("utf_8", "utf_16", "utf_32", "gb18030")


def decode_text(raw: bytes, what: str, encodings: Sequence[str] = ENCODINGS) -> str:
    """Return the bytes as text, in the likeliest of ``encodings``. ``what`` names the file in an error."""
    from charset_normalizer import from_bytes  # most runs decode no file, and need not wait for the import

    # Scripts and logs do not look like prose, so no threshold may reject an encoding for how the text looks.
    best = from_bytes(raw, cp_isolation=[*encodings], threshold=math.inf, preemptive_behaviour=False).best()
    if best is None:
        raise MsprobeError(f"Cannot read {what}: it is not text in UTF-8, UTF-16 or GBK. Save it as UTF-8.")
    return str(best)


def read_text(path: Path, what: str) -> str:
    """Read a file that a person wrote or edited. ``what`` names it in an error."""
    try:
        raw = path.read_bytes()
    except OSError as error:
        raise MsprobeError(f"Cannot read {what}: {error.strerror}. Check the path.") from None
    return decode_text(raw, what)


def partial_path(path: Path) -> Path:
    """Return the hidden file beside ``path`` that this process writes before it renames it to ``path``."""
    return path.with_name(f".{path.name}.{os.getpid()}.partial")


@contextmanager
def atomic_write(path: Path) -> Iterator[Path]:
    """Yield a temporary path to write to, which replaces ``path`` only if the block succeeds."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = partial_path(path)
    try:
        yield partial
        partial.replace(path)
    finally:
        with suppress(OSError):
            partial.unlink()
