"""Read and write the file of ``pytest-msprobe env --save``."""

from __future__ import annotations

import json
import re
from pathlib import Path
from typing import Any

import msgspec

from pytest_msprobe.errors import MsprobeError
from pytest_msprobe.files import atomic_write, read_text
from pytest_msprobe.tools.env.survey import EnvSurvey

FORMAT = "pytest-msprobe environment"
VERSION = 1
_REMEDY = "Write it with `pytest-msprobe env --save`."


def to_json_document(survey: EnvSurvey) -> dict[str, Any]:
    """Return the survey as plain data, with the format's name and version."""
    return {"format": FORMAT, "version": VERSION, **msgspec.to_builtins(survey)}


def is_saved(path: Path) -> bool:
    """Whether the file starts like a saved survey, even if an editor has saved it again as UTF-16."""
    with path.open("rb") as file:
        return FORMAT.encode() in file.read(512).replace(b"\0", b"")


def require_replaceable(path: Path, shown: str) -> None:
    """Refuse a path for --save unless it is a new or empty JSON file, or a saved survey."""
    if path.suffix.lower() != ".json" or path.is_dir():
        raise MsprobeError(f"--save {shown} is not a name for a JSON file. Name a .json file.")
    if path.is_file() and path.stat().st_size and not is_saved(path):
        raise MsprobeError(f"--save would overwrite {shown}, which it did not write. Name another file.")


def write(survey: EnvSurvey, path: Path, shown: str) -> None:
    """Save the survey atomically, as JSON with one line for each fact and for each list."""
    text = json.dumps(to_json_document(survey), indent=1)
    text = re.sub(r"\[\n[^{}]*?\n *\]", lambda found: re.sub(r"\n *", "", found[0]), text)
    try:
        with atomic_write(path) as partial:
            partial.write_text(text + "\n", "utf-8")
    except OSError as error:
        raise MsprobeError(f"Cannot write {shown}: {error.strerror}. Choose another place.") from None


def read(path: Path, shown: str) -> EnvSurvey:
    """Read a saved survey, and refuse one that is damaged or of a newer format."""
    try:
        found = json.loads(read_text(path, shown))
        if not isinstance(found, dict) or found.get("format") != FORMAT:
            raise MsprobeError(f"{shown} is not a saved environment. {_REMEDY}")
        if msgspec.convert(found.get("version"), int) > VERSION:
            raise MsprobeError(
                f"{shown} has format version {found['version']}, newer than the {VERSION} that this release "
                "reads. Upgrade pytest-msprobe."
            )
        return msgspec.convert(found, EnvSurvey)
    except (ValueError, msgspec.ValidationError, RecursionError) as error:
        raise MsprobeError(f"{shown} is damaged ({error}). {_REMEDY}") from None
