"""What ``pytest-msprobe checkpoints`` prints."""

from __future__ import annotations

import glob
import math
from dataclasses import asdict

from pytest_msprobe.judge.rules import HIGHER_IS_BETTER, as_toml
from pytest_msprobe.judge.verdict import Finding, Row
from pytest_msprobe.report import wording
from pytest_msprobe.report.model import Report
from pytest_msprobe.report.terminal import escape_control_chars
from pytest_msprobe.store.location import shell_quote_path

_LISTED = 10


def render(report: Report) -> str:
    """Describe the first tensor at fault in full, the next few briefly, and what to do about it."""
    if report.passed:
        return escape_control_chars(
            f"{report.target} agrees with {report.golden}: {report.compared} tensors compared"
        )
    finding, *others = report.verdict.findings
    rows = report.verdict.rows
    listed = [_describe_briefly(other, rows[other.position - 1]) for other in others[:_LISTED]]
    if len(others) > _LISTED:
        listed.append(f"{len(others) - _LISTED:,} more; --json and --html list them all")
    agreed = sum(row.status == "passed" for row in rows)
    entries = {
        "tensor": [rows[finding.position - 1].value.describe()],
        "file": [finding.op.location],
        "cause": [f"{finding.cause}: {finding.detail}" if finding.detail else finding.cause],
        "error": _describe_error_size(finding, rows[finding.position - 1]),
        "elements": [wording.worst_element(asdict(finding.error_map))] if finding.error_map else [],
        "also": listed,
        "in all": [f"{len(others) + 1:,} at fault, {agreed:,} agree"],
        "sides": [report.sides],
    }
    lines = []
    for label, texts in entries.items():
        for number, text in enumerate(texts):
            lines.append(f"{label if number == 0 else '':<12} {text}")
    return "\n".join(map(escape_control_chars, [finding.headline, *lines, *_advice_lines(report)]))


def _describe_error_size(finding: Finding, row: Row) -> list[str]:
    ruling = finding.ruling
    elements = row.difference.elements if row.difference else None
    if ruling is None or not elements:
        return []
    style, sign = (".9g", "<") if ruling.metric in HIGHER_IS_BETTER else (".1e", ">")
    return [
        f"{ruling.error:{style}} {sign} limit {ruling.limit:{style}} ({ruling.metric})",
        f"limit set by {ruling.rule}",
        f"cosine {elements.cosine:.8f}, Euclidean {elements.euclidean:.1e}, max abs {elements.max_abs:.1e}",
    ]


def _describe_briefly(finding: Finding, row: Row) -> str:
    if finding.cause == "parameters" and row.difference:
        return f"{finding.headline} (relative L2 error {row.difference.error:.1e})"
    return finding.headline


def _advice_lines(report: Report) -> list[str]:
    """Return the closing lines: convert the names, ignore the tensor, or add a tolerance rule."""
    findings = report.verdict.findings
    rows = report.verdict.rows
    lost = [row.op.name for row in rows if row.status == "missing"]
    if lost and not any(row.difference for row in rows) and rows[0].status != "missing":
        return [
            f"Nothing could be compared. The target has names like {rows[0].op.name}, and the bench like "
            f"{lost[0]}: convert one of them first."
        ]
    if findings[0].cause in ("non-finite", "parallelism"):
        return []
    differences = [rows[finding.position - 1].difference for finding in findings]
    worst = max(difference.error if difference else math.inf for difference in differences)
    name = findings[0].op.name
    if worst >= 0.25 or not worst:
        return [f"If that is intended, pass --ignore {shell_quote_path(glob.escape(name))}"]
    selectors = {"op": name} if len(findings) == 1 else {"test": "checkpoints"}
    rule = as_toml(selectors, f"rel_l2 = {3 * worst:.1e}")
    return ["To accept this, add to pyproject.toml:", *(f"  {line}" for line in rule)]
