"""A difference between two machines, and how likely it is to be the cause."""

from __future__ import annotations

import re
from dataclasses import dataclass, field

from pytest_msprobe.tools.env import spelling

_KINDS = {
    "seed": r"^seed$",
    "switch": r"(?i)precision|determinis|tf32|hf32| dtype|fpmath|math type|mkldnn| mode$|formats$|inf_nan",
    "variable": r"^[A-Z][A-Z0-9_]+$",
    "device": r" devices?$|^(cuda|npu|xpu) capability$",
    "driver": r"driver|firmware|^(cann|cuda|cudnn|nccl)$",
    "framework": r"^(torch|torch_npu|mindspore)( import)?$",
    "system": r"^(python|machine|libc|threads|cpu|cpu capability)$",
}
# The kinds, likeliest cause first: the user's choices, the data that follow from them, then what only
# changes rounding.
_ORDER = (
    "seed", "hyperparameter", "weights", "inputs", "random calls", "switch", "setting", "device", "framework",
    "driver", "package", "variable", "system", "bookkeeping",
)  # fmt: skip
_NUMERICAL = re.compile(r"dtype|precision|^(b?fp?|tf)(8|16|32)$|dropout|eps(ilon)?$|momentum|lossscale|^lr")
_BOOKKEEPING = re.compile(
    r"^(log(?!it)|save|eval|wandb|tensorboard|report|verbose|debug|project)|(run|exp|experiment|job)name$"
    r"|timeout|loglevel"
)


@dataclass(frozen=True)
class EnvDifference:
    """A fact, setting or tensor that is not the same on both sides."""

    kind: str
    name: str
    target: str | None  # None if that side does not have it
    bench: str | None
    detail: str = ""
    source: str = field(default="", compare=False)  # the launch file or golden

    @property
    def order(self) -> tuple[int, bool]:
        """The sort key: likelier kinds first, and within a kind what both sides have."""
        kind = "hyperparameter" if self.name == "default dtype" else self.kind  # it changes the weights too
        return _ORDER.index(kind), self.target is None or self.bench is None


@dataclass
class EnvComparison:
    """The result of comparing two surveys. ``compared`` counts the facts that were looked at."""

    differences: list[EnvDifference] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    compared: int = 0


def kind_of_fact(name: str) -> str:
    """Classify a fact of a machine or a golden by its name, as one of the kinds in ``_ORDER``."""
    return next((kind for kind, pattern in _KINDS.items() if re.search(pattern, name)), "package")


def kind_of_setting(name: str) -> str:
    """Classify a setting of a launch file by its name, as one of the kinds in ``_ORDER``."""
    parts = spelling.canonical_name(name)
    if parts[-1] in ("seed", "dataseed"):
        return "seed"
    if any(map(_BOOKKEEPING.search, parts)):
        return "bookkeeping"
    if spelling.is_hyperparameter(name) or _NUMERICAL.search(parts[-1]):
        return "hyperparameter"
    return "switch" if kind_of_fact(name) == "switch" else "setting"
