"""Which file is a check's golden, and whether this run records it or checks against it."""

from __future__ import annotations

import re
from pathlib import Path
from typing import TYPE_CHECKING

from pytest_msprobe.errors import MsprobeError
from pytest_msprobe.plugin import devices
from pytest_msprobe.plugin.facts import ItemFacts
from pytest_msprobe.plugin.results import CheckResults
from pytest_msprobe.plugin.settings import PluginSettings
from pytest_msprobe.store import location

if TYPE_CHECKING:
    from pytest_msprobe.check.op_check import OpCheck
    from pytest_msprobe.check.setup import Setup
    from pytest_msprobe.frameworks.protocol import Baseline
    from pytest_msprobe.store.staged import StagedGolden
    from pytest_msprobe.trace.renaming import Renaming


class GoldensOfTest:
    """The goldens of one test. A recording replaces its golden only if the test passes."""

    def __init__(self, facts: ItemFacts, settings: PluginSettings, results: CheckResults) -> None:
        self._facts = facts
        self._settings = settings
        self._results = results
        self._folder = location.golden_folder(facts.path, settings.root, settings.golden_dir)
        self.staged: list[StagedGolden] = []  # recorded, but not yet put in place
        self.single_process = False  # whether ranks use one process's golden, even if they have their own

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
    ) -> OpCheck:
        """Find the golden's file, and return a check that either records it or judges against it."""
        from pytest_msprobe.tools.golden import check as golden

        facts = self._facts
        settings = self._settings
        folder = self._folder
        stem = location.file_stem(facts.golden_label + suffix)
        if per_device:
            if facts.device is None:
                raise MsprobeError("per_device=True needs the test to take the msprobe_device fixture.")
            self._results["used"] += map(str, self._glob_goldens(f"{stem}.*{location.SUFFIX}"))
            stem = f"{stem}.{facts.device.partition(':')[0]}"
        single = folder / (stem + location.SUFFIX)  # the golden of a single process
        path = single
        of_ranks = self._glob_goldens(f"{stem}.rank*of*{location.SUFFIX}")
        self._results["used"] += map(str, [single, *of_ranks])
        if (team := setup.team) and team.size > 1:
            path = location.of_rank(single, team.rank, team.size)
            self._results["used"].append(str(path))
            ranks_have_own = any(other.name.endswith(f"of{team.size}{location.SUFFIX}") for other in of_ranks)
            if not settings.record and (self.single_process or (single.exists() and not ranks_have_own)):
                return golden.make_judging_check(model, setup, single, baseline, strict=strict, single=True)
        if settings.record or (settings.record_missing and not path.exists()):
            hand_over = self.staged.append if self._writes_golden(setup, per_device) else None
            return golden.make_recording_check(model, setup, path, hand_over)
        hint = _hint_at_other_sizes(path, of_ranks)
        return golden.make_judging_check(
            model, setup, path, baseline, strict=strict, hint=hint, renaming=renaming
        )

    def _glob_goldens(self, pattern: str) -> list[Path]:
        """List the matching goldens. If the folder cannot be listed, reading or writing will report that."""
        try:
            return sorted(self._folder.glob(pattern))
        except OSError:
            return []

    def _writes_golden(self, setup: Setup, per_device: bool) -> bool:
        """Whether this device and process write the golden. The others run the recording, and drop it."""
        facts = self._facts
        recording = devices.recording_device(facts.device, facts.devices, same_kind=per_device)
        if facts.device != recording:
            self._results["notes"].append(
                f"{recording} records this golden for every device; to record on {facts.device}, name it "
                "first in --msprobe-device or pass per_device=True"
            )
            return False
        # Under a launcher every process runs a test that has no ranks, and the first one writes its golden.
        return not self._settings.launcher_rank or (setup.team is not None and setup.team.size > 1)

    def remove_leftovers(self, process: int) -> None:
        """Delete what the rank with this process id had begun to record when it died."""
        for file in self._glob_goldens(f".*.{process}.partial"):
            file.unlink(missing_ok=True)

    def commit(self) -> None:
        """Put the recorded goldens in place."""
        while self.staged:
            staged = self.staged.pop(0)
            self._results["written"].append((staged.shown, staged.commit()))
            self._results["claimed"].append((str(self._facts.path), staged.path.name))

    def discard(self) -> None:
        """Drop the recorded goldens, and keep the old ones."""
        while self.staged:
            staged = self.staged.pop()
            staged.discard()
            self._results["kept"].append(staged.shown)


def _hint_at_other_sizes(path: Path, of_ranks: list[Path]) -> str:
    """Return a sentence on the other numbers of ranks that this check has goldens for, if any."""

    def world_size_of(file: Path) -> str:
        return found[1] if (found := re.search(r"\.rank\d+of(\d+)$", file.stem)) else ""

    sizes = sorted({world_size_of(other) for other in of_ranks} - {world_size_of(path), ""}, key=int)
    return f" This check has goldens for {' and '.join(sizes)} ranks." if sizes else ""
