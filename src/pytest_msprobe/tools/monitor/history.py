"""A monitor's history as a table, a CSV file, TensorBoard events and plots."""

from __future__ import annotations

import csv
import math
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pytest_msprobe.errors import MsprobeError
from pytest_msprobe.report.model import Curve
from pytest_msprobe.report.table import is_formula
from pytest_msprobe.tools.monitor.samples import TensorSample

if TYPE_CHECKING:
    import pandas as pd

_MEASURED = ("norm", "min", "max", "mean", "zeros", "nans", "infinities")
_OF_UPDATES = ("update_ratio", "sign_agreement")
COLUMNS = ("step", "micro_batch", "kind", "name", "dtype", "shape", *_MEASURED, *_OF_UPDATES)


def _cells(sample: TensorSample) -> dict[str, Any]:
    return {key: getattr(sample.figures if key in _MEASURED else sample, key) for key in COLUMNS}


def to_dataframe(samples: Sequence[TensorSample]) -> pd.DataFrame:
    import pandas as pd

    frame = pd.DataFrame(map(_cells, samples), columns=list(COLUMNS))
    return frame.astype({"micro_batch": "Int64", **dict.fromkeys(_OF_UPDATES, "float64")})


def write_csv(samples: Sequence[TensorSample], path: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("w", encoding="utf-8-sig", errors="backslashreplace", newline="") as file:
        writer = csv.DictWriter(file, COLUMNS)
        writer.writeheader()
        for sample in samples:
            name = "'" * is_formula(sample.name) + sample.name
            writer.writerow(_cells(sample) | {"name": name, "shape": list(sample.shape)})


def write_events(samples: Sequence[TensorSample], folder: Path) -> None:
    try:
        events, summaries, writers = (
            import_module(f"tensorboard.{name}")
            for name in (
                "compat.proto.event_pb2",
                "compat.proto.summary_pb2",
                "summary.writer.event_file_writer",
            )
        )
    except ImportError:
        raise MsprobeError(
            "to_tensorboard() needs TensorBoard. Install it: pip install 'pytest-msprobe[tensorboard]'"
        ) from None
    steps: dict[int, Any] = defaultdict(summaries.Summary)
    seen: Counter[tuple[int, str, str]] = Counter()
    for sample in samples:
        earlier = seen[key := (sample.step, sample.kind, sample.name)]
        seen[key] += 1
        name, cells = f"{sample.name}#{earlier}" if earlier else sample.name, _cells(sample)
        for figure in (*_MEASURED, *_OF_UPDATES):
            if cells[figure] is not None:
                steps[sample.step].value.add(tag=f"{sample.kind}.{figure}/{name}", simple_value=cells[figure])
    folder.mkdir(parents=True, exist_ok=True)
    writer = writers.EventFileWriter(str(folder.resolve()))  # resolved, it cannot be taken for a URL
    try:
        for step, summary in steps.items():
            writer.add_event(events.Event(wall_time=time.time(), step=step, summary=summary))
    finally:
        writer.close()


def curves(samples: Sequence[TensorSample], culprit: TensorSample | None) -> list[Curve]:
    steps = sorted({sample.step for sample in samples})

    def line(
        chosen: Iterable[TensorSample],
        figure: Callable[[TensorSample], float | None],
        join: Callable[[list[float]], float],
    ) -> list[float | None]:
        found: dict[int, list[float]] = defaultdict(list)
        for sample in chosen:
            if (value := figure(sample) if sample.figures.finite else math.nan) is not None:
                found[sample.step].append(value)
        return [join(f) if (f := found[step]) and all(map(math.isfinite, f)) else None for step in steps]

    def norm(sample: TensorSample) -> float:
        return sample.figures.norm

    def of(kind: str, name: str | None = None) -> Iterable[TensorSample]:
        return (sample for sample in samples if sample.kind == kind and name in (None, sample.name))

    plots = {
        "Loss": {"loss": line(of("saved", "loss"), lambda sample: sample.figures.mean, max)},
        "Gradient norm": {"all parameters": line(of("gradient"), norm, lambda norms: math.hypot(*norms))},
        "Update ratio": {"largest": line(of("weight"), lambda sample: sample.update_ratio, max)},
    }
    if culprit is not None:
        own = {culprit.kind.replace("_", " "): line(of(culprit.kind, culprit.name), norm, max)}
        plots = {f"Norm at {culprit.name}": own} | plots
    return [
        Curve(title, steps, lines)
        for title, lines in plots.items()
        if any(value is not None for values in lines.values() for value in values)
    ]
