"""Dump models as a user of msprobe does, with either tool. benchmarks/stored.py runs it.

python benchmarks/dumping.py PACKAGE TASK[-LEVEL] FOLDER JOBS
"""

import importlib
import json
import multiprocessing
import sys
from contextlib import nullcontext
from pathlib import Path

import torch

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

from fixtures.architectures import ARCHITECTURES
from fixtures.scenarios import SCENARIOS


def dump(package, task, folder, architecture, dtype, scenario):
    torch.manual_seed(0)
    model, step = ARCHITECTURES[architecture](getattr(torch, dtype))
    task, _, level = task.partition("-")
    debugger = package.PrecisionDebugger(task=task, dump_path=str(folder), level=level or "mix")
    with next((s.planted(model) for s in SCENARIOS if s.name == scenario), nullcontext()):
        debugger.start(model=model)
        step()
        debugger.stop()
        debugger.step()


def main(name, task, folder, jobs):
    import transformers.modeling_utils  # noqa: F401

    package = importlib.import_module(name)
    for job in json.loads(jobs):
        place = Path(folder, job[2] or f"{job[0]}-{job[1]}")
        # msprobe keeps its first configuration for as long as the process lives.
        child = multiprocessing.get_context("fork").Process(target=dump, args=(package, task, place, *job))
        child.start()
        child.join()
        if child.exitcode:
            print(f"{name} could not dump {place.name}", file=sys.stderr)


if __name__ == "__main__":
    main(*sys.argv[1:])
