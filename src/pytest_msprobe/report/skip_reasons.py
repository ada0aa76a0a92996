"""Put into words why a call was not compared, and say whether a reference from the user would help."""

from __future__ import annotations

from pytest_msprobe.judge.skips import Skip, SkipReason

# Each sentence follows the name of an op, which is its "it".
SENTENCES = {
    Skip.IGNORED: "a rule says to ignore it",
    Skip.UNSPECIFIED: "its value is unspecified",
    Skip.UNREADABLE_RESULT: "its result cannot be read",
    Skip.UNREADABLE_INPUT: "one of its inputs has been freed, or has a dtype that cannot be read",
    Skip.INPUT_OVERWRITTEN: "one of its inputs has been overwritten since it was read",
    Skip.INPUT_NOT_COPIED: "it overwrites a large input, of which no copy was kept",
    Skip.INPUTS_HIDDEN_BY_COMPILER: "compiled code does not show all that went into it",
    Skip.SHARDED: "it cannot be run on one rank's part of its tensors",
    Skip.NOT_REPLAYABLE: "it cannot be run again on its own",
    Skip.TRITON_LAUNCH: "a Triton kernel is never launched again",
    Skip.LAZY_MODULE: "it initialises a lazy module",
    Skip.CONSUMES_ITERATOR: "it takes from an iterator, which cannot be turned back",
    Skip.READS_FILE: "it reads from a file, which cannot be turned back",
    Skip.READS_BITS: "it reads the bits of a tensor",
    Skip.RERUN_RAISED: "it raised {data} when it was run again",
    Skip.BASELINE_DRAWS_OTHERS: "it draws random numbers, and the baseline draws others",
    Skip.BASELINE_DRAWS_OTHER_DROPOUT: (
        "it draws random numbers, and the baseline draws others; dropout=False turns that off"
    ),
    Skip.DTYPE_DRAWS_OTHERS: "another dtype draws other numbers",
    Skip.COMPILER_DRAWS_OTHERS: "compiled code draws other random numbers than its eager form",
    Skip.FREE_SIGN_GRADIENT: "its gradient depends on the free sign of its vectors",
    Skip.NORM_OF_ONE_ELEMENT: "it normalises single elements, which leaves nothing but rounding",
    Skip.NO_BASELINE_KERNEL: (
        "the baseline has no kernel for it; give it one with msprobe.register_reference"
    ),
    Skip.TAKES_ADDRESSES: (
        "it hands its tensors to a kernel by address, so it cannot be redone in another dtype; "
        "give it plain code with msprobe.register_reference"
    ),
    Skip.BASELINE_RAISED: "the baseline raised {data}",
    Skip.REFERENCE_RAISED: "its reference raised {data}",
    Skip.BUILT_IN_REFERENCE_REFUSED: "{data}",
    Skip.NO_REFERENCE: "it has no reference, and its own kernel cannot vouch for it",
    Skip.NO_WIDER_KERNEL: "the baseline has no wider kernel for it, and its own cannot vouch for it",
    Skip.NO_OTHER_CODE: "there is no other code for it",
    Skip.ONLY_OWN_PRIMITIVE: "the op cannot vouch for itself",
    Skip.ONLY_USER_CODE: "a user's own code may have changed, and would agree with itself",
    Skip.WRITES_BY_ADDRESS: "it writes memory by other means than torch's ops, and has no reference",
    Skip.CALLS_UNVERIFIED_OP: "it calls {data}, which cannot vouch for itself",
    Skip.KERNEL_LACKS_FLOAT64: "one of its kernels would have to vouch for itself",
    Skip.KERNEL_SKIPPED: "of its kernel {data}: {inner}",
    Skip.KERNEL_UNVERIFIED: "its kernel {data} can only vouch for itself",
    Skip.UNKNOWN_GOLDEN_OP: "the golden's op cannot be told from its name",
    Skip.UNKNOWN_PRIMITIVE: "a primitive cannot be told from the name of its op",
    Skip.GOLDEN_ARGUMENT_LOST: "an argument of the golden's cannot be restored",
    Skip.OTHER_SIZE: "it cannot be given a tensor of another size",
    Skip.TIED_TO_LAYOUT: "its arguments are tied to one layout",
    Skip.TIED_TO_SIZES: "its arguments are tied to their sizes",
    Skip.OP_RAISED: "the op raised {data}",
    Skip.REFERENCE_CRASHED: "the op's reference {data}",
    Skip.REFERENCE_ONLY: "only the reference was to run",
    Skip.NO_SUM_OF_BLOCKS: "one of its outputs is no sum over the blocks",
    Skip.STATISTICS_UNCHANGED: "it left its statistics as they were",
    Skip.OUTPUT_MISSING: "it lacks an output",
    Skip.OTHER: "{data}",
}

_SOLVED_BY_A_REFERENCE = {
    Skip.NO_BASELINE_KERNEL,
    Skip.TAKES_ADDRESSES,
    Skip.BASELINE_RAISED,
    Skip.REFERENCE_RAISED,
    Skip.BUILT_IN_REFERENCE_REFUSED,
    Skip.NO_REFERENCE,
    Skip.NO_WIDER_KERNEL,
    Skip.ONLY_OWN_PRIMITIVE,
    Skip.WRITES_BY_ADDRESS,
    Skip.CALLS_UNVERIFIED_OP,
    Skip.KERNEL_LACKS_FLOAT64,
    Skip.KERNEL_UNVERIFIED,
}


def sentence_for(reason: SkipReason) -> str:
    """Return the words that reports give for a reason."""
    inner = sentence_for(reason.inner) if reason.inner else ""
    return SENTENCES[reason.code].format(data=reason.data, inner=inner)


def wants_reference(reason: SkipReason) -> bool:
    """Whether ``msprobe.register_reference`` would let the call be compared."""
    if reason.inner is not None:
        return wants_reference(reason.inner)
    return reason.code in _SOLVED_BY_A_REFERENCE
