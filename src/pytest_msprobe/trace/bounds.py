"""How large a check may be. Beyond these it is refused at once, before memory runs out."""

OPS = 10_000_000
NESTING = 64  # lists, tuples and dicts within each other, in arguments and results
MEMBER = 8 << 30  # bytes of a golden's manifest, and of its numbers, once unpacked
TENSOR = 64 << 30
INFLATION = 500  # real manifests unpack to under 100 times their size
