"""Parse and validate the [tool.pytest-msprobe] table of pyproject.toml."""

from __future__ import annotations

import difflib
import re
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from pytest_msprobe.config import Project
from pytest_msprobe.errors import MsprobeError, require_valid, suggest_choice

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
    """Return the settings in the text of the pyproject.toml at ``path``."""
    table = _find_table(text, path)
    if not table:
        return Project()
    where = f"{path.name}: [tool.{TABLE}]"
    for key in table:
        if key not in KEYS:
            raise MsprobeError(f"{where} has an unknown key {key!r}. {suggest_choice(key, KEYS)}")
    devices = table.get("devices", list(Project().devices))
    project = Project(
        seed=_read_seed(table, where),
        shrink_seconds=_read_seconds(table, "shrink_seconds", where, least=0),
        devices=device_names(devices, f"{where}: devices", '["cpu", "npu"]'),
        rules=_read_rules(table.get("tolerance"), f"{path.name} [[tool.{TABLE}.tolerance]]"),
        tensor_store=_folder_or_url(table, "tensor_store", where, path.parent),
        tensor_cache=_folder_or_url(table, "tensor_cache", where, path.parent),
        mindspore_dump=_mindspore_dump(table, where),
        rank_timeout=_read_seconds(table, "rank_timeout", where, least=1),
    )
    if "://" in project.tensor_cache:
        raise MsprobeError(f"{where}: tensor_cache takes a folder on this machine, not a URL.")
    return project


def _read_seed(table: dict[str, Any], where: str) -> int:
    from msgspec import Meta  # a project that only lists us as a dependency does not wait for this import

    seed: int = table.get("seed", 0)
    message = f"{where}: seed takes a whole number from 0 to 2**32 - 1, not {seed!r}."
    require_valid(seed, Annotated[int, Meta(ge=0, lt=2**32)], message)
    return seed


def _mindspore_dump(table: dict[str, Any], where: str) -> str:
    dump: str = table.get("mindspore_dump", "")
    if "mindspore_dump" in table and dump not in _DUMPS:
        raise MsprobeError(f"{where}: mindspore_dump cannot be {dump!r}. {suggest_choice(dump, _DUMPS)}")
    return dump


def _folder_or_url(table: dict[str, Any], key: str, where: str, root: Path) -> str:
    """Return a setting that is a URL or a folder. A relative folder starts from the project's ``root``."""
    if key not in table:
        return str(getattr(Project(), key))
    given = table[key]
    if not isinstance(given, str) or not given.strip() or not given.isprintable():
        raise MsprobeError(f"{where}: {key} takes a folder or a URL, in quotes.")
    if "://" in given:
        return given.strip()
    return str(root / Path(given.strip()).expanduser())


def _read_rules(given: object, where: str) -> tuple[Rule, ...]:
    if given is None:
        return ()
    from pytest_msprobe.judge.rules import parse_rules

    return tuple(parse_rules(given, where))


def _read_seconds(table: dict[str, Any], key: str, where: str, least: float) -> float:
    from msgspec import Meta

    seconds: float = table.get(key, getattr(Project(), key))
    message = f"{where}: {key} takes a number of {least:g} or more, without quotes, not {seconds!r}."
    require_valid(seconds, Annotated[float, Meta(ge=least, lt=1e9)], message)
    return seconds


def device_names(given: object, where: str, example: str) -> tuple[str, ...]:
    """Validate a list of device names such as "npu:0", and return them in lower case without repeats."""
    names = []
    if isinstance(given, list) and all(isinstance(name, str) for name in given):
        names = [name.strip().lower() for name in given]
    if not names or not all(re.fullmatch(r"[a-z][a-z0-9_]*(:\d+)?", name) for name in names):
        raise MsprobeError(f"{where} takes device names, as in {example}, not {given!r}.")
    return tuple(dict.fromkeys(names))


def _find_table(text: str, path: Path) -> dict[str, Any]:
    """Parse the file and return our table, which may be empty. A misnamed table is an error."""
    try:
        document = tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        raise MsprobeError(f"{path.name} is not valid TOML: {error}.") from None
    tools = document.get("tool", {})
    misnamed = [f"tool.{name}" for name in tools if name != TABLE and _resembles_our_table(name)]
    misnamed += [name for name in document if _resembles_our_table(name)]
    if misnamed:
        raise MsprobeError(
            f"{path.name}: the table [{misnamed[0]}] is not read. Rename it to [tool.{TABLE}]."
        )
    table = tools.get(TABLE, {})
    if not isinstance(table, dict):
        raise MsprobeError(
            f"{path.name}: write [tool.{TABLE}] in single brackets, or [[tool.{TABLE}.tolerance]]."
        )
    return table


def _resembles_our_table(name: str) -> bool:
    return name.lower() == "msprobe" or bool(difflib.get_close_matches(name.lower(), [TABLE], cutoff=0.88))
