"""A failure, in one screen."""

from __future__ import annotations

import math
from collections import defaultdict
from typing import Any

from pytest_msprobe.judge.rules import as_toml
from pytest_msprobe.judge.verdict import Finding
from pytest_msprobe.report import no_verdict
from pytest_msprobe.report.model import Report
from pytest_msprobe.trace.dtypes import FLOATS
from pytest_msprobe.trace.ranges import Ranges
from pytest_msprobe.trace.records import Value

_HEADLINES = {
    "kernel": "computes another result from the same inputs",
    "arguments": "is called with other arguments",
    "inputs": "is given other inputs",
    "parameters": "is given other parameters",
    "structure": "is where the model changed",
    "randomness": "drew other random numbers",
    "non-finite": "is the first to give NaN or infinity",
    "communication": "delivers another result across the ranks",
    "parallelism": "differs from that of a single process",
    "port": "is where the port parts from its reference",
    "drift": "adds the most to a slow drift",
}


def render(report: Report) -> str:
    if report.culprit is None:
        return _render_no_verdict(report)
    if not report.rank_results:
        return _render_own(report)
    first, *others = report.rank_results
    headline, _, body = first.text.partition("\n")
    groups: dict[str, list[int]] = defaultdict(list)
    for result in others:
        fault = result.faults[0] if result.faults else None
        own = first.faults[0]
        if fault is None or result.follows:
            groups["no fault of their own" if len(others) > 1 else "no fault of its own"].append(result.rank)
        else:
            same = (fault["name"], fault["cause"]) == (own["name"], own["cause"])
            groups["the same fault" if same else f"a separate fault in {fault['name']}"].append(result.rank)
    parts = [f"{Ranges.parse('ranks', ranks)}: {what}" for what, ranks in groups.items()]
    rank = first.faults[0]["rank"]
    lines = [f"{'rank':<12} {'all' if rank is None else rank} of {report.size}"]
    lines += [
        f"{'other ranks' * (not n):<12} {part}"
        for n, part in enumerate([*parts[:4], report.absences])
        if part
    ]
    return "\n".join([headline, *map(printable, lines), body])


def _render_no_verdict(report: Report) -> str:
    if not report.rank_results:
        return "\n".join(map(printable, no_verdict.lines(report.verdict.unverified, report.modules)))
    result = next(result for result in report.rank_results if result.unverified)
    headline, _, body = result.text.partition("\n")
    return "\n".join([headline, f"{'rank':<12} {result.rank} of {report.size}", body])


def _render_own(report: Report) -> str:
    finding, *others = report.verdict.findings
    op = finding.op
    kind = report.modules.get(op.scope.module) if op.scope.call >= 0 or op.scope.module else None
    module = f"{op.scope.module or 'the model itself'} ({kind})" if kind else op.scope.module or "none"
    entries = [
        (
            "op",
            op.name
            + (f" ({op.kernel})" if op.kernel else "")
            + (f", step {op.scope.step}" if op.scope.step else "")
            + ("" if finding.micro_batch is None else f", micro-batch {finding.micro_batch}"),
        ),
        (
            "group",
            f"ranks {Ranges.parse('ranks', [r for r in op.collective.group if r >= 0])}"
            if op.collective and op.collective.group
            else "",
        ),
        ("stage", _stage(finding, report)),
        ("module", module),
        ("source", op.location or "unknown"),
        ("cause", finding.cause + (f": {finding.detail.lstrip('; ')}" if finding.detail else "")),
        *(("changed", line) for line in _changes(finding)),
        *(("error", line) for line in _error(finding, report)),
        ("calls", _calls(finding)),
        *(("also", line) for line in _others(finding, others)),
        ("downstream", _downstream(report)),
        ("sides", report.sides),
        ("target", report.target),
        ("golden", "" if report.rerecords else report.golden),
        *(("coverage", line) for line in _coverage(report)),
        ("environment", _environment(report) if report.golden else ""),
        ("repro", _repro(report)),
        ("shrunk", "" if isinstance(report.reproduction, str) else report.reproduction.shrunk),
    ]
    subject = op.name if op.op in ("grad", "state") and op.kind != "op" else f"{op.op} ({op.phase})"
    headline = _HEADLINES.get(finding.cause)
    if finding.cause == "non-finite" and finding.slot.startswith("input."):
        headline = "is the first to be given NaN or infinity"
    lines = [finding.headline or f"{subject} {headline}"]
    previous = ""
    for label, text in entries:
        if text:
            lines.append(f"{label * (label != previous):<12} {text}")
            previous = label
    if report.advice:
        return "\n".join(map(printable, [*lines, *report.advice.split("\n")]))
    if finding.cause in ("kernel", "non-finite") and (finding.is_wrong or finding.worst):
        lines.append("The op is wrong on its own inputs. Fix its kernel, or use another op in its place.")
        return "\n".join(map(printable, lines))
    rule = _rule(report)
    if report.golden and report.rerecords:
        ending = ", or add to pyproject.toml:" if rule else "."
        lines.append(f"If the change is intended, record again with --msprobe-golden{ending}")
    elif finding.cause == "parameters":
        lines.append(
            f"Load the same weights into {'both runs' if report.golden else 'the model and its reference'}."
        )
    elif report.target and finding.value and finding.golden and finding.value.dtype != finding.golden.dtype:
        return "\n".join(map(printable, [*lines, "If the dtypes are meant to differ, pass --any-dtype."]))
    elif rule:
        lines.append("To accept this, add to pyproject.toml:")
    return "\n".join(map(printable, [*lines, *(f"  {line}" for line in rule)]))


