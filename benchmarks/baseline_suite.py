"""The tests that benchmarks/baseline.py runs, each time in a process of its own."""

import copy
import gc
import json
import os
import resource
from contextlib import nullcontext
from pathlib import Path
from time import perf_counter
from timeit import timeit

import pytest
import torch

from fixtures import simulated_npu
from fixtures.architectures import ARCHITECTURES
from fixtures.faults import KERNELS
from fixtures.small import MLP
from pytest_msprobe import NumericalMismatch

DEVICE = os.environ.get("BENCHMARK_DEVICE", "cpu")
jobs = pytest.mark.parametrize("job", json.loads(os.environ["BENCHMARK_JOBS"]), ids=str)


def write(job, **result):
    with Path(os.environ["BENCHMARK_RESULTS"]).open("a") as file:
        file.write(json.dumps({"job": job, **result}) + "\n")


def planted(fault):
    return nullcontext() if not fault else simulated_npu.plant(fault) if DEVICE == "npu" else KERNELS[fault]()


def outcome(work):
    try:
        report, text = work(), ""
    except NumericalMismatch as mismatch:
        report, text = mismatch.report, str(mismatch)
    return {key: value for key, value in report.to_dict().items() if key != "ops"} | {"text": text}


def shadowed(msprobe, model, step):
    with msprobe.shadow(model, level=os.environ.get("BENCHMARK_LEVEL", "mix")) as check:
        step()
    return check.report


@jobs
def test_shadow(msprobe, job):
    architecture, dtype, fault = job
    model, step = ARCHITECTURES[architecture](getattr(torch, dtype))
    model.to(DEVICE)
    with planted(fault):
        write(job, **outcome(lambda: shadowed(msprobe, model, step)))


@jobs
def test_compare(msprobe, job):
    """On the inputs that the architecture's step gives its model."""
    architecture, dtype, fault = job
    model, step = ARCHITECTURES[architecture](torch.float32)
    pristine, calls = copy.deepcopy(model), []
    model.register_forward_pre_hook(lambda _, *call: calls.append(call), with_kwargs=True)
    step()
    with planted(fault):
        write(
            job,
            **outcome(lambda: msprobe.compare(pristine, *calls[0], target=(DEVICE, dtype), backward=True)),
        )


@jobs
def test_shrink(msprobe, job):
    x, start = torch.randn(job), perf_counter()
    with planted("tail_unwritten"):
        result = outcome(lambda: shadowed(msprobe, None, lambda: torch.nn.functional.gelu(x)))
    write(job, seconds=perf_counter() - start, **result)


@jobs
def test_cost(msprobe, job):
    model, step = ARCHITECTURES[job](torch.float32)
    for _ in range(2):  # the first is a warm-up
        plain = timeit(step, number=1)
        model.zero_grad()
    write(job, plain=plain, watched=timeit(lambda: shadowed(msprobe, model, step), number=1))


@jobs
def test_memory(msprobe, job):
    """The peak resident size after each of the job's numbers of steps."""
    model, x, peaks = MLP(128), torch.randn(256, 128), []
    with msprobe.shadow(model) as check:
        for number in range(1, job[-1] + 1):
            model(x).square().mean().backward()
            if number in job:
                gc.collect()
                peaks.append(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024)
    write(job, peaks=peaks, calls=check.report.coverage["calls"])
