"""The statuses of tensors and the causes of faults. Users see these strings in reports."""

from typing import Literal

Status = Literal[
    "passed",  # it was compared, and is within its limit
    "failed",  # it is beyond its limit, and its own op is at fault
    "downstream",  # it differs, and an earlier fault accounts for that
    "ignored",  # a rule says that it does not count
    "not compared",  # nothing could judge it
    "missing",  # only the golden has it
    "recorded",  # it was written to a golden, or is shown from one
]

# docs/failures.md explains each cause, and docs/guides/monitor.md the last four.
Cause = Literal[
    "kernel",
    "non-finite",
    "arguments",
    "inputs",
    "parameters",
    "structure",
    "randomness",
    "communication",
    "parallelism",
    "port",
    "drift",
    "training",
    "exception",
    "meta",
    "recompile",
    "graph break",
    "unstable",
    "nondeterministic",
    "huge",
    "jump",
    "stale",
    "stuck",
]
