"""Find the micro-batch of its step that a fault is in. Each call of the model is one micro-batch."""

from bisect import bisect_left
from collections import defaultdict

from pytest_msprobe.judge.verdict import Finding
from pytest_msprobe.trace.records import Trace


def assign_micro_batches(findings: list[Finding], trace: Trace) -> None:
    """Set ``micro_batch`` on each finding whose step calls the model more than once."""
    if not findings:
        return
    models: dict[int, str] = {}  # the path of the first model that returns in each step
    returns: dict[int, list[int]] = defaultdict(list)  # by step, where each call of that model returns
    for index, op in enumerate(trace.ops):
        if op.kind == "output" and op.scope.call >= 0:
            model = models.setdefault(op.scope.step, op.scope.module)
            if op.scope.module == model:
                returns[op.scope.step].append(index)
    for finding in findings:
        op = finding.op
        calls = returns[op.scope.step]
        if len(calls) < 2 or op.scope.call < 0 or finding.position >= len(trace.ops):
            continue
        position = finding.position
        if op.forward is not None and trace.ops[position].name == op.name:
            position = op.forward  # A backward op belongs to the micro-batch of its forward op.
        number = bisect_left(calls, position)
        in_model = op.scope.module.startswith(models[op.scope.step])
        if not in_model or (op.phase == "backward" and position == finding.position):
            number -= 1  # It runs after the call that it belongs to has returned.
        finding.micro_batch = min(max(number, 0), len(calls) - 1)
