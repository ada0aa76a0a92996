"""The [tool.pytest-msprobe] table of pyproject.toml."""

from __future__ import annotations

import difflib
import re
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pytest_msprobe.config import Project
from pytest_msprobe.errors import MsprobeError, suggest

if TYPE_CHECKING:
    from pytest_msprobe.judge.rules import Rule

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

TABLE = "pytest-msprobe"
KEYS = (
    "tolerance",
    "seed",
    "devices",
    "shrink_seconds",
    "rank_timeout",
    "tensor_store",
    "tensor_cache",
    "mindspore_dump",
)
_DUMPS = ("kernels", "exceptions")


def parse_project(text: str, path: Path) -> Project:
    table = _table(text, path)
    where = f"{path.name}: [tool.{TABLE}]"
    if not table:
        return Project()
    for key in table.keys() - set(KEYS):
        raise MsprobeError(f"{where} has an unknown key {key!r}. {suggest(key, KEYS)}")
    seed = table.get("seed", 0)
    if isinstance(seed, bool) or not isinstance(seed, int) or not 0 <= seed < 2**32:
        raise MsprobeError(f"{where}: seed takes a whole number from 0 to 2**32 - 1, not {seed!r}.")
    seconds = _seconds(table, "shrink_seconds", where, 0)
    devices = device_names(
        table.get("devices", list(Project().devices)), f"{where}: devices", '["cpu", "npu"]'
    )
    rules = _rules(table.get("tolerance"), f"{path.name} [[tool.{TABLE}.tolerance]]")
    store, cache = (_place(table, key, where, path.parent) for key in ("tensor_store", "tensor_cache"))
    if "://" in cache:
        raise MsprobeError(f"{where}: tensor_cache takes a folder on this machine, not a URL.")
    if (dump := table.get("mindspore_dump", "")) not in _DUMPS and "mindspore_dump" in table:
        raise MsprobeError(f"{where}: mindspore_dump cannot be {dump!r}. {suggest(dump, _DUMPS)}")
    return Project(
        seed, rules, devices, seconds, _seconds(table, "rank_timeout", where, 1), store, cache, dump
    )


def _place(table: dict[str, Any], key: str, where: str, root: Path) -> str:
    """A URL; or a folder, which counts from the project's."""
    if key not in table:
        return str(getattr(Project(), key))
    if not isinstance(given := table[key], str) or not given.strip() or not given.isprintable():
        raise MsprobeError(f"{where}: {key} takes a folder or a URL, in quotes.")
    return given.strip() if "://" in given else str(root / Path(given.strip()).expanduser())


def _rules(given: object, where: str) -> tuple[Rule, ...]:
    if given is None:
        return ()
    from pytest_msprobe.judge.rules import parse_rules

    return tuple(parse_rules(given, where))


def _seconds(table: dict[str, Any], key: str, where: str, least: float) -> float:
    seconds = table.get(key, getattr(Project(), key))
    if isinstance(seconds, bool) or not isinstance(seconds, int | float) or not least <= seconds < 1e9:
        raise MsprobeError(
            f"{where}: {key} takes a number of {least:g} or more, without quotes, not {seconds!r}."
        )
    return seconds


def device_names(given: object, where: str, example: str) -> tuple[str, ...]:
    names = (
        [name.strip().lower() if isinstance(name, str) else "" for name in given]
        if isinstance(given, list)
        else []
    )
    if not names or not all(re.fullmatch(r"[a-z][a-z0-9_]*(:\d+)?", name) for name in names):
        raise MsprobeError(f"{where} takes device names, as in {example}, not {given!r}.")
    return tuple(dict.fromkeys(names))


def _table(text: str, path: Path) -> dict[str, Any]:
    try:
        document = tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        raise MsprobeError(f"{path.name} is not valid TOML: {error}.") from None
    tools = document.get("tool", {})
    strays = [f"tool.{name}" for name in tools if name != TABLE and _means_ours(name)]
    strays += [name for name in document if _means_ours(name)]
    for stray in strays:
        raise MsprobeError(f"{path.name}: the table [{stray}] is not read. Rename it to [tool.{TABLE}].")
    table = tools.get(TABLE, {})
    if not isinstance(table, dict):
        raise MsprobeError(
            f"{path.name}: write [tool.{TABLE}] in single brackets, or [[tool.{TABLE}.tolerance]]."
        )
    return table


def _means_ours(name: str) -> bool:
    return name.lower() == "msprobe" or bool(difflib.get_close_matches(name.lower(), [TABLE], cutoff=0.88))
