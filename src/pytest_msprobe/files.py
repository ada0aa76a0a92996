"""Files that people write by hand, in whatever encoding their editor chose."""

from pathlib import Path

from charset_normalizer import from_bytes

from pytest_msprobe.errors import MsprobeError

_ENCODINGS = ["utf_8", "utf_16", "utf_32", "gb18030"]


def read_text(path: Path, what: str) -> str:
    try:
        raw = path.read_bytes()
    except OSError as error:
        raise MsprobeError(f"Cannot read {what}: {error.strerror}. Check the path.") from None
    readings = from_bytes(raw, cp_isolation=_ENCODINGS, threshold=1.0, preemptive_behaviour=False)
    # A short text in UTF-8 can look likelier as GBK, and nearly any bytes are valid UTF-16.
    found = [r for r in readings if r.bom or not r.encoding.startswith(("utf_16", "utf_32"))]
    if not found:
        raise MsprobeError(f"Cannot read {what}: it is not text in UTF-8, UTF-16 or GBK. Save it as UTF-8.")
    return str(min(found, key=lambda reading: reading.encoding == "gb18030")).removeprefix("\ufeff")
