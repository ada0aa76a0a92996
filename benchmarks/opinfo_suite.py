"""The tests that benchmarks/opinfo.py runs: one for each of torch's OpInfo entries."""

import json
import os
from itertools import islice
from pathlib import Path

import pytest
import torch
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils._pytree import tree_leaves

from pytest_msprobe import MsprobeError, NumericalMismatch

DTYPE = getattr(torch, os.environ["BENCHMARK_DTYPE"])
SAMPLES = 50  # of each entry; a few have thousands

pytestmark = pytest.mark.filterwarnings("ignore")


def samples(info):
    differentiable = info.supports_autograd and DTYPE in info.supported_backward_dtypes("cpu")
    every = list(islice(info.sample_inputs("cpu", DTYPE, requires_grad=differentiable), 20 * SAMPLES))
    return every[:: -(-len(every) // SAMPLES) or 1]


def step(info, sample):
    result = info(sample.input, *sample.args, **sample.kwargs)
    roots = [t for t in tree_leaves(result) if isinstance(t, torch.Tensor) and t.requires_grad]
    with torch._C.DisableTorchFunction():
        roots = [root for root in roots if root.layout == torch.strided]
        grads = [torch.randn(root.shape, dtype=root.dtype) for root in roots]
    if roots:
        torch.autograd.backward(roots, grads)


def runs_unwatched(info, sample):
    try:
        step(info, sample)
    except Exception:
        return False
    return True


def write(info, **result):
    with Path(os.environ["BENCHMARK_RESULTS"]).open("a") as file:
        file.write(json.dumps({"name": info.full_name, **result}) + "\n")


ENTRIES = [info for info in op_db if DTYPE in info.supported_dtypes("cpu")]


@pytest.mark.parametrize("info", ENTRIES, ids=lambda info: info.full_name)
def test_shadow(msprobe, info):
    usable = [runs_unwatched(info, sample) for sample in samples(info)]
    chosen, text = [sample for sample, runs in zip(samples(info), usable, strict=True) if runs], ""
    try:
        with msprobe.shadow(level=os.environ["BENCHMARK_LEVEL"]) as check:
            for sample in chosen:
                step(info, sample)
    except NumericalMismatch as mismatch:
        text = str(mismatch)
    except MsprobeError as error:
        if "compared nothing" not in str(error) and "has no verdict" not in str(error):
            raise
    write(info, text=text, coverage=check.report.coverage, tensors=check.report.compared)


@pytest.mark.parametrize("info", ENTRIES, ids=lambda info: info.full_name)
def test_fuzz(msprobe, info):
    """Torch's own functions only: an entry's wrapper would be fuzzed as a user's op."""
    sample = max(samples(info), key=lambda s: getattr(s.input, "numel", int)(), default=None)
    if (
        sample is None
        or "testing" in (getattr(info.op, "__module__", None) or "")
        or not runs_unwatched(info, sample)
    ):
        return
    try:
        report, text = (
            msprobe.fuzz(info.op, sample.input, *sample.args, kwargs=sample.kwargs, examples=40),
            "",
        )
    except NumericalMismatch as mismatch:
        report, text = mismatch.report, str(mismatch)
    except MsprobeError as error:
        if "compared nothing" not in str(error) and "has no verdict" not in str(error):
            raise
        return
    write(info, text=text, coverage=report.coverage, tensors=report.compared)
