"""The tests that benchmarks/speed.py and scale.py run, each time in a process of its own."""

import json
import os
import resource
from contextlib import nullcontext, suppress
from pathlib import Path
from time import perf_counter

import pytest
import torch

from benchmarks.workloads import build, timed
from pytest_msprobe import NumericalMismatch

JOB = json.loads(os.environ["BENCHMARK_JOBS"])


def emit(**result):
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    with Path(os.environ["BENCHMARK_RESULTS"]).open("a") as file:
        file.write(json.dumps(result | {"peak": peak}) + "\n")


@pytest.fixture(scope="session")
def workload():
    return build(JOB["workload"])


@pytest.fixture(params=range(JOB.get("rounds", 1)))
def turn():
    pass


def test_time(msprobe, workload, turn):
    """The plain step and the watched one take turns, so that both meet the same machine."""
    model, step = workload

    def watched():
        with getattr(msprobe, JOB.get("check", "golden"))(model, **JOB.get("options", {})):
            step()

    step()
    emit(plain=timed(model, step), watched=timed(model, watched))


def test_memory(msprobe):
    model, step = build(JOB["workload"])
    with getattr(msprobe, JOB["check"])(model) if JOB["check"] else nullcontext():
        step()
    emit()


def test_ops(msprobe):
    """Four ops a round, half of them backward, in graphs of 100 ops."""
    weight, change = torch.linspace(0.5, 1, 96, requires_grad=True), JOB["change"]
    x = torch.linspace(-1, 1, 96) * (1 + 2e-7 * (change == "rounding"))
    start = perf_counter()
    with suppress(NumericalMismatch), msprobe.golden() as check:
        for graph in range(JOB["ops"] // 104):
            y = x + graph * 1e-4
            for _ in range(25):
                y = y * weight
                y = y.cos() if change == "other ops" else y.sin()
            y.sum().backward()
    emit(seconds=perf_counter() - start, passed=check.report.passed)
