"""Compare two checkpoints, one pair of tensors at a time."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

from pytest_msprobe.check.context import Context
from pytest_msprobe.check.progress import Progress
from pytest_msprobe.errors import MsprobeError
from pytest_msprobe.judge.rules import Rule, RuleBook
from pytest_msprobe.report.model import Report
from pytest_msprobe.report.reasons import format_reason
from pytest_msprobe.tools.checkpoints.formats import open_checkpoint
from pytest_msprobe.tools.checkpoints.judge import CheckpointJudge


def compare(
    paths: tuple[Path, Path],
    rules: Sequence[Rule],
    ignored: Sequence[str],
    context: Context,
    progress: Progress,
) -> Report:
    """Compare the target with the bench, leaving out the names that match a glob in ``ignored``."""
    target, bench = (open_checkpoint(path, context.show) for path in paths)
    ignoring = {
        glob: [Rule("--ignore", {key: glob}, {"ignore": True}) for key in ("op", "module")]
        for glob in ignored
    }
    book = RuleBook([*rules, *(rule for both in ignoring.values() for rule in both)], "checkpoints")
    advance = progress(f"comparing {target.shown}", len(target.tensors) + len(bench.tensors))
    try:
        verdict = CheckpointJudge(target, bench, book).run(advance)
    except MemoryError:
        raise MsprobeError(
            f"A tensor of {target.shown} and its partner do not fit in memory. Use a larger machine."
        ) from None
    verdict.notes += [
        f"--ignore {glob} matches nothing" for glob in ignoring if book.used.isdisjoint(ignoring[glob])
    ]
    if not verdict.compared and not verdict.findings:
        notes = "; ".join(map(format_reason, verdict.notes))
        raise MsprobeError(
            f"No tensor of {target.shown} was compared with {bench.shown}: {notes}. "
            "Ignore less, or name other checkpoints."
        )
    sides = f"{target.shown} ({target.kind}) against {bench.shown} ({bench.kind})"
    return Report(verdict, golden=bench.shown, target=target.shown, sides=sides, rerecords=False)
