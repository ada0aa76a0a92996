"""The JSON files of one process and step, even if a dump was cut short."""

from __future__ import annotations

import json
import re
from contextlib import suppress
from pathlib import Path, PurePosixPath
from typing import Any

import msgspec

from pytest_msprobe.errors import MsprobeError
from pytest_msprobe.trace.source import portable

_DATA = re.compile(r'"data"\s*:\s*\{')
_KEY = re.compile(r'[\s,]*("(?:[^"\\]|\\.)*")\s*:\s*')
_FRAME = re.compile(r'File "?(.*?)"?, line (\d+)')
_NOT_THE_USERS = re.compile(
    r"-packages/(torch|torch_npu|mindspore|msprobe)/|/lib/python[\d.]+/(?!\w+-packages/)"
)


def _parse(raw: bytes) -> Any:
    try:
        return msgspec.json.decode(raw)
    except ValueError:  # the slower parser knows bare NaN and byte order marks
        return json.loads(raw)


def _complete_entries(text: str) -> dict[str, Any] | None:
    """The part of a dump before the place where it breaks off."""
    if (start := _DATA.search(text)) is None:
        return None
    document: dict[str, Any] = json.loads(text[: start.end()] + "}}")
    position = start.end()
    decoder = json.JSONDecoder()
    with suppress(ValueError):
        while key := _KEY.match(text, position):
            document["data"][json.loads(key[1])], position = decoder.raw_decode(text, key.end())
    return document


def read_entries(file: Path, shown: str) -> tuple[dict[str, Any], bool]:
    """The document of a dump.json or debug.json, and whether it is whole."""
    document = None
    whole = True
    problem = ""
    try:
        raw = file.read_bytes()
        document = _parse(raw) if raw.strip() else {"data": {}}
    except OSError as error:
        raise MsprobeError(f"Cannot read {shown}: {error.strerror}. Check the path.") from None
    except (ValueError, RecursionError) as error:
        whole = False
        problem = f" ({error})"
        with suppress(ValueError, RecursionError):
            document = _complete_entries(raw.decode("utf-8-sig", "replace"))
    if not isinstance(document, dict) or not isinstance(document.get("data"), dict):
        raise MsprobeError(
            f"{shown} is not a msprobe dump: it has no object under the key 'data'{problem}. "
            "Name a dump.json or debug.json, a step folder, a dump's root or a golden."
        )
    return document, whole


def read_beside(file: Path, name: str) -> dict[str, Any] | None:
    """Empty if msprobe was told to leave it out, and None if it is damaged."""
    try:
        found = _parse(file.with_name(name).read_bytes() or b"{}")
    except FileNotFoundError:
        return {}
    except (OSError, ValueError, RecursionError):
        return None
    return found if isinstance(found, dict) else None


def locations(stacks: dict[str, Any]) -> dict[str, str]:
    """From stack.json: the user's innermost line behind each entry."""
    found: dict[str, str] = {}
    spelled: dict[str, str] = {}

    def spell(frame: object) -> str:
        if not isinstance(frame, str):
            return ""
        if frame not in spelled:
            match = _FRAME.match(frame)
            path = PurePosixPath(match[1].replace("\\", "/")) if match else PurePosixPath("<")
            hidden = match is None or path.name.startswith("<") or _NOT_THE_USERS.search(str(path))
            spelled[frame] = f"{portable(Path(path), Path.cwd())}:{match[2]}" if match and not hidden else ""
        return spelled[frame]

    for key, stack in stacks.items():
        if isinstance(stack, list):
            shared = len(stack) == 2 and all(isinstance(part, list) for part in stack)
            names, frames = stack if shared else ([key], stack)  # before 8.1, each entry had its own
            found.update(dict.fromkeys(map(str, names), next(filter(None, map(spell, frames)), "")))
    return found
