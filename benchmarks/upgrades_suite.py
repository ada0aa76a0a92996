"""The tests that benchmarks/upgrades.py runs, once for each release of transformers."""

import copy
import json
import shutil
import sys
from dataclasses import replace
from functools import lru_cache
from importlib.util import find_spec
from pathlib import Path
from random import Random

import pytest
import torch

from benchmarks import harness
from fixtures import edits, truth
from fixtures.programs import SPECS, Program

PLAN = harness.read_plan()
JOBS, LABELS = PLAN["jobs"], Path(PLAN["labels"])
RESULTS = Path.cwd()  # they are large, and go with the sessions' project
VARIANTS = {
    "plain": {"mode": "forward", "padded": False},
    "padded": {"mode": "forward"},
    "plain_uncached": {"mode": "forward", "padded": False, "use_cache": False},
    "padded_uncached": {"mode": "forward", "use_cache": False},
    "backward": {"mode": "backward"},
    "generate": {"mode": "generate"},
}

# Older releases import `kernels` if they find it, and the environment's own needs a newer huggingface_hub.
if not (Path(find_spec("transformers").origin).parent.parent / "kernels").exists():
    sys.modules["kernels"] = None


@lru_cache(maxsize=1)
def model_and_inputs(model, dtype):
    """Every release loads what the oldest one saved."""
    import transformers

    spec = SPECS[model]
    attention = (spec.config or {}).get("attn_implementation")
    options = {"attn_implementation": attention} if attention else {}
    source = spec.pretrained or LABELS / model
    loaded, keys = getattr(transformers, spec.cls).from_pretrained(
        source, output_loading_info=True, **options
    )
    assert not keys["missing_keys"]
    assert spec.pretrained or not keys["unexpected_keys"]
    return loaded.to(getattr(torch, dtype)).eval(), spec.inputs()


def load(name):
    import transformers

    model, dtype, variant, release = name.split("-")
    assert transformers.__version__ == release
    return Program(SPECS[model], *model_and_inputs(model, dtype), **VARIANTS[variant])


def results(program):
    """Without the buffers: no run here writes them, and each release has its own."""
    return {path: tensor for path, tensor in program.results().items() if not path.startswith("buffer")}


@torch.no_grad()
def nudged(program):
    """A twin whose weights are one unit in the last place larger, so that it rounds otherwise."""
    model = copy.deepcopy(program.model)
    for weight in model.parameters():
        weight.copy_(weight.nextafter(2 * weight))
    return replace(program, model=model)


def filled_part(cache, length):
    """A static cache has room for tokens that have not come yet."""
    return cache if cache[:, :, length:].any() else cache[:, :, :length]


def compare(got, expected, limits):
    """Labels the results of the newer release, which may name and hold them otherwise."""
    got, expected = dict(got), dict(expected)
    for path in [path for path in got | expected if ".cache." in path]:
        if path in got and path in expected:
            length = min(got[path].shape[2], expected[path].shape[2])
            got[path], expected[path] = filled_part(got[path], length), filled_part(expected[path], length)
        else:  # only one side returns it
            (got if path in got else expected).pop(path)
    unclaimed = {path: got.pop(path) for path in list(got) if path not in expected}
    regrouped = False
    for path in [path for path in expected if path not in got]:
        kind, tensor = path.split(".")[0], expected[path]
        alike = [new for new in unclaimed if new.startswith(kind) and unclaimed[new].shape == tensor.shape]
        if alike and limits[path] < float("inf"):
            got[path] = unclaimed.pop(min(alike, key=lambda new: truth.distance(unclaimed[new], tensor)))
        elif kind == "gradient":
            # Its weight was fused with others, or it is noise, which has no content to be known by.
            twin = next((new for new in alike if truth.same_bits(unclaimed[new], tensor)), None)
            regrouped |= twin is None
            del expected[path]
    labelled = truth.label(got, expected, limits)
    return {"label": truth.BETWEEN} if regrouped and labelled["label"] == truth.SAME else labelled


def mistakes(program, case):
    """Seeded edits, each of a single module."""
    program.prepare()
    drawn = edits.draw(edits.survey(program.model, program.run), Random(case["id"]), 60)
    return [edit for edit in drawn if not edit.harmless and len(edit.owners) == 1]


def measure(program, case, candidates):
    """The label of the upgrade; or, if there are edits, that of the first which moves the results."""
    older = torch.load(RESULTS / f"{case['program']}-{case['older']}.results", weights_only=True)
    upgrade = compare(results(program), **older)
    if not candidates:
        return upgrade
    for number, edit in enumerate(candidates):
        try:
            with edit.applied(program.model):
                got = results(program)
        except Exception:
            continue
        if (labelled := compare(got, **older))["label"] == truth.MOVED:
            return labelled | {"edit": number, "only_cause": upgrade["label"] != truth.MOVED}
    raise RuntimeError(f"No edit moves the results of {case['id']}.")


@pytest.mark.parametrize("model", JOBS.get("save", []))
def test_save(model):
    SPECS[model].model().save_pretrained(RESULTS / model)
    shutil.move(RESULTS / model, LABELS / model)


@pytest.mark.parametrize("name", JOBS.get("results", []))
def test_results(name):
    program, dtype = load(name), name.split("-")[1]
    expected = results(program)
    program.prepare()
    twin = nudged(program) if dtype == "float32" else program.in_float32()
    limits = truth.limits(expected, [results(twin)], dtype)
    torch.save({"expected": expected, "limits": limits}, RESULTS / f"{name}.results")


@pytest.mark.parametrize("name", JOBS.get("record", []))
def test_record(msprobe, name):
    harness.record(msprobe, load(name))


@pytest.mark.parametrize("job", JOBS.get("check", []), ids=lambda job: job["id"])
def test_check(msprobe, request, job):
    program, file = load(f"{job['program']}-{job['newer']}"), LABELS / f"{job['id']}.json"
    candidates = mistakes(program, job) if job["planted"] else []
    if not file.exists():
        file.write_text(json.dumps(measure(program, job, candidates)))
    labelled = json.loads(file.read_text())
    model, dtype, _ = job["program"].split("-")
    case = {"id": job["id"], "model": model, "dtype": dtype, "mode": program.mode, **labelled}
    case |= {"upgrade": f"{job['older']} to {job['newer']}", "pretrained": bool(program.spec.pretrained)}
    case |= {"harmless": not job["planted"], "modules": []}
    golden = f"{job['program']}-{job['older']}"
    if not job["planted"]:
        harness.check(msprobe, request, program, golden, case)
        return
    edit = candidates[labelled["edit"]]
    case |= {"mode": "planted", "kind": edit.kind, "diff": edit.diff()}
    if labelled["only_cause"]:
        case["modules"] = edit.right_modules(program.model)
    with edit.applied(program.model):
        harness.check(msprobe, request, program, golden, case)
