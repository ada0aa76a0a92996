"""The reasons why a call or one of its outputs was not compared, as codes.

To add a reason, add a member to ``Skip`` and its sentence to report/skip_reasons.py. Code that acts on a
reason tests ``reason.code``, never the sentence.
"""

from __future__ import annotations

from dataclasses import dataclass
from enum import Enum, auto


class Skip(Enum):
    """A kind of reason for not comparing a call. A comment names the data that a kind carries, if any."""

    # Nothing asks for a verdict.
    IGNORED = auto()
    UNSPECIFIED = auto()

    # The call's tensors are not at hand.
    UNREADABLE_RESULT = auto()
    UNREADABLE_INPUT = auto()
    INPUT_OVERWRITTEN = auto()
    INPUT_NOT_COPIED = auto()
    INPUTS_HIDDEN_BY_COMPILER = auto()
    SHARDED = auto()

    # The call cannot be made a second time.
    NOT_REPLAYABLE = auto()
    TRITON_LAUNCH = auto()
    LAZY_MODULE = auto()
    CONSUMES_ITERATOR = auto()
    READS_FILE = auto()
    READS_BITS = auto()
    RERUN_RAISED = auto()  # data: the exception's class name

    # A rerun would draw other random numbers.
    BASELINE_DRAWS_OTHERS = auto()
    BASELINE_DRAWS_OTHER_DROPOUT = auto()
    DTYPE_DRAWS_OTHERS = auto()
    COMPILER_DRAWS_OTHERS = auto()

    # The call has no single right answer.
    FREE_SIGN_GRADIENT = auto()
    NORM_OF_ONE_ELEMENT = auto()

    # The baseline or the reference cannot compute it.
    NO_BASELINE_KERNEL = auto()
    TAKES_ADDRESSES = auto()
    BASELINE_RAISED = auto()  # data: the exception's class name
    REFERENCE_RAISED = auto()  # data: the exception's class name
    BUILT_IN_REFERENCE_REFUSED = auto()  # data: the reference's own message

    # Only the code under test could compute it, and that would agree with itself.
    NO_REFERENCE = auto()
    NO_WIDER_KERNEL = auto()
    NO_OTHER_CODE = auto()
    ONLY_OWN_PRIMITIVE = auto()
    ONLY_USER_CODE = auto()
    WRITES_BY_ADDRESS = auto()
    CALLS_UNVERIFIED_OP = auto()  # data: the name of the op that it calls
    KERNEL_LACKS_FLOAT64 = auto()

    # A backward op is judged kernel by kernel, and one of those was not judged.
    KERNEL_SKIPPED = auto()  # data: the kernel's name; inner: the reason for that kernel
    KERNEL_UNVERIFIED = auto()  # data: the kernel's name

    # The golden's form of the call cannot be made.
    UNKNOWN_GOLDEN_OP = auto()
    UNKNOWN_PRIMITIVE = auto()
    GOLDEN_ARGUMENT_LOST = auto()
    OTHER_SIZE = auto()

    # The call cannot be tried on generated inputs.
    TIED_TO_LAYOUT = auto()
    TIED_TO_SIZES = auto()
    OP_RAISED = auto()  # data: the exception's class name
    REFERENCE_CRASHED = auto()  # data: how, as in "hung"
    REFERENCE_ONLY = auto()

    # The screening gives up, and leaves the call to the full check.
    NO_SUM_OF_BLOCKS = auto()
    STATISTICS_UNCHANGED = auto()
    OUTPUT_MISSING = auto()

    # A tool or a recorder has worded the reason itself. Nothing may depend on what it says.
    OTHER = auto()  # data: the sentence


@dataclass(frozen=True)
class SkipReason:
    """Why one call was not compared: a code, and the facts that its sentence needs."""

    code: Skip
    data: str = ""
    inner: SkipReason | None = None
