"""A choice of steps, ranks or micro-batches, written as in ``[0, "4-6"]``."""

from __future__ import annotations

import re
from dataclasses import dataclass

from pytest_msprobe.errors import MsprobeError

_SPAN = re.compile(r"\s*(\d{1,18})\s*(?:-\s*(\d{1,18})\s*)?")


@dataclass(frozen=True)
class Ranges:
    """A set of whole numbers, kept as sorted spans that neither overlap nor touch."""

    spans: tuple[tuple[int, int], ...]  # the first and the last number of each

    @classmethod
    def parse(cls, key: str, given: object) -> Ranges | None:
        """Parse the option ``key``. None means all numbers, as does an empty list in msprobe."""
        items = list(given) if isinstance(given, list | tuple | set | frozenset) else [given]
        if given is None or not items:
            return None
        spans: list[tuple[int, int]] = []
        for first, last in sorted(span for item in items for span in _parse_spans(key, item)):
            if spans and first <= spans[-1][1] + 1:
                first = spans[-1][0]
                last = max(last, spans.pop()[1])
            spans.append((first, last))
        return cls(tuple(spans))

    @property
    def last(self) -> int:
        return self.spans[-1][1]

    def __contains__(self, number: int) -> bool:
        return any(first <= number <= last for first, last in self.spans)

    def __str__(self) -> str:
        return ",".join(str(first) if first == last else f"{first}-{last}" for first, last in self.spans)


def _parse_spans(key: str, item: object) -> list[tuple[int, int]]:
    """Return the spans in one item: a number, a range, or text such as "0,4-6"."""
    spans = []
    if isinstance(item, range) and item:
        spans = [(item[0], item[-1])] if item.step == 1 else [(number, number) for number in item]
    elif isinstance(item, int) and not isinstance(item, bool):
        spans = [(item, item)]
    elif isinstance(item, str):
        found = [_SPAN.fullmatch(part) for part in item.split(",")]
        if all(found):
            spans = [(int(match[1]), int(match[2] or match[1])) for match in found if match]
    if not spans or not all(0 <= first <= last for first, last in spans):
        raise MsprobeError(
            f"{key}= takes numbers from 0 and ranges that include both ends, as in [0, '4-6'], not {item!r}."
        )
    return spans
