"""Which file is a check's golden, and whether this run records it or checks against it."""

from __future__ import annotations

import re
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pytest_msprobe.errors import MsprobeError
from pytest_msprobe.plugin import devices
from pytest_msprobe.plugin.facts import Facts
from pytest_msprobe.plugin.settings import Settings
from pytest_msprobe.store import location

if TYPE_CHECKING:
    from pytest_msprobe.check.lifecycle import Check, Setup
    from pytest_msprobe.frameworks.protocol import Baseline
    from pytest_msprobe.store.staged import Staged
    from pytest_msprobe.trace.renaming import Renaming


class Goldens:
    """Of one test. Only if that passes does a recording replace its golden."""

    def __init__(self, facts: Facts, settings: Settings, outcome: dict[str, Any]) -> None:
        self._facts = facts
        self._settings = settings
        self._outcome = outcome
        self._folder = location.golden_folder(facts.path, settings.root, settings.golden_dir)
        self.staged: list[Staged] = []
        self.single = False  # whether to pass over the goldens of ranks

    def check(
        self,
        model: object,
        setup: Setup,
        suffix: str,
        baseline: Baseline,
        *,
        strict: bool,
        per_device: bool,
        renaming: Renaming,
    ) -> Check:
        from pytest_msprobe.tools.golden import check as golden

        facts = self._facts
        settings = self._settings
        folder = self._folder
        stem = location.file_stem(facts.golden_label + suffix)
        if per_device:
            if facts.device is None:
                raise MsprobeError("per_device=True needs the test to take the msprobe_device fixture.")
            self._outcome["used"] += map(str, self._find(f"{stem}.*{location.SUFFIX}"))
            stem = f"{stem}.{facts.device.partition(':')[0]}"
        path = single = folder / (stem + location.SUFFIX)
        of_ranks = self._find(f"{stem}.rank*of*{location.SUFFIX}")
        self._outcome["used"] += map(str, [single, *of_ranks])
        if (team := setup.team) and team.size > 1:
            path = location.of_rank(single, team.rank, team.size)
            self._outcome["used"].append(str(path))
            recorded = any(other.name.endswith(f"of{team.size}{location.SUFFIX}") for other in of_ranks)
            if not settings.record and (self.single or (single.exists() and not recorded)):
                return golden.judge(model, setup, single, baseline, strict=strict, single=True)
        if settings.record or (settings.record_missing and not path.exists()):
            return golden.record(
                model, setup, path, self.staged.append if self._records(setup, per_device) else None
            )
        hint = _other_sizes(path, of_ranks)
        return golden.judge(model, setup, path, baseline, strict=strict, hint=hint, renaming=renaming)

    def _find(self, pattern: str) -> list[Path]:
        """A folder that cannot be listed is reported by whatever reads or writes the golden."""
        try:
            return sorted(self._folder.glob(pattern))
        except OSError:
            return []

    def _records(self, setup: Setup, per_device: bool) -> bool:
        facts = self._facts
        recorder = devices.recorder(facts.device, facts.devices, same_kind=per_device)
        if facts.device != recorder:
            self._outcome["notes"].append(
                f"{recorder} records this golden for every device; to record on {facts.device}, name it "
                "first in --msprobe-device or pass per_device=True"
            )
            return False
        # Under a launcher every process runs a test that has no ranks, and the first one writes its golden.
        return not self._settings.launched_as or (setup.team is not None and setup.team.size > 1)

    def remove_leftovers(self, process: int) -> None:
        """What a rank had begun to record when it died."""
        for file in self._find(f".*.{process}.partial"):
            file.unlink(missing_ok=True)

    def commit(self) -> None:
        while self.staged:
            staged = self.staged.pop(0)
            self._outcome["written"].append([staged.shown, staged.commit()])
            self._outcome["claimed"].append([str(self._facts.path), staged.path.name])

    def discard(self) -> None:
        while self.staged:
            staged = self.staged.pop()
            staged.discard()
            self._outcome["kept"].append(staged.shown)


def _other_sizes(path: Path, of_ranks: list[Path]) -> str:
    def size(file: Path) -> str:
        return found[1] if (found := re.search(r"\.rank\d+of(\d+)$", file.stem)) else ""

    sizes = sorted({size(other) for other in of_ranks} - {size(path), ""}, key=int)
    return f" This check has goldens for {' and '.join(sizes)} ranks." if sizes else ""
