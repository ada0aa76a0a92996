"""A Triton launch is an op. Real kernels run in Triton's interpreter, in a process of their own."""

import os
import subprocess
import sys
from importlib.util import find_spec

import pytest

from pytest_msprobe.frameworks.torch.capture.triton_stores import stored_parameters
from tests.support.project import ROOT


def test_the_parameters_that_a_kernel_stores_to():
    def kernel(tl, x, slots, cache, counts, block, tiles):
        x, cache = x + 1, cache + 1
        place = cache + tl.load(slots) * 8
        tl.store(place, tl.load(x), mask=x > 0)
        tl.atomic_add(counts.to(x.dtype), 1)
        tl.store(tl.advance(tl.make_block_ptr(base=block), (0, 8)), 0)
        tiles.store([0, 0], tl.load(x))

    assert stored_parameters(kernel) - {"tl", "place"} == {"cache", "counts", "block", "tiles"}


@pytest.mark.slow
@pytest.mark.skipif(find_spec("triton") is None, reason="Triton is not installed")
def test_in_the_interpreter():
    done = subprocess.run(
        [
            sys.executable,
            "-m",
            "pytest",
            "-q",
            "-p",
            "no:cacheprovider",
            "tests/frameworks/torch/triton_checks.py",
        ],
        cwd=ROOT,
        env=os.environ | {"TRITON_INTERPRET": "1"},
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert done.returncode == 0, done.stdout + done.stderr
