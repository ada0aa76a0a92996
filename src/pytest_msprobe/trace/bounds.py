"""Upper bounds on the size of a check. One that exceeds them is refused before memory runs out."""

OPS = 10_000_000  # ops in one trace
NESTING = 64  # lists, tuples and dicts within each other, in arguments and results
MEMBER = 8 << 30  # bytes of a golden's manifest, and of its numbers, once unpacked
TENSOR = 64 << 30  # bytes of one stored tensor
INFLATION = 500  # the ratio of a manifest's unpacked size to its packed size; real ones stay under 100
