"""What the HTML page and the Markdown analysis both say of ``Report.to_dict()``."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

Document = Mapping[str, Any]


def tally(documents: Sequence[Document]) -> str:
    failed = sum(not document["passed"] for document in documents)
    counts = ((failed, "failed"), (len(documents) - failed, "passed"))
    return ", ".join(f"{count} {outcome}" for count, outcome in counts if count) or "no checks"


def figure(number: float | None) -> str:
    return "" if number is None else f"{number:.1e}" if number else "0"


def facts(document: Document) -> Iterator[tuple[str, str]]:
    fault = document["culprit"]
    others = document["other_faults"]
    kind = fault["module"] and document["modules"].get(fault["module"])
    place = [
        f"{key.replace('_', '-')} {fault[key]}"
        for key in ("step", "micro_batch", "rank")
        if fault[key] is not None
    ]
    found = [
        ("Op", fault["name"]),
        ("Module", f"{fault['module']} ({kind})" if kind else fault["module"]),
        ("Stage", fault["stage"]),
        ("Source", fault["location"]),
        ("Where", "" if place == ["step 0"] else ", ".join(place)),
        ("Cause", fault["cause"] + (f": {fault['detail'].lstrip('; ')}" if fault["detail"] else "")),
        *(
            ("Changed", f"{key}: {c['golden']!r} -> {c['now']!r}")
            for key, c in fault["changed_arguments"].items()
        ),
        (
            "Tensor",
            f"{fault['tensor']} {fault['dtype']}{fault['shape']}".strip() if fault.get("dtype") else "",
        ),
    ]
    if fault["error"] is not None and fault["limit"] is not None:
        figures = " against a limit of ".join(
            f"{fault[key]:{'.9g' if fault['metric'] == 'cosine' else '.1e'}}" for key in ("error", "limit")
        )
        found += [("Error", f"{figures} ({fault['metric']})"), ("Limit from", fault["rule"])]
    found += [("Also", f"{other['name']} ({other['cause']}) at {other['location']}") for other in others[:5]]
    found += [("Also", f"{len(others) - 5} more")] * (len(others) > 5)
    found += [("Golden", document["golden"]), ("Baseline", document["baseline"])]
    return ((label, text) for label, text in found if text)


def worst_element(spots: Mapping[str, Any]) -> str:
    return (
        f"The worst element, {list(spots['index'])}, is {spots['got']} where {spots['against']} has "
        f"{spots['wanted']}. "
        f"{spots['count']:,} of {math.prod(spots['shape']):,} have at least 1% of its error."
    )
