"""The tests that benchmarks/planted.py runs: one for each case, after one for the golden that it needs."""

import json
import random
import shutil
import time
import traceback
from contextlib import nullcontext
from dataclasses import asdict
from fnmatch import fnmatch
from functools import lru_cache
from pathlib import Path

import pytest

from benchmarks.harness import golden_path, read_plan
from fixtures.kernel_faults import KINDS, generate
from fixtures.kernel_models import PRETRAINED, SMALL, Workload
from fixtures.kernel_sites import Survey
from fixtures.other_hardware import Hardware
from pytest_msprobe import MsprobeError, NumericalMismatch

PLAN = read_plan()
HALF = PLAN["half"]
# A pretrained model costs several times as much as a small one, and gets half as many cases.
MODELS = [*SMALL[HALF], *PRETRAINED[HALF], *SMALL[HALF]]


def drawing(*topic):
    return random.Random(" ".join(map(str, [HALF, PLAN["seed"], *topic])))


def spell_out(case_id):
    """Everything about a case but its fault, which takes the model to draw."""
    precision, check, number = case_id.split("-")
    number, draw = int(number), drawing(case_id)
    lap, position = divmod(number, len(MODELS))
    model = drawing(precision, check, "models", lap).sample(MODELS, len(MODELS))[position]
    tool = "shadow" if check == "shadow" else "golden"
    elsewhere = check == "other" or (check != "same" and number % 2 == 1)
    seed = drawing(model).getrandbits(31)
    if check == "healthy":  # with weights and inputs of its own
        ways = [("golden", True), ("shadow", True), ("shadow", False), ("golden", True), ("shadow", True)]
        tool, elsewhere = ways[number % len(ways)]
        seed = draw.getrandbits(31)
    hardware = asdict(Hardware.from_seed(draw.getrandbits(31))) if elsewhere else None
    case = {"id": case_id, "precision": precision, "check": check, "number": number}
    return case | {"model": model, "seed": seed, "tool": tool, "hardware": hardware}


def is_chosen(model):
    if PLAN["small"] and model in PRETRAINED[HALF]:
        return False
    return any(fnmatch(model, glob) for glob in PLAN["models"] or ["*"])


def workload_key(case):
    return case["model"], case["precision"], case["seed"]


def golden_name(case):
    return "record-{}-{}-{}".format(*workload_key(case))


def jobs():
    """This process's share. The cases of one model are together, so that it is built and recorded once."""
    groups = {}
    for case in map(spell_out, PLAN["ids"]):
        if is_chosen(case["model"]):
            groups.setdefault(workload_key(case), []).append(case)
    keys = sorted(groups)
    drawing("order").shuffle(keys)  # so that a run that is cut short has some of everything
    loads = [0] * PLAN["jobs"]
    for key in keys:
        job = loads.index(min(loads))
        loads[job] += len(groups[key]) * (4 if key[0] in PRETRAINED[HALF] else 1)
        if job == PLAN["job"]:
            cases = groups[key]
            if any(case["tool"] == "golden" for case in cases):
                yield pytest.param(record, cases[0], id=golden_name(cases[0]))
            yield from (pytest.param(check, case, id=case["id"]) for case in cases)


@lru_cache(1)
def workload(key):
    return Workload(HALF, *key)


@lru_cache(1)
def survey(key):
    workload(key).reset()
    return Survey(workload(key).model, workload(key).step)


def record(msprobe, case):
    work = workload(workload_key(case))
    work.reset()
    with msprobe.golden(work.model):
        work.step()


def is_silent(work, kernels):
    """Whether the unwatched step ends. A wrong count of tokens for an expert, say, makes it raise."""
    work.reset()
    try:
        with kernels:
            work.step()
    except (RuntimeError, IndexError):
        return False
    return True


def draw_fault(case, hardware):
    sites, draw = survey(workload_key(case)).sites, drawing(case["id"], "fault")
    kind = KINDS[case["number"] % len(KINDS)]
    for _ in range(10):
        fault, label = generate(sites, draw, hardware, kind=kind, in_float64=case["check"] == "shared")
        if is_silent(workload(workload_key(case)), fault.planted(hardware)):
            break
    else:
        raise RuntimeError("The model raises with every fault.")
    site = fault.site
    facts = {"kind": kind, "size": fault.size, "error": label.error, "rounding": label.rounding}
    facts |= {"kernel": site.kernel, "name": site.name, "module": site.call.module, "phase": site.phase}
    return fault, facts | {"signature": f"{site.op} {site.form} {site.dtypes}"}


def watch(msprobe, case, kernels):
    """Runs one step under the case's check. Returns the verdict, the culprit and the plugin's message."""
    work = workload(workload_key(case))
    work.reset()
    try:
        with kernels, getattr(msprobe, case["tool"])(work.model) as watched:
            work.step()
    except NumericalMismatch as mismatch:
        return "failed", mismatch.report.culprit, str(mismatch)
    except MsprobeError as error:
        return "no verdict", None, str(error)
    except Exception:
        return "internal error", None, traceback.format_exc()
    if watched.report.recorded:
        raise RuntimeError("The check did not find its golden.")
    return "passed", None, "\n".join(["It passed.", *watched.report.notes])


def check(msprobe, case):
    start = time.process_time()
    hardware = Hardware(**case["hardware"]) if case["hardware"] else None
    if case["check"] == "healthy":
        fault, facts, kernels = None, None, hardware.installed() if hardware else nullcontext()
    else:
        fault, facts = draw_fault(case, hardware)
        kernels = fault.planted(hardware)
    own = golden_path(PLAN["goldens"], f"test_job[{case['id']}]")
    if case["tool"] == "golden":
        shutil.copyfile(golden_path(PLAN["goldens"], f"test_job[{golden_name(case)}]"), own)
    verdict, culprit, text = watch(msprobe, case, kernels)
    own.unlink(missing_ok=True)
    if verdict == "passed":
        miss = "wrong pass" if fault else None
    elif verdict != "failed":
        miss = verdict
    elif fault is None:
        miss = "false alarm"
    else:
        miss = None if fault.site.is_blamed_by(culprit) else "wrong op"
    outcome = {"fault": facts, "miss": miss, "culprit": culprit and asdict(culprit), "text": text}
    with Path(PLAN["out"]).open("a") as file:
        file.write(json.dumps(case | outcome | {"seconds": round(time.process_time() - start, 2)}) + "\n")


@pytest.fixture(autouse=True)
def without_repros_and_reports(monkeypatch):
    """They would take most of the time, and change no verdict."""
    monkeypatch.setattr("pytest_msprobe.check.reproduce.attempt_repro", lambda *_, **__: "none is wanted")
    monkeypatch.setattr("pytest_msprobe.plugin.checks.Checks._publish_report", lambda *_: None)


JOBS = list(jobs())


@pytest.mark.parametrize(("action", "case"), JOBS)
def test_job(msprobe, action, case):
    action(msprobe, case)
