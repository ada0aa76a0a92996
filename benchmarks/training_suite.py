"""The jobs of training.py, as tests that note their verdicts."""

import json
import os

import pytest
import torch

from fixtures.training import Training
from pytest_msprobe import NumericalMismatch

JOBS = json.loads(os.environ.get("BENCHMARK_JOBS", "[]"))
WATCHED = {"first": 0, "three": [0, 20, 49], "all": None}


@pytest.mark.parametrize("job", JOBS)
def test_training(msprobe, job):
    kind, optimizer, precision, watched, seed = job.split("-")
    torch.manual_seed(int(seed))
    training = Training(kind, optimizer, fault=os.environ.get("FAULT"), autocast=precision == "bfloat16")
    try:
        with msprobe.golden(training.model, optimizer=training.optimizer, steps=WATCHED[watched]) as check:
            training.run(check)
    except NumericalMismatch as error:
        print(error)
    with open(os.environ["BENCHMARK_RESULTS"], "a") as results:  # noqa: PTH123
        print(json.dumps({"job": job, "culprit": next(iter(check.report.faults()), None)}), file=results)
