"""The tests that benchmarks/edits.py runs. A program is model-dtype-mode, and a group adds the kernels."""

import json
from functools import lru_cache
from pathlib import Path
from random import Random

import pytest
import torch

from benchmarks import harness
from fixtures import edits, truth
from fixtures.programs import SPECS, Program

PLAN = harness.read_plan()
JOBS, LABELS = PLAN["jobs"], Path(PLAN["labels"])
UNPADDED = ("llama", "gptj_outliers", "neox_outliers", "qwen2")  # with no mask, attention takes other paths


@lru_cache(maxsize=1)
def model_and_inputs(model, dtype):
    return SPECS[model].model().to(getattr(torch, dtype)), SPECS[model].inputs()


@lru_cache(maxsize=1)
def load(name):
    model, dtype, mode = name.split("-")
    return Program(SPECS[model], *model_and_inputs(model, dtype), mode, padded=model not in UNPADDED)


@lru_cache(maxsize=1)
def unedited_results(name):
    return load(name).results()


@lru_cache(maxsize=1)
def sites(name):
    load(name).prepare()
    return edits.survey(load(name).model, load(name).run)


def limits(name):
    """Measured once. The results of the other kernels are large, and are deleted then."""
    file, elsewhere = LABELS / f"{name}.limits", LABELS / f"{name}.results"
    if not file.exists():
        dtype, results = name.split("-")[1], unedited_results(name)
        healthy = [torch.load(elsewhere, weights_only=True)]
        if dtype != "float32":
            load(name).prepare()
            healthy.append(load(name).in_float32().results())
        file.write_text(json.dumps(truth.limits(results, healthy, dtype)))
        elsewhere.unlink()
    return json.loads(file.read_text())


def measure(name, edit):
    """The label of an edit. None if it raises, or if it writes to a weight."""
    program, expected = load(name), unedited_results(name)
    weights = [(weight, weight._version) for weight in program.model.parameters()]
    try:
        with edit.applied(program.model):
            got = program.results()
    except Exception:
        got = None
    if any(weight._version != version for weight, version in weights):
        program.model.load_state_dict(program.spec.model().state_dict())
        return None
    return None if got is None else truth.label(got, expected, limits(name))


def label(name, case_id, edit):
    file = LABELS / f"{case_id}.json"
    if not file.exists():
        file.write_text(json.dumps(measure(name, edit)))
    return json.loads(file.read_text())


@pytest.fixture(autouse=True)
def restored_model(request):
    """The next program of this model takes its buffers as it finds them."""
    yield
    [job] = request.node.callspec.params.values()
    load("-".join(job.split("-")[:3])).prepare()


@pytest.mark.parametrize("name", JOBS.get("results", []))
def test_results(name):
    torch.save(load(name).results(), LABELS / f"{name}.results")


@pytest.mark.parametrize("group", JOBS.get("record", []))
def test_record(msprobe, group):
    harness.record(msprobe, load(group.rpartition("-")[0]))


@pytest.mark.parametrize("group", JOBS.get("check", []))
def test_check(msprobe, request, group):
    name, numbers = group.rpartition("-")[0], JOBS["check"][group]
    program = load(name)
    facts = dict(zip(["model", "dtype", "mode", "kernels"], group.split("-"), strict=True))
    for number, edit in enumerate(edits.draw(sites(name), Random(group), max(numbers) + 1)):
        case_id = f"{group}-{number}"
        if number not in numbers or not (labelled := label(name, case_id, edit)):
            continue
        case = {"id": case_id, **facts, "pretrained": bool(program.spec.pretrained), **labelled}
        case |= {"kind": edit.kind, "harmless": edit.harmless, "diff": edit.diff()}
        case["modules"] = edit.right_modules(program.model)
        with edit.applied(program.model):
            harness.check(msprobe, request, program, group, case)
