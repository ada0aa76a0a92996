"""Give an op one name, whether it was written as an operator, a method or a function."""

# The names of ops that stand for work which the recorder cannot look into.
UNSEEN_WRITE = "unseen_write"
GRAPH_REPLAY = "graph_replay"
TRITON = "triton."  # how the ``kernel`` of a launch begins

_DUNDERS = {
    "radd": "add",
    "rmul": "mul",
    "truediv": "div",
    "rtruediv": "rdiv",
    "itruediv": "div_",
    "floordiv": "floor_divide",
    "mod": "remainder",
    **{f"r{name}": name for name in ("and", "or", "xor")},
    **{f"i{name}": f"{name}_" for name in ("add", "sub", "mul", "div", "pow", "mod", "floordiv")},
    **{f"i{name}": f"{name}_" for name in ("and", "or", "xor", "lshift", "rshift")},
    **{name: f"{name}_" for name in ("bool", "float", "int", "index", "complex")},  # not x.float()
}


def canonical_op_name(name: str) -> str:
    """Return the function's name for an operator's: ``__radd__`` becomes ``add``. Others are unchanged."""
    dunder = name.startswith("__") and name.endswith("__")
    return _DUNDERS.get(name[2:-2], name[2:-2]) if dunder else name
