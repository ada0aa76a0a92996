"""Read the JSON files of one process and step, even if the dump was cut short."""

from __future__ import annotations

import json
import re
from contextlib import suppress
from functools import cache
from pathlib import Path, PurePosixPath
from typing import Any

import msgspec

from pytest_msprobe.errors import MsprobeError
from pytest_msprobe.trace.source import portable_path

_DATA = re.compile(r'"data"\s*:\s*\{')
_KEY = re.compile(r'[\s,]*("(?:[^"\\]|\\.)*")\s*:\s*')
_FRAME = re.compile(r'File "?(.*?)"?, line (\d+)')
_NOT_THE_USERS = re.compile(
    r"-packages/(torch|torch_npu|mindspore|msprobe)/|/lib/python[\d.]+/(?!\w+-packages/)"
)


def _decode_json(raw: bytes) -> Any:
    try:
        return msgspec.json.decode(raw)
    except ValueError:  # the slower parser knows bare NaN and byte order marks
        return json.loads(raw)


def _complete_entries(text: str) -> dict[str, Any] | None:
    """Parse a dump up to the place where it breaks off. Returns None if that is before its entries."""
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
    """Return the content of a dump.json or debug.json, and whether the file is complete."""
    document = None
    whole = True
    problem = ""
    try:
        raw = file.read_bytes()
        document = _decode_json(raw) if raw.strip() else {"data": {}}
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
    """Read the file ``name`` in the folder of a dump.json.

    The result is empty if msprobe was told to leave the file out, and None if it is damaged.
    """
    try:
        found = _decode_json(file.with_name(name).read_bytes() or b"{}")
    except FileNotFoundError:
        return {}
    except (OSError, ValueError, RecursionError):
        return None
    return found if isinstance(found, dict) else None


def user_locations(stacks: dict[str, Any]) -> dict[str, str]:
    """Return the user's innermost line behind each entry, given the content of stack.json."""
    locations: dict[str, str] = {}
    location_of = cache(_user_location)
    for key, stack in stacks.items():
        if not isinstance(stack, list):
            continue
        if len(stack) == 2 and all(isinstance(part, list) for part in stack):
            names, frames = stack
        else:  # before msprobe 8.1, each entry had a stack of its own
            names = [key]
            frames = stack
        candidates = (location_of(frame) for frame in frames if isinstance(frame, str))
        innermost = next(filter(None, candidates), "")
        locations.update(dict.fromkeys(map(str, names), innermost))
    return locations


def _user_location(frame: str) -> str:
    """Return a stack frame as ``file:line``, or "" if it is not in the user's code."""
    match = _FRAME.match(frame)
    if match is None:
        return ""
    path = PurePosixPath(match[1].replace("\\", "/"))
    if path.name.startswith("<") or _NOT_THE_USERS.search(str(path)):
        return ""
    return f"{portable_path(Path(path), Path.cwd())}:{match[2]}"
