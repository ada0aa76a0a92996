"""The sentence for each reason that the judge of a run gives for a finding or a note."""

from __future__ import annotations

from collections.abc import Iterable

from pytest_msprobe.errors import first_few
from pytest_msprobe.judge.reasons import Reason, Why

GOLDEN = "the golden"

# Each is a format string over the reason's data. ``{other}`` is what the run was compared with.
SENTENCES = {
    Why.QUOTED: "{text}",
    # The program has changed.
    Why.OP_ADDED: "this op is not in {other}",
    Why.OP_REMOVED: "{other} has this op and this run does not",
    Why.OP_REPLACED: "{other} has {op} in its place",
    Why.OTHER_CALL: "the call is not the one in {other}",
    Why.OTHER_OPERANDS: "it is given other tensors than in {other}",
    Why.OTHER_TENSOR: "it is another tensor than in {other}",
    Why.OTHER_TENSOR_RETURNED: "it returns another tensor than in {other}",
    Why.OTHER_PYTHON_RESULT: "Python code that no op shows computes another result",
    Why.OTHER_TERMS_IN_SUM: "its result is combined with other tensors than before",
    Why.DETACH_ADDED: "this op is not in {other}, and it cuts off a gradient",
    Why.DETACH_REMOVED: "{other} cuts off a gradient here",
    Why.COLLECTIVE_REMOVED: "it lacks {other}'s {collective} with ranks [{ranks}]",
    Why.RESULT_ADDED: "{other} has no {name}",
    Why.RESULT_LOST: "{other} has {name} and this run does not",
    Why.RESULT_LOST_WITH_OP: "this run lacks {name}, which came from this op in {other}",
    Why.FORBIDDEN_BY_OPTION: "{change} ({option})",
    Why.OTHER_ARGUMENTS: "it is called with other arguments",
    # What comes from outside the watched code differs.
    Why.INPUT_DIFFERS: "an input that no watched op made already differs before this op runs",
    Why.NAMED_TENSOR_DIFFERS: "{kind} {name!r} already differs before this op runs",
    Why.UPDATE_SKIPPED: "it did not move as in {other}: its update was skipped",
    Why.GRADIENT_LEFT_OVER: (
        "it still holds the gradient of step {step}, as it does when zero_grad is missing"
    ),
    Why.OTHER_GENERATOR_STATE: "the generator was in another state",
    Why.GENERATOR_USED_BEFORE: "the generator was in another state: something else drew from it first",
    Why.OTHER_DEVICE_DRAWS: "{ours} and {theirs} draw other numbers from one seed",
    # An op computes another result.
    Why.OFF_FLOAT64: "it is {error:.1e} off its rerun in float64",
    Why.UNEXPLAINED_DIFFERENCE: "neither rounding nor the error of its inputs accounts for the difference",
    Why.COMPILED_CODE_CHANGED: (
        "its eager form gives this result too, so its code or its settings have changed"
    ),
    Why.GOLDEN_IS_OFF: "this run is right in float64, and {other} is not",
    Why.CANNOT_RERUN: (
        "it cannot be run again; if it only amplifies the error of its inputs, "
        "msprobe.register_reference will show that"
    ),
    Why.INPUTS_AGREE: "its inputs agree",
    Why.ONE_OF_SEVERAL_OPS: "one of its ops ({ops}); level='mix' tells which",
    Why.WRONG_GRADIENT_SUM: "the sum that its gradient goes into is wrong",
    Why.WROTE_OUTSIDE_OUTPUT: "it wrote outside its output",
    Why.OVERWROTE_ARGUMENT: "it overwrote its argument {argument}, which it left alone in {other}",
    Why.NON_FINITE_ELSEWHERE: "NaN or infinity in other places than in {other}",
    Why.RESULT_BREAKS_RULE: "the op is sound, but its result breaks the rule",
    Why.INHERITED_ERROR_BREAKS_RULE: (
        "the op is sound: the error that its inputs brought along breaks the rule"
    ),
    Why.DRIFT: "no op fails alone, yet the error has grown too large by {name}; this op added the most",
    # A collective delivers another result.
    Why.CONTRIBUTIONS_AGREE: "what every rank put in agrees with its golden",
    Why.UNWATCHED_RANKS: "it may come from a rank that is not watched: {ranks}",
    Why.SUM_FOR_MEAN: "it is {size} times {other}, as with a sum in place of a mean",
    Why.MEAN_FOR_SUM: "it is 1/{size} of {other}, as with a mean in place of a sum",
    # A port differs from its reference in the other framework.
    Why.PORT_HAS_OTHER_OPS: "from the same values, the port has {ours} and {other} {theirs}",
    Why.PORT_LACKS_OPS: "from here {other} has {theirs}, and the port {ours}",
    Why.PORT_HAS_OTHER_TENSOR: (
        "it is the result of {ours} in the port, and another tensor, from {theirs}, in {other}"
    ),
    Why.PORT_ADDS_GRADIENT: (
        "it adds a gradient that {other} does not have, as if a stop_gradient were missing"
    ),
    Why.PORT_LACKS_GRADIENT: "in {other} it adds a gradient that the port does not have",
    Why.PORT_LACKS_RESULT: "{other} has this and the port does not",
    Why.PORT_HAS_UNPAIRED_WEIGHT: "{other} has no weight to pair with {name!r}; name one with mapping=",
    Why.PORT_HAS_OTHER_SETTINGS: "{other} has other settings",
    Why.PORT_HAS_OTHER_SLOTS: "it has {ours}, and {other} {theirs}",
    Why.PORT_HAS_OTHER_SHAPE: "its shape is [{ours}], and {other}'s [{theirs}]",
    # These follow another reason, and add to it.
    Why.SEEN_AT: "seen at {name}",
    Why.RECORD_AGAIN_TO_FIND_STEP: "to find the unwatched step that did it, record again",
    Why.UNINITIALISED_INPUT: "one of its inputs is uninitialised memory",
    Why.ROUNDING_HAS_GROWN: "it changes only the rounding there, but that has grown by {name}",
    Why.COMES_IN_THROUGH: "it comes in through {op} at {location}",
    Why.PASSED_IN_BY_MODULE: "the tensor is passed in by {module}",
    Why.PASSED_IN_BY_MODEL: "the tensor is passed in by the model or its caller",
    Why.CALLED_BY_ONE_RUN: "only one of the runs calls {module}",
    # These are notes.
    Why.REMARK_ON_OP: "{op} ({phase}): {remark}",
    Why.OPS_ADDED: "the ops changed and the results agree: added {added}",
    Why.OPS_REMOVED: "the ops changed and the results agree: removed {removed}",
    Why.OPS_ADDED_AND_REMOVED: "the ops changed and the results agree: added {added}; removed {removed}",
    Why.OPS_UNPAIRED: "the ops changed and the results agree: {names}",
    Why.ARGUMENTS_CHANGED: "arguments changed and the results agree: {names}",
    Why.INPUTS_CHANGED: "inputs or weights changed and the results agree: at {names}",
    Why.UNTESTED_CHANGES: (
        "these changed too, and what that does cannot be measured behind the fault: {names}"
    ),
    Why.ONLY_IN_GOLDEN: "only {other} has {names}",
    Why.ONLY_IN_RUN: "only this run has {names}",
    Why.LARGE_ERROR_EXCUSED: (
        "{name} is {error:.1e} off, which a near tie, training or a rule accounts for op by op"
    ),
    Why.SKIPPED_AFTER_TIE: (
        "an index or a shape differs because of a near tie or a rule; "
        "{count} tensors after it were not compared"
    ),
    Why.WIDE_LIMITS: (
        "inherited error blunts the check of {count} of {total} tensors (see their limits); "
        "msprobe.shadow, or a golden from this machine, resolves smaller faults"
    ),
}


def format_reason(reason: Reason | str, other_side: str = GOLDEN) -> str:
    """Put a reason into words. A tool's ready sentence is returned as it is."""
    if isinstance(reason, str):
        return reason
    data = {key: _word_datum(datum, other_side) for key, datum in reason.data.items()}
    return SENTENCES[reason.code].format(other=other_side, **data)


def join_reason_sentences(reasons: Iterable[Reason], other_side: str = GOLDEN) -> str:
    """Put the reasons of one finding into words, as one line."""
    return "; ".join(format_reason(reason, other_side) for reason in reasons)


def _word_datum(datum: object, other_side: str) -> object:
    """Word a reason within a reason, shorten a list of names, and spell out a tuple in full."""
    if isinstance(datum, Reason):
        return format_reason(datum, other_side)
    if isinstance(datum, list):
        return first_few(datum)
    if isinstance(datum, tuple):
        return ", ".join(map(str, datum))
    return datum
