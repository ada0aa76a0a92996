"""The tests that benchmarks/detection.py runs, each time in a process of its own."""

import json
import os
from contextlib import nullcontext
from pathlib import Path

import pytest
import torch

from fixtures.architectures import ARCHITECTURES
from fixtures.scenarios import SCENARIOS
from pytest_msprobe import NumericalMismatch

SCENARIO = {scenario.name: scenario for scenario in SCENARIOS}


def jobs():
    """(architecture, dtype, scenario or None), as the benchmark asks for them."""
    return json.loads(os.environ["BENCHMARK_JOBS"])


def add_zero(module, args, output):
    return output + 0.0 if isinstance(output, torch.Tensor) and output.is_floating_point() else None


@pytest.mark.parametrize("job", jobs(), ids=lambda job: job[2] or f"{job[0]}-{job[1]}")
def test_step(msprobe, job):
    architecture, dtype, scenario = job
    model, step = ARCHITECTURES[architecture](getattr(torch, dtype))
    fault = (
        SCENARIO[scenario].planted(model) if scenario and os.environ.get("BENCHMARK_PLANT") else nullcontext()
    )
    if os.environ.get("BENCHMARK_ADD_ZERO"):
        for module in model.modules():
            if not list(module.children()):
                module.register_forward_hook(add_zero)
    text = ""
    try:
        with fault, msprobe.golden(model, level=os.environ.get("BENCHMARK_LEVEL", "mix")) as check:
            step()
    except NumericalMismatch as mismatch:
        text = str(mismatch)
    report = check.report.to_dict()
    errors = [row["error"] for row in report.pop("ops") if row["error"] and row["kind"] == "output"]
    result = report | {"job": job, "text": text, "output_error": max(errors, default=0.0)}
    with Path(os.environ["BENCHMARK_RESULTS"]).open("a") as file:
        file.write(json.dumps(result) + "\n")
