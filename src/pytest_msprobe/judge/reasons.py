"""Why the judge of a run has made a finding or a note, as a code with its data.

The judges under ``judge/run`` write no sentences, and no code may test one. To add a reason, add its code
here and its sentence to ``report/reasons.py``, which also shows the data that each code takes.
"""

from __future__ import annotations

from dataclasses import dataclass
from enum import Enum, auto
from typing import Any


class Why(Enum):
    """The code of a reason."""

    QUOTED = auto()  # a sentence that is ready, such as one from the judge of a single call

    # The program has changed.
    OP_ADDED = auto()
    OP_REMOVED = auto()
    OP_REPLACED = auto()
    OTHER_CALL = auto()
    OTHER_OPERANDS = auto()
    OTHER_TENSOR = auto()
    OTHER_TENSOR_RETURNED = auto()
    OTHER_PYTHON_RESULT = auto()
    OTHER_TERMS_IN_SUM = auto()
    DETACH_ADDED = auto()
    DETACH_REMOVED = auto()
    COLLECTIVE_REMOVED = auto()
    RESULT_ADDED = auto()
    RESULT_LOST = auto()
    RESULT_LOST_WITH_OP = auto()
    FORBIDDEN_BY_OPTION = auto()
    OTHER_ARGUMENTS = auto()

    # What comes from outside the watched code differs.
    INPUT_DIFFERS = auto()
    NAMED_TENSOR_DIFFERS = auto()
    UPDATE_SKIPPED = auto()
    GRADIENT_LEFT_OVER = auto()
    OTHER_GENERATOR_STATE = auto()
    GENERATOR_USED_BEFORE = auto()
    OTHER_DEVICE_DRAWS = auto()

    # An op computes another result.
    OFF_FLOAT64 = auto()
    UNEXPLAINED_DIFFERENCE = auto()
    COMPILED_CODE_CHANGED = auto()
    GOLDEN_IS_OFF = auto()
    CANNOT_RERUN = auto()
    INPUTS_AGREE = auto()
    ONE_OF_SEVERAL_OPS = auto()
    WRONG_GRADIENT_SUM = auto()
    WROTE_OUTSIDE_OUTPUT = auto()
    OVERWROTE_ARGUMENT = auto()
    NON_FINITE_ELSEWHERE = auto()
    RESULT_BREAKS_RULE = auto()
    INHERITED_ERROR_BREAKS_RULE = auto()
    DRIFT = auto()

    # A collective delivers another result.
    CONTRIBUTIONS_AGREE = auto()
    UNWATCHED_RANKS = auto()
    SUM_FOR_MEAN = auto()
    MEAN_FOR_SUM = auto()

    # A port differs from its reference in the other framework.
    PORT_HAS_OTHER_OPS = auto()
    PORT_LACKS_OPS = auto()
    PORT_HAS_OTHER_TENSOR = auto()
    PORT_ADDS_GRADIENT = auto()
    PORT_LACKS_GRADIENT = auto()
    PORT_LACKS_RESULT = auto()
    PORT_HAS_UNPAIRED_WEIGHT = auto()
    PORT_HAS_OTHER_SETTINGS = auto()
    PORT_HAS_OTHER_SLOTS = auto()
    PORT_HAS_OTHER_SHAPE = auto()

    # These follow another reason, and add to it.
    SEEN_AT = auto()
    RECORD_AGAIN_TO_FIND_STEP = auto()
    UNINITIALISED_INPUT = auto()
    ROUNDING_HAS_GROWN = auto()
    COMES_IN_THROUGH = auto()
    PASSED_IN_BY_MODULE = auto()
    PASSED_IN_BY_MODEL = auto()
    CALLED_BY_ONE_RUN = auto()

    # These are notes.
    REMARK_ON_OP = auto()
    OPS_ADDED = auto()
    OPS_REMOVED = auto()
    OPS_ADDED_AND_REMOVED = auto()
    OPS_UNPAIRED = auto()
    ARGUMENTS_CHANGED = auto()
    INPUTS_CHANGED = auto()
    UNTESTED_CHANGES = auto()
    ONLY_IN_GOLDEN = auto()
    ONLY_IN_RUN = auto()
    LARGE_ERROR_EXCUSED = auto()
    SKIPPED_AFTER_TIE = auto()
    WIDE_LIMITS = auto()


@dataclass
class Reason:
    """A code, and the data that its sentence needs. A list holds names, and a datum may be another reason."""

    code: Why
    data: dict[str, Any]

    def __init__(self, code: Why, **data: Any) -> None:
        self.code = code
        self.data = data


def reason_from_sentence(sentence: str) -> Reason:
    """Wrap a sentence that was worded elsewhere, so that it can stand among reasons."""
    return Reason(Why.QUOTED, text=sentence)
