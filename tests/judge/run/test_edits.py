"""A slice of benchmarks/edits.py: verdicts on seeded edits agree with the runs that nobody watched."""

import json
import subprocess
import sys
from collections import Counter

import pytest

from benchmarks import harness
from tests.support.project import ROOT

# Every mode, both dtypes and both kinds of kernels, on a small model with huge activations.
GROUPS = ("float32-forward-same", "float32-backward-other", "float32-generate-same", "bfloat16-forward-other")


@pytest.mark.slow
def test_verdicts_on_seeded_edits_meet_the_targets(tmp_path):
    out = tmp_path / "cases.jsonl"
    command = [sys.executable, ROOT / "benchmarks" / "edits.py", f"--cache={tmp_path}", f"--out={out}"]
    command += [f"--only=llama_outliers-{group}" for group in GROUPS]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert "| All |" in done.stdout, done.stderr
    cases = [json.loads(line) for line in out.read_text().splitlines()]
    labels = Counter(case["label"] for case in cases)
    assert labels["moved"] >= 10
    assert labels["same bits"] >= 10
    assert harness.meets_targets(cases), "\n".join(harness.describe(case) for case in cases if case["miss"])
