"""Build a survey from launch files and goldens."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from pathlib import Path

from pytest_msprobe import redact
from pytest_msprobe.errors import MsprobeError
from pytest_msprobe.store import runs
from pytest_msprobe.store.golden import open_golden
from pytest_msprobe.store.location import SUFFIX
from pytest_msprobe.store.remote import RemoteStore
from pytest_msprobe.tools.env import survey_file as saved
from pytest_msprobe.tools.env.launch import read_launch
from pytest_msprobe.tools.env.survey import EnvSurvey, Fingerprint, GoldenFacts, RandomCall
from pytest_msprobe.trace.history import step_records
from pytest_msprobe.trace.records import Op, Trace

Show = Callable[[Path], str]


def read_side(path: Path, show: Show) -> EnvSurvey:
    """Read one side of a comparison: a saved survey, a launch file, or one or more goldens."""
    if path.is_file() and saved.is_saved(path):
        return saved.read(path, show(path))
    return survey_files([path], show)


def survey_files(paths: Sequence[Path], show: Show) -> EnvSurvey:
    """Survey launch files, goldens and folders of goldens together."""
    survey = EnvSurvey()
    goldens = list[Path]()
    launch = list[Path]()
    for path in dict.fromkeys(paths):
        if path.is_dir():
            if not (within := sorted(path.rglob(f"*{SUFFIX}"))):
                raise MsprobeError(f"{show(path)} holds no golden. Name launch files one by one.")
            goldens += [file for file in within if file.is_file()]
        elif path.suffix == SUFFIX:
            goldens += [part.file for part in runs.find(path, show).parts]
        elif not path.is_file():
            raise MsprobeError(f"{show(path)} is not a file. Check the path.")
        elif saved.is_saved(path):
            raise MsprobeError(f"{show(path)} is a saved environment. To compare it, leave --save out.")
        else:
            launch.append(path)
    for name, file in _by_short_name(launch).items():
        survey.launch[name], notes = read_launch(file, show(file))
        survey.notes += [f"{name}: {note}" for note in notes]
    for name, file in _by_short_name(goldens).items():
        with open_golden(file, show(file), RemoteStore("", Path())) as trace:  # no full tensor is fetched
            survey.goldens[name] = _golden_facts(trace)
    return survey


def _by_short_name(files: list[Path]) -> dict[str, Path]:
    """Key the files by name, with only as much of their folders as tells two of them apart.

    The rest of a path is not the same on another machine.
    """
    groups: dict[str, list[Path]] = {}
    for file in dict.fromkeys(files):
        groups.setdefault(file.name, []).append(file)
    return {
        Path(os.path.relpath(file, os.path.commonpath([other.parent for other in group]))).as_posix(): file
        for group in groups.values()
        for file in group
    }


def _golden_facts(trace: Trace) -> GoldenFacts:
    """Take the environment, weights, inputs, random calls and optimizer settings from a golden.

    Each weight is taken as it was first seen. What training makes of it is a result, and no cause.
    """
    golden = GoldenFacts(dict(trace.environment))
    first_uses = dict[int, str]()
    for op in trace.ops:
        name = f"{op.name} in step {op.scope.step}" if op.scope.step else op.name
        for slot, index in (op.inputs if op.kind == "op" else op.outputs).items():
            first_uses.setdefault(index, f"argument {slot} of {name}" if op.kind == "op" else name)
        if op.generator and op.phase == "forward":
            golden.draws.append(RandomCall(name, _describe_call(op, trace), op.generator))
    for index, value in enumerate(trace.values):
        name = value.name or first_uses.get(index, f"number {len(golden.inputs)}")
        if value.origin in ("parameter", "buffer") and name not in golden.weights:
            golden.weights[name] = Fingerprint.of(value)
        elif value.origin == "input":
            if name in golden.inputs:
                name += f" ({len(golden.inputs)})"
            golden.inputs[name] = Fingerprint.of(value)
    golden.optimizer = _optimizer_settings(trace.history) if trace.history else []
    return golden


def _optimizer_settings(history: Trace) -> list[dict[str, str]]:
    """Return, for each training step, the optimizers' settings that are new or changed."""
    steps = []
    before = dict[str, str]()
    for moment in step_records(history)[1:]:
        now = dict[str, str]()
        for number, op in enumerate(moment.of("optimizer").values(), 1):
            which = f" of optimizer {number}" if number > 1 else ""
            now |= {
                key + which: _setting_text(v) for key, v in {"optimizer": op.name, **op.arguments}.items()
            }
        steps.append({name: text for name, text in now.items() if before.get(name) != text})
        before = now
    return steps


def _setting_text(setting: object) -> str:
    """Spell a setting. Floats keep six digits, as a schedule's last digits depend on the machine."""
    if isinstance(setting, list | tuple):
        return " ".join(map(_setting_text, setting))
    return f"{setting:.6g}" if isinstance(setting, float) else redact.redact_word(str(setting))


def _describe_call(op: Op, trace: Trace) -> str:
    numbers = [f"{key}={value}" for key, value in sorted(op.arguments.items()) if isinstance(value, float)]
    shapes = [trace.values[index].describe() for index in op.outputs.values()]
    return " ".join([f"{op.op}({', '.join(numbers)})", *shapes[:1]])
