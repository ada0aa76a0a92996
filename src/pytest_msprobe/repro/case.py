"""One call as source code and data, as a framework's adapter describes it."""

from dataclasses import dataclass
from pathlib import Path

from pytest_msprobe.trace.records import Array


class NoRepro(Exception):
    """The call cannot be written down; the message says why."""


@dataclass(frozen=True)
class Case:
    imports: list[str]  # among them a ``load_file`` for safetensors
    body: list[str]  # builds the arguments from ``data`` and makes the call
    result: str  # an expression for the output in question
    to_numpy: str  # an expression that turns ``tensor`` into flat float64
    data: dict[str, Array]
    before: Array | None = None  # if the output is an argument that should have stayed as it was
    search_path: Path | None = None  # where a user's own op is imported from
    search: list[str] | None = None  # in place of ``body``: hands the call to ``msprobe.fuzz``
    varies: bool = True  # it may be tried on other tensors; a kernel that takes addresses could overrun them
