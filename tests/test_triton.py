"""A Triton launch is an op. Real kernels run in Triton's interpreter, in a process of their own."""

import os
import subprocess
import sys
from importlib.util import find_spec

import pytest

from tests.support import ROOT

pytestmark = pytest.mark.skipif(find_spec("triton") is None, reason="Triton is not installed")


def test_in_the_interpreter():
    done = subprocess.run(
        [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", "tests/triton_checks.py"],
        cwd=ROOT,
        env=os.environ | {"TRITON_INTERPRET": "1"},
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert done.returncode == 0, done.stdout + done.stderr
