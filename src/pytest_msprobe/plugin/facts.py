"""What a check needs to know of its test, as plain data that can travel to a spawned rank."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

import pytest

from pytest_msprobe.judge.rules import Rule, parse_rules
from pytest_msprobe.plugin import devices
from pytest_msprobe.plugin.settings import MARKER, PluginSettings


@dataclass(frozen=True)
class ItemFacts:
    """The names, file, devices and tolerance markers of one test."""

    name: str  # of the function, without parameters
    label: str  # its name within its file, with class and parameters
    test: str  # the label with the file before it
    golden_label: str  # the label without the device, since devices share a golden
    path: Path
    started_in: Path  # the folder that pytest was started in
    device: str | None
    devices: tuple[str, ...]  # all that the test runs on, in the order in which they would record
    markers: tuple[object, ...]  # the rule tables of its markers; the nearest comes last, and so wins

    @classmethod
    def of(cls, item: pytest.Item, settings: PluginSettings) -> ItemFacts:
        """Gather the facts from pytest's item."""
        tables: list[object] = []
        for marker in reversed(list(item.iter_markers(MARKER))):
            tables += marker.args
            if marker.kwargs:
                tables.append(marker.kwargs)
        names = devices.names_of(item, with_device=True)
        return cls(
            name=item.name.partition("[")[0],
            label=names.in_file,
            test=names.with_file,
            golden_label=devices.names_of(item).in_file,
            path=item.path,
            started_in=item.config.invocation_params.dir,
            device=devices.device_of(item),
            devices=devices.all_devices_of(item, settings),
            markers=tuple(tables),
        )

    def rules(self) -> list[Rule]:
        """Parse the tolerance rules of the test's markers."""
        source = f"@pytest.mark.{MARKER} in {self.path.name}"
        return [rule for table in self.markers for rule in parse_rules(table, source)]
