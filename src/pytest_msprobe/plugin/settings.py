"""What the command line and the project ask for."""

from __future__ import annotations

import os
from pathlib import Path
from typing import NamedTuple

import pytest

from pytest_msprobe.config import Project, read_project
from pytest_msprobe.errors import MsprobeError
from pytest_msprobe.store import REPROS
from pytest_msprobe.store.output import repros_folder

MARKER = "msprobe_tolerance"


class PluginSettings(NamedTuple):
    """The plugin's flags and the project's table, for the whole run."""

    root: Path
    record: bool  # --msprobe-golden
    record_missing: bool  # --msprobe-golden-missing
    prune: bool  # --msprobe-prune
    golden_dir: Path | None  # --msprobe-dir
    out_dir: Path
    repro_dir: Path
    report_all: bool  # whether checks that pass get a JSON report too, as they do with --msprobe-out
    project: Project
    named_devices: tuple[str, ...]  # --msprobe-device
    launcher_rank: int = 0  # this process's rank under a launcher such as torchrun
    trace: bool = False  # --msprobe-trace

    @property
    def devices(self) -> tuple[str, ...]:
        """The devices that the ``msprobe_device`` fixture runs a test on."""
        return self.named_devices or self.project.devices


def load_settings(config: pytest.Config) -> PluginSettings:
    """Read the command line and pyproject.toml. A mistake in either is a usage error."""

    def read_folder_option(flag: str) -> Path | None:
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
        named = _named_devices(config.getoption("--msprobe-device"))
    except MsprobeError as error:
        raise pytest.UsageError(str(error)) from None
    out = read_folder_option("--msprobe-out")
    return PluginSettings(
        root=config.rootpath,
        record=config.getoption("--msprobe-golden"),
        record_missing=config.getoption("--msprobe-golden-missing"),
        prune=config.getoption("--msprobe-prune"),
        golden_dir=read_folder_option("--msprobe-dir"),
        out_dir=out or config.rootpath / ".msprobe",
        repro_dir=repros_folder(out) if out else config.rootpath / ".msprobe" / REPROS,
        report_all=out is not None,
        project=project,
        named_devices=named,
        launcher_rank=_launcher_rank(),
        trace=config.getoption("--msprobe-trace"),
    )


def _launcher_rank() -> int:
    rank = os.environ.get("RANK", "")
    return int(rank) if rank.isdecimal() and "WORLD_SIZE" in os.environ else 0


def _named_devices(lists: list[str] | None) -> tuple[str, ...]:
    if not lists:
        return ()
    from pytest_msprobe.config.table import device_names

    return device_names(",".join(lists).split(","), "--msprobe-device", "cpu,npu")
