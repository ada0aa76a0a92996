"""The test that benchmarks/speed.py runs for MindSpore, in a process of its own."""

import json
import os
from pathlib import Path
from time import perf_counter

import mindspore as ms
import numpy as np
import pytest

from fixtures import ports

JOB = json.loads(os.environ["BENCHMARK_JOBS"])
if JOB["blocking"]:
    ms.runtime.launch_blocking()


def seconds(work):
    start = perf_counter()
    work()
    return perf_counter() - start


@pytest.fixture(params=range(JOB["rounds"]))
def turn():
    pass


def test_time(msprobe, turn):
    model = ports.Transformer(JOB["width"], JOB["length"])
    if JOB.get("other_bits"):
        table = model.embedding.embedding_table
        table.set_data(ms.Tensor(np.nextafter(table.asnumpy(), np.float32(1))))
    step = ports.step(model, ports.tokens(batch=JOB["batch"], length=JOB["length"]))

    def plain():
        loss, grads = step()
        loss.asnumpy(), grads[0].asnumpy(), ms.runtime.synchronize()

    def watched():
        with msprobe.golden(model):
            plain()

    plain(), plain()
    with Path(os.environ["BENCHMARK_RESULTS"]).open("a") as file:
        file.write(json.dumps({"plain": seconds(plain), "watched": seconds(watched)}) + "\n")
