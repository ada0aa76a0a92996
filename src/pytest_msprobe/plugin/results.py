"""What the checks of one test leave for the summary at the end of the run."""

from __future__ import annotations

from typing import Any, TypedDict


class CheckResults(TypedDict):
    """The results of one test, as plain data that can travel from an xdist worker on the test's report."""

    # For each check: whether it passed, how many tensors it compared, and the names of its JSON reports.
    # The names are one text, with a space between those of the ranks.
    checks: list[list[Any]]
    used: list[str]  # the paths of the goldens that belong to the test, and so must not be pruned
    written: list[tuple[str, bool]]  # the goldens that were recorded, and whether each file changed
    claimed: list[tuple[str, str]]  # the test file and the golden's name, for each that was recorded
    kept: list[str]  # the goldens that were not replaced, because the test did not pass
    notes: list[str]
    timelines: list[str]
    rules: dict[str, bool]  # for each tolerance rule, whether it matched an op
    reports: bool  # whether any JSON report was written
    ran: str | None  # the test's name without its device, unless that device was absent


def no_results() -> CheckResults:
    """Return the results of a test that has made no check yet."""
    return CheckResults(
        checks=[],
        used=[],
        written=[],
        claimed=[],
        kept=[],
        notes=[],
        timelines=[],
        rules={},
        reports=False,
        ran=None,
    )


def note_rule(results: CheckResults, rule: str, *, matched: bool) -> None:
    """Record that a rule was in force. It counts as matched if it has matched in any check."""
    results["rules"][rule] = results["rules"].get(rule, False) or matched


def add_rank(results: CheckResults, rank: CheckResults, *, is_first: bool, checks_before: int) -> None:
    """Add the results of a spawned rank. All ranks have the same verdicts, so only the first's are taken.

    ``checks_before`` is the number of checks that the test had made before it spawned the ranks.
    """
    for ours, theirs in zip(results["checks"][checks_before:], rank["checks"], strict=False):
        ours[2] += f" {theirs[2]}"  # Each rank has written a JSON report of its own.
    if is_first:
        results["checks"] += rank["checks"]
        results["written"] += rank["written"]
        results["claimed"] += rank["claimed"]
        results["notes"] += rank["notes"]
    results["used"] += rank["used"]
    results["kept"] += rank["kept"]
    results["timelines"] += rank["timelines"]
    results["reports"] |= rank["reports"]
    for rule, matched in rank["rules"].items():
        note_rule(results, rule, matched=matched)
