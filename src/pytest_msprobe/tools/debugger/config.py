"""Read msprobe's config.json.

No key is silently ignored. One that we do not support is an error if it would change what is recorded, and
otherwise a warning.
"""

from __future__ import annotations

import json
import warnings
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pytest_msprobe.errors import MsprobeError, suggest_choice
from pytest_msprobe.files import read_text
from pytest_msprobe.tools.debugger.op_filter import OpFilter
from pytest_msprobe.trace.options import Options
from pytest_msprobe.trace.ranges import Ranges

_STORES = {
    "statistics": "fingerprint",
    "tensor": "tensor",
    "structure": "structure",
    "overflow_check": "fingerprint",
}
_LEVELS = {"L0": "module", "L1": "api", "mix": "mix", "L2": "kernel", "debug": "api"}
_OTHER_TASKS = {
    "run_ut": "use msprobe.shadow in a test",
    "acc_check": "use msprobe.shadow in a test",
    "free_benchmark": "use msprobe.stable in a test",
    "grad_probe": "the task statistics records every gradient",
    "nan_check": "record statistics and run pytest-msprobe overflow",
    "diff_check": "record statistics and run pytest-msprobe compare",
    "exception_dump": "set mindspore_dump in pyproject.toml",
}
# Keys that change nothing here. Each has the value that needs no warning, and the warning's reason.
_NO_EFFECT: dict[str, tuple[object, str]] = {
    "async_dump": (False, "each step is written when it stops"),
    "precision": ("high", "statistics are never computed in a half type"),
    "risk_level": ("ALL", "every op is recorded"),
    "extra_info": (True, "source lines and modules are always recorded"),
    "custom_op_namespaces": ([], "every op under torch.ops is recorded"),
    "overflow_nums": (-1, "every op is recorded, and pytest-msprobe overflow names the first"),
}
_UNSUPPORTED = {
    "enable_dataloader": "Call start(), stop() and step() in the loop",
    "load": "Leave it out",
    "slice": "Leave it out to record whole tensors",
    "request_id": "Leave it out to record every request",
    "bench_path": "Record both runs, and use pytest-msprobe compare",
    "diff_nums": "Record both runs, and use pytest-msprobe compare",
    "online_run_ut": "Use msprobe.shadow in a test",
}
_TOP_KEYS = ("task", "dump_path", "level", "rank", "step", "dump_enable")
_TASK_KEYS = ("scope", "list", "data_mode", "summary_mode", "tensor_list")
_DATA_MODES = ("all", "forward", "backward", "input", "output")


@dataclass(frozen=True)
class Config:
    """The validated settings of a PrecisionDebugger."""

    folder: Path
    options: Options
    choice: OpFilter
    steps: Ranges | None
    ranks: Ranges | None
    saves_only: bool  # msprobe's level "debug": only what the script saves by hand is recorded
    exact: bool  # summary_mode is md5 or xor, so runs must agree bit for bit
    enabled: bool


def _without_duplicate_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """Build a JSON object, and refuse a repeated key, which json would overwrite."""
    found = dict(pairs)
    if len(found) < len(pairs):
        keys = [key for key, _ in pairs]
        raise ValueError(f"the key {next(key for key in keys if keys.count(key) > 1)!r} is given twice")
    return found


def read_config(path: Path | None, arguments: Mapping[str, Any]) -> Config:
    """Read the file, if any. ``arguments`` are those of PrecisionDebugger(), which override it."""
    given: Any = {}
    if path is not None:
        try:
            given = json.loads(
                read_text(path, f"the configuration {path.name}"), object_pairs_hook=_without_duplicate_keys
            )
        except (ValueError, RecursionError) as error:
            raise MsprobeError(
                f"{path.name} is not valid JSON: {error}. JSON has no comments or trailing commas."
            ) from None
    reader = _ConfigReader(path.name if path else "PrecisionDebugger")
    overrides = {key: value for key, value in arguments.items() if value is not None}
    config = reader.config(reader.table("the file", given) | overrides)
    if reader.warnings:
        warnings.warn(f"pytest-msprobe: {reader.where}: {'; '.join(reader.warnings)}", stacklevel=3)
    return config


