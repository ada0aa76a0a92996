"""The command line, and the [tool.pytest-msprobe] table of pyproject.toml."""

from __future__ import annotations

import codecs
import os
import re
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import pytest

from pytest_msprobe.errors import MsprobeError, suggest

if TYPE_CHECKING:
    from pytest_msprobe.verdict.rules import Rule

TABLE, MARKER = "pytest-msprobe", "msprobe_tolerance"
KEYS = ("tolerance", "seed", "devices", "shrink_seconds", "rank_timeout", "tensor_store", "tensor_cache")


class Project(NamedTuple):
    seed: int = 0
    rules: tuple[Rule, ...] = ()
    devices: tuple[str, ...] = ("cpu", "cuda", "npu")
    shrink_seconds: float = 10.0
    rank_timeout: float = 120.0
    tensor_store: str = ""
    tensor_cache: str = ".msprobe/tensors"


class Settings(NamedTuple):
    root: Path
    record: bool
    record_missing: bool
    prune: bool
    golden_dir: Path | None
    out_dir: Path
    report_all: bool
    project: Project
    named_devices: tuple[str, ...]  # on the command line
    launched_as: int = 0  # the rank, under a launcher such as torchrun

    @property
    def devices(self) -> tuple[str, ...]:
        return self.named_devices or self.project.devices


def load_settings(config: pytest.Config) -> Settings:
    def folder(flag: str) -> Path | None:
        if (given := config.getoption(flag)) is None:
            return None
        path = (config.invocation_params.dir / Path(given).expanduser()).resolve()
        if not given or (path.exists() and not path.is_dir()):
            raise pytest.UsageError(
                f"{flag}={given} is not a folder. Name one that exists or can be created."
            )
        return path

    try:
        project = read_project(config.rootpath / "pyproject.toml")
        lists = config.getoption("--msprobe-device") or ()
        named = _devices(",".join(lists).split(","), "--msprobe-device", "cpu,npu") if lists else ()
    except MsprobeError as error:
        raise pytest.UsageError(str(error)) from None
    out = folder("--msprobe-out")
    return Settings(
        root=config.rootpath,
        record=config.getoption("--msprobe-golden"),
        record_missing=config.getoption("--msprobe-golden-missing"),
        prune=config.getoption("--msprobe-prune"),
        golden_dir=folder("--msprobe-dir"),
        out_dir=out or config.rootpath / ".msprobe",
        report_all=out is not None,
        project=project,
        named_devices=named,
        launched_as=_launched_as(),
    )


def _launched_as() -> int:
    rank = os.environ.get("RANK", "")
    return int(rank) if rank.isdecimal() and "WORLD_SIZE" in os.environ else 0


def _seconds(table: dict[str, Any], key: str, where: str, least: float) -> float:
    seconds = table.get(key, getattr(Project(), key))
    if isinstance(seconds, bool) or not isinstance(seconds, int | float) or not least <= seconds < 1e9:
        raise MsprobeError(
            f"{where}: {key} takes a number of {least:g} or more, without quotes, not {seconds!r}."
        )
    return seconds


def _devices(given: object, where: str, example: str) -> tuple[str, ...]:
    names = (
        [name.strip().lower() if isinstance(name, str) else "" for name in given]
        if isinstance(given, list)
        else []
    )
    if not names or not all(re.fullmatch(r"[a-z][a-z0-9_]*(:\d+)?", name) for name in names):
        raise MsprobeError(f"{where} takes device names, as in {example}, not {given!r}.")
    return tuple(dict.fromkeys(names))


def read_project(path: Path) -> Project:
    table, where = _table(path), f"{path.name}: [tool.{TABLE}]"
    if not table:
        return Project()
    from pytest_msprobe.verdict.rules import parse_rules

    for key in table.keys() - set(KEYS):
        raise MsprobeError(f"{where} has an unknown key {key!r}. {suggest(key, KEYS)}")
    seed = table.get("seed", 0)
    if isinstance(seed, bool) or not isinstance(seed, int) or not 0 <= seed < 2**32:
        raise MsprobeError(f"{where}: seed takes a whole number from 0 to 2**32 - 1, not {seed!r}.")
    seconds = _seconds(table, "shrink_seconds", where, 0)
    devices = _devices(table.get("devices", list(Project().devices)), f"{where}: devices", '["cpu", "npu"]')
    rules = parse_rules(table.get("tolerance"), f"{path.name} [[tool.{TABLE}.tolerance]]")
    store, cache = (_place(table, key, where, path.parent) for key in ("tensor_store", "tensor_cache"))
    if "://" in cache:
        raise MsprobeError(f"{where}: tensor_cache takes a folder on this machine, not a URL.")
    return Project(
        seed, tuple(rules), devices, seconds, _seconds(table, "rank_timeout", where, 1), store, cache
    )


def _place(table: dict[str, Any], key: str, where: str, root: Path) -> str:
    """A URL; or a folder, which counts from the project's."""
    if key not in table:
        return str(getattr(Project(), key))
    if not isinstance(given := table[key], str) or not given.strip() or not given.isprintable():
        raise MsprobeError(f"{where}: {key} takes a folder or a URL, in quotes.")
    return given.strip() if "://" in given else str(root / Path(given.strip()).expanduser())


def _table(path: Path) -> dict[str, Any]:
    try:
        raw = path.read_bytes()
    except OSError:
        return {}
    wide = raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    text = raw.decode("utf-16" if wide else "utf-8-sig", errors="replace")
    if "probe" not in text.lower():  # a project that does not configure us is not ours to criticise
        return {}
    if sys.version_info >= (3, 11):
        import tomllib
    else:
        import tomli as tomllib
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
    import difflib

    return name.lower() == "msprobe" or bool(difflib.get_close_matches(name.lower(), [TABLE], cutoff=0.88))
