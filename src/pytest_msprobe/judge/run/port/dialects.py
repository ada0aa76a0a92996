"""Translate between the names that torch and MindSpore have for the same weights and settings."""

from __future__ import annotations

import re
from collections.abc import Container
from typing import Any

from pytest_msprobe.trace.records import Op, Trace

# torch's name for each part of a name in MindSpore.
_PARTS = {
    "gamma": "weight", "embedding_table": "weight", "w": "weight", "beta": "bias",
    "moving_mean": "running_mean", "moving_variance": "running_var",
    "dense1": "linear1", "dense2": "linear2",  # in the stock transformer layers
}  # fmt: skip
# A setting's keys among an op's arguments, by name or by position, and its value if there is none.
_SETTINGS: dict[str, dict[str, tuple[tuple[str, ...], Any]]] = {
    "layer_norm": {"epsilon": (("epsilon", "eps", "4"), 1e-5)},
    "group_norm": {"epsilon": (("eps", "4"), 1e-5)},
    "rms_norm": {"epsilon": (("epsilon", "eps", "3"), None)},
    "batch_norm": {
        "epsilon": (("epsilon", "eps", "7"), 1e-5),
        "training": (("is_training", "training", "5"), False),
        "momentum": (("momentum", "6"), 0.1),
    },
    "gelu": {"approximate": (("approximate",), "none")},
}
_WRAPPED = re.compile(r"(?<![^.])bn2d\.(?=gamma|beta|moving_|weight|bias|running_)")  # in BatchNorm3d
# How the defaults of the two frameworks differ, by op or layer.
HINTS = {
    "layer_norm": "MindSpore's LayerNorm has epsilon=1e-7 by default, and torch's 1e-5",
    "batch_norm": "the momentum of MindSpore's BatchNorm layers is 1 minus torch's",
    "gelu": "MindSpore's nn.GELU approximates by default, and torch's does not",
    "dropout": "the first argument of MindSpore's nn.Dropout is keep_prob, so write p=",
    "LeakyReLU": "MindSpore's nn.LeakyReLU has a slope of 0.2 by default, and torch's 0.01",
    "conv2d": "MindSpore's Conv2d pads with 'same' by default, and puts the odd row and column last",
}


def framework_of(trace: Trace) -> str:
    """Return the name of the framework that a trace has run in, or "" if it has used both."""
    found = [name for name in ("torch", "mindspore") if name in trace.environment]
    if not found:
        return "torch"
    return found[0] if len(found) == 1 else ""


def torch_style_name(name: str) -> str:
    """Return the name of a module, a weight or a record of one, as torch would have it."""
    return re.sub(r"[^./#]+", lambda part: _PARTS.get(part[0], part[0]), _WRAPPED.sub("", name))


def is_statistic(name: str) -> bool:
    """Return whether a name, in either framework, is that of a norm's running mean or variance."""
    return torch_style_name(name).endswith(("running_mean", "running_var"))


def shared_op_settings(op: Op, framework: str) -> dict[str, Any]:
    """Return an op's settings that both frameworks have, and whose effect can be smaller than rounding."""
    found = {
        name: next((op.arguments[key] for key in keys if key in op.arguments), default)
        for name, (keys, default) in _SETTINGS.get(op.op, {}).items()
    }
    if framework == "mindspore" and op.op == "gelu":  # The cell has a flag. The primitive approximates.
        flag = op.arguments.get("approximate", True)
        if not isinstance(flag, str):
            flag = "tanh" if flag else "none"
        found["approximate"] = flag
    if found.get("training") is False:
        del found["momentum"]
    # MindSpore keeps some settings in float32, so they are compared to six digits.
    return {
        key: float(f"{v:.6g}") if isinstance(v, float) else v for key, v in found.items() if v is not None
    }


def hint_for_settings(op: Op, changed: Container[str]) -> str:
    """Say how the frameworks' defaults differ for an op, if that can explain the changed settings."""
    if "training" in changed or (op.op == "batch_norm" and "momentum" not in changed):
        return ""
    return HINTS.get(op.op, "")


def hint_for_default(op: Op, trace: Trace) -> str:
    """Say which of MindSpore's defaults makes this op of a MindSpore trace compute something else."""
    if op.op == "gelu" or (op.op == "conv2d" and op.arguments.get("pad_mode") == "same"):
        return HINTS[op.op]
    if trace.modules.get(op.scope.module) == "LeakyReLU":
        return HINTS["LeakyReLU"]
    return ""
