"""Which micro-batch of its step a fault is in. Each call of the model is one."""

from bisect import bisect_left
from collections import defaultdict

from pytest_msprobe.judge.verdict import Finding
from pytest_msprobe.trace.records import Trace


def locate(findings: list[Finding], trace: Trace) -> None:
    ends: dict[int, list[int]] = defaultdict(list)  # by step, where each call of its first model returns
    models: dict[int, str] = {}
    for index, op in enumerate(trace.ops if findings else ()):
        if (
            op.kind == "output"
            and op.scope.call >= 0
            and models.setdefault(op.scope.step, op.scope.module) == op.scope.module
        ):
            ends[op.scope.step].append(index)
    for finding in findings:
        op = finding.op
        calls = ends[finding.op.scope.step]
        if len(calls) > 1 and op.scope.call >= 0 and finding.position < len(trace.ops):
            own = trace.ops[finding.position].name == op.name
            position = op.forward if own and op.forward is not None else finding.position
            inside = op.scope.module.startswith(models[op.scope.step])
            number = bisect_left(calls, position) - (
                not inside or (op.phase == "backward" and position == finding.position)
            )
            finding.micro_batch = min(max(number, 0), len(calls) - 1)
