"""What a check needs to know of its test, as plain data that can travel to a spawned rank."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

import pytest

from pytest_msprobe.judge.rules import Rule, parse_rules
from pytest_msprobe.plugin import devices
from pytest_msprobe.plugin.settings import MARKER, Settings


@dataclass(frozen=True)
class Facts:
    name: str
    label: str  # within its file
    test: str  # with its file
    golden_label: str  # without its device
    path: Path
    started_in: Path
    device: str | None
    devices: tuple[str, ...]  # those that it runs on, in the order in which they would record
    markers: tuple[object, ...]

    @classmethod
    def of(cls, item: pytest.Item, settings: Settings) -> Facts:
        markers = reversed(list(item.iter_markers(MARKER)))  # the nearest comes last, and so wins
        return cls(
            item.name.partition("[")[0],
            *devices.identity(item, with_device=True),
            devices.identity(item)[0],
            item.path,
            item.config.invocation_params.dir,
            devices.of(item),
            devices.listed(item, settings),
            tuple(table for marker in markers for table in (*marker.args, *filter(None, [marker.kwargs]))),
        )

    def rules(self) -> list[Rule]:
        source = f"@pytest.mark.{MARKER} in {self.path.name}"
        return [rule for table in self.markers for rule in parse_rules(table, source)]