class _ConfigReader:
    """Validates the keys of one configuration, and collects warnings about those with no effect."""

    def __init__(self, where: str) -> None:
        self.where = where
        self.warnings = list[str]()

    def _make_config_error(self, problem: str) -> MsprobeError:
        return MsprobeError(f"{self.where}: {problem}")

    def table(self, key: str, given: object) -> dict[str, Any]:
        """Return a JSON object without its null entries."""
        if not isinstance(given, dict):
            raise self._make_config_error(f"{key} takes an object in braces, not {type(given).__name__}.")
        return {name: value for name, value in given.items() if value is not None}

    def _one_of(self, key: str, value: object, choices: Iterable[str]) -> str:
        """Return the choice that the value names, whatever its case."""
        known = {choice.lower(): choice for choice in choices}
        if not isinstance(value, str) or value.strip().lower() not in known:
            raise self._make_config_error(f"unknown {key} {value!r}. {suggest_choice(value, known.values())}")
        return known[value.strip().lower()]

    def _name_list(self, key: str, value: object) -> tuple[str, ...]:
        if not isinstance(value, list) or not all(isinstance(item, str) and item.strip() for item in value):
            raise self._make_config_error(f'{key} takes a list of names, as in ["gelu"], not {value!r}.')
        return tuple(item.strip() for item in value)

    def _report_unused_keys(self, table: Mapping[str, Any], known: Iterable[str], prefix: str) -> None:
        """Warn of keys that have no effect, and refuse unsupported ones."""
        for key, value in table.items():
            if key in _NO_EFFECT and value != _NO_EFFECT[key][0]:
                self.warnings.append(f"{prefix}{key} has no effect, as {_NO_EFFECT[key][1]}")
            elif key in _UNSUPPORTED and value:
                raise self._make_config_error(f"{prefix}{key} is not supported. {_UNSUPPORTED[key]}.")
            elif key in _OTHER_TASKS and not prefix:
                self.warnings.append(f"{key} has no effect, as that task is not supported")
            elif key not in (*known, *_NO_EFFECT, *_UNSUPPORTED):
                raise self._make_config_error(
                    f"the key {prefix + key!r} is not supported. {suggest_choice(key, known)}"
                )

    def _parse_ranges(self, key: str, value: object) -> Ranges | None:
        try:
            return Ranges.parse(key, value)
        except MsprobeError as error:
            raise self._make_config_error(str(error).replace("= takes", " takes")) from None

    def config(self, top: dict[str, Any]) -> Config:
        """Build the settings from the top-level object."""
        name = top.get("task", "statistics")
        if isinstance(name, str) and name in _OTHER_TASKS:
            raise self._make_config_error(f"the task {name} is not supported; {_OTHER_TASKS[name]}.")
        task = self._one_of("task", name, _STORES)
        level = self._one_of("level", top.get("level", "L1"), _LEVELS)
        self._report_unused_keys(top, (*_TOP_KEYS, *_STORES), "")
        task_table = self.table(task, top.get(task, {}))
        self._report_unused_keys(task_table, _TASK_KEYS, f"{task}.")
        folder = top.get("dump_path", "dump_path")
        enabled = top.get("dump_enable", True)
        if not isinstance(folder, str | Path) or not str(folder).strip() or not str(folder).isprintable():
            raise self._make_config_error(
                f"dump_path takes a folder, not {folder!r}. In JSON, write a backslash twice."
            )
        if not isinstance(enabled, bool):
            raise self._make_config_error(
                f"dump_enable takes true or false, without quotes, not {enabled!r}."
            )
        if "dump_enable" in top:
            self.warnings.append("dump_enable is read once, and not while the script runs")
        lists = [
            self._name_list(f"{task}.{key}", task_table.get(key, []))
            for key in ("scope", "list", "tensor_list")
        ]
        try:
            choice = OpFilter.parse(*lists)
        except MsprobeError as error:
            raise self._make_config_error(f"{task}.{error}") from None
        summaries = self._one_of(
            f"{task}.summary_mode", task_table.get("summary_mode", "statistics"), ("statistics", "md5", "xor")
        )
        options = Options(
            level=_LEVELS[level],
            store=_STORES[task],
            ops=("*",) if choice.narrows else (),  # this marks the trace as filtered; `choice` picks the ops
            exclude=("*",) if level == "debug" else (),
            tensors=choice.tensors,
            phase=self._phase_from_data_mode(f"{task}.data_mode", task_table.get("data_mode", [])),
        )
        return Config(
            folder=Path(folder).expanduser().absolute(),
            options=options,
            choice=choice,
            steps=self._parse_ranges("step", top.get("step")),
            ranks=self._parse_ranges("rank", top.get("rank")),
            saves_only=level == "debug",
            exact=summaries != "statistics",
            enabled=enabled,
        )

    def _phase_from_data_mode(self, key: str, given: object) -> str | None:
        """Return the one phase that ``data_mode`` asks for, or None for both."""
        modes = {self._one_of(key, mode, _DATA_MODES) for mode in self._name_list(key, given)}
        sides = modes & {"input", "output"}
        if len(sides) == 1 and "all" not in modes:
            self.warnings.append(
                f"{sides.pop()} in {key} has no effect, as an op is judged by inputs and outputs"
            )
        phases = modes & {"forward", "backward"}
        return phases.pop() if len(phases) == 1 and "all" not in modes else None