def printable(text: str) -> str:
    """Names come from users and from files, and must not steer the terminal."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


def _stage(finding: Finding, report: Report) -> str:
    passed = f", after {', '.join(report.stages)} passed" if report.stages else ""
    return f"{finding.stage}{passed}" if finding.stage else ""


def _repro(report: Report) -> str:
    if not isinstance(report.reproduction, str):
        return report.reproduction.command
    return report.suggestion or (report.reproduction and f"none: {report.reproduction}")


def _changes(finding: Finding) -> list[str]:
    def show(value: Any) -> str:
        return "(not given)" if value is ... else value[1:-1] if str(value).startswith("<") else repr(value)

    lines = [
        f"{'argument ' * key[0].isdigit()}{key}: {show(old)} -> {show(new)}"
        for key, (old, new) in finding.changes.items()
    ]
    return lines[:4]


def _nonfinite(value: Value) -> str:
    counts = value.summary.nonfinite[:3] if value.summary and value.summary.nonfinite else (0, 0, 0)
    counted = value.summary is not None and value.summary.sketch is not None  # a dump has no counts
    return (
        ", ".join(
            f"{n} {kind}" if counted else kind
            for n, kind in zip(counts, ("NaN", "+inf", "-inf"), strict=True)
            if n
        )
        or "none"
    )


def _error(finding: Finding, report: Report) -> list[str]:
    ruling = finding.ruling
    value = finding.value
    golden = finding.golden
    if ruling is None or value is None:
        return []
    tensor = f"{finding.slot} {value.describe()}".strip()
    other = "the golden" if report.golden else "the baseline"
    if golden is None and finding.worst and math.isinf(ruling.error):
        return [f"{tensor} is judged by {ruling.rule}"]
    if golden and golden.describe() != value.describe() and (report.golden or golden.shape != value.shape):
        return [f"{tensor}, where {other} has {golden.describe()}"]
    if golden and math.isinf(ruling.error) and value.summary and golden.summary:
        if value.summary.nonfinite != golden.summary.nonfinite:
            return [f"{tensor} has {_nonfinite(value)}; {other} has {_nonfinite(golden)}"]
        way_out = (
            "pass --statistics to allow rounding"
            if report.target
            else "store='checksum' allows no difference"
        )
        return [f"{tensor} has another checksum{'; ' + way_out if report.target or report.rerecords else ''}"]
    inputs = (
        ""
        if finding.input_error is None
        else f"; its inputs {f'differ by {finding.input_error:.1e}' if finding.input_error else 'match'}"
    )
    sign = "<" if ruling.metric == "cosine" else ">"
    figures = (
        f"{ruling.error:.9g} {sign} limit {ruling.limit:.9g}"
        if sign == "<"
        else f"{ruling.error:.1e} {sign} limit {ruling.limit:.1e}"
    )
    lines = [f"{figures} ({ruling.metric} of {tensor}{inputs})", f"limit set by {ruling.rule}"]
    for row in report.verdict.rows:
        if (
            row.op is finding.op
            and row.slot == finding.slot
            and row.difference
            and (e := row.difference.elements)
        ):
            lines += [
                f"cosine {e.cosine:.8f}, Euclidean {e.euclidean:.1e}, max abs {e.max_abs:.1e}, "
                f"max rel {e.max_rel:.1e}, {e.ulp:.3g} ULP",
                f"{e.within_1e3:.1%} of elements within 1/1000, {e.within_5e3:.1%} within 5/1000",
            ]
    return lines


def _calls(finding: Finding) -> str:
    if (worst := finding.worst) is None:
        return ""
    text = f"wrong in {finding.count} of {finding.calls}"
    if finding.count > 1 and math.isfinite(worst.error):
        text += f"; worst {worst.error:.1e} in {worst.name}, {worst.tensor}"
    return text


def _coverage(report: Report) -> list[str]:
    if (coverage := report.verdict.coverage) is None:
        return []
    operators = f"{coverage.operators} operator{'s' * (coverage.operators != 1)}"
    first = f"{coverage.compared} of {coverage.calls} calls ({operators}) were redone on {report.baseline}"
    return [first, *(f"not compared: {gap}" for gap in coverage.gaps()[:3])]


def _kind(finding: Finding) -> tuple[str, ...]:
    by_op = finding.cause not in ("inputs", "parameters")
    return (finding.cause, finding.op.op, finding.op.phase) if by_op else (finding.cause,)


def _others(first: Finding, others: list[Finding]) -> list[str]:
    groups: dict[tuple[str, ...], list[Finding]] = defaultdict(list)
    for finding in others:
        groups[_kind(finding)].append(finding)
    same = groups.pop(_kind(first), [])
    lines = (
        [f"the same in {len(same)} more {'place' if len(same) == 1 else 'places'}, next at {same[0].op.name}"]
        if same
        else []
    )
    for finding, *rest in list(groups.values())[:3]:
        more = f", and {len(rest)} more like it" if rest else f", {_calls(finding)}" * bool(finding.worst)
        lines.append(
            f"a separate fault in {finding.op.name} (cause: {finding.cause}) at {finding.op.location}{more}"
        )
    return lines + ([f"{len(groups) - 3} more faults, listed in the report"] if len(groups) > 3 else [])


def _downstream(report: Report) -> str:
    count = len(
        {id(row.op) for row in report.verdict.rows if row.status == "downstream" and row.op.kind == "op"}
    )
    return f"{count} later {'op differs' if count == 1 else 'ops differ'} as a result" if count else ""


def _environment(report: Report) -> str:
    if report.environment is None:
        return ""
    changes = [
        f"{key} {old or 'unset'} -> {new or 'unset'}" for key, (old, new) in report.environment.items()
    ]
    return "; ".join(changes) or "as when the golden was recorded"


def _rule(report: Report) -> list[str]:
    """A rule that covers every call of the op, since a rule counts inherited error too."""
    finding = report.verdict.findings[0]
    op = finding.op
    if finding.lost:
        return as_toml({"op": finding.lost}, "ignore = true")
    if finding.ruling is None or finding.value is None or finding.cause in ("drift", "training"):
        return []
    if finding.cause in ("communication", "parallelism", "port") and finding.ruling.error >= 0.25:
        return []
    alike = [
        f.ruling.error
        for f in report.verdict.findings
        if f.op.op == op.op and f.ruling and f.ruling.metric.startswith("relative")
    ]
    rows = [
        row
        for row in report.verdict.rows
        if row.op.op == op.op and row.op.phase == op.phase and row.difference
    ]
    alike += [
        row.difference.error for row in rows if row.difference and row.value.dtype == finding.value.dtype
    ]
    worst = max(alike, default=math.inf)
    selectors = {"op": op.op, "phase": op.phase}
    if finding.value.dtype not in FLOATS or not 0 < worst < 0.25:
        return [] if finding.cause in ("kernel", "non-finite") else as_toml(selectors, "ignore = true")
    return as_toml(selectors | {"dtype": finding.value.dtype}, f"rel_l2 = {3 * worst:.1e}")
