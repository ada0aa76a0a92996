"""Find the first NaN or infinity of a trace that is not a mask."""

from pytest_msprobe.trace.records import Op, Trace

_FILLS = ("inf", "-inf", "nan")  # how a non-finite argument is spelled


def first_nonfinite(trace: Trace) -> str | None:
    """A sentence about it, if there is one."""
    for op in trace.ops:
        if op.kind == "op" and not op.collective and (found := _born_in(op, trace)):
            return f"{op.name} at {op.location} {found}"
    return None


def _born_in(op: Op, trace: Trace) -> str | None:
    inputs = [trace.values[index] for index in op.inputs.values()]
    seen = [value.summary.nonfinite for value in inputs if value.summary and value.summary.nonfinite]
    filled = [fill for fill in _FILLS if fill in op.arguments.values()]
    masked = any(value.summary and value.summary.masked for value in inputs)
    for value in inputs:
        found = value.summary.nonfinite if value.summary else None
        if found and found.nan and value.origin != "op" and not value.parents:
            return f"is given NaN in {value.name or 'an input'}"
    for summary in (trace.values[index].summary for index in op.outputs.values()):
        if summary is None or summary.nonfinite is None:
            continue
        nan, posinf, neginf, _ = summary.nonfinite
        if nan and "nan" not in filled and not any(found.nan for found in seen):
            return f"turns inputs without NaN into {nan} NaN"
        if not nan and not seen and not filled and (posinf or not masked):
            return f"turns finite inputs into {posinf + neginf} infinite values"
    return None
