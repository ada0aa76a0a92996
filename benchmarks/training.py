"""Do 50 healthy steps pass under other kernels, and are faults of training blamed rightly?

python benchmarks/training.py [--only GLOB]
"""

import argparse
import sys
import tempfile
from fnmatch import filter as matching
from functools import partial
from itertools import product
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

from benchmarks.detection import OTHER_KERNELS, run

KINDS = ("transformer", "convnet")
JOBS = [
    *product(KINDS, ("adamw", "sgd"), ("float32", "bfloat16"), ("first", "three"), "0"),
    *product(KINDS, ("adamw", "sgd"), ("float32", "bfloat16"), ("three",), "12"),
    *product(KINDS, ("adamw",), ("float32",), ("all",), "0"),
]
# The step, and what may be named: the op where the step is watched, and else the parameter.
EXPECTED = {
    "gradient": (20, ("gelu.backward", "relu.backward", "blocks.1.up.bias.grad", "down.norm.bias.grad")),
    "epsilon": (0, ("AdamW",)),
    "skipped": (0, ("addcdiv_",)),
    "zero_grad": (1, ("head.bias.grad",)),
}


def describe(result):
    culprit = result["culprit"]
    found = culprit and f"step {culprit['step']}, {culprit['name']}: {culprit['detail']}"
    return f"  {result['job']}: {found or 'passed'}"


def is_right(culprit, step, names):
    return bool(culprit) and culprit["step"] == step and culprit["name"].split("/")[-1].split("#")[0] in names


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="*")
    jobs = matching(["-".join(job) for job in JOBS], parser.parse_args().only)
    with tempfile.TemporaryDirectory() as folder:
        check = partial(run, Path(folder), suite="benchmarks/training_suite.py", reports=False)
        check(jobs, "--msprobe-golden")
        for name, environment in OTHER_KERNELS.items():
            alarms = [result for result in check(jobs, **environment) if result["culprit"]]
            print(f"{name}: {len(alarms)} false alarms in {len(jobs)}", *map(describe, alarms), sep="\n")
        for (fault, expected), kernels in product(EXPECTED.items(), ("the same", "default")):
            results = check(matching(jobs, "*-adamw-*-0"), FAULT=fault, **OTHER_KERNELS.get(kernels, {}))
            wrong = [result for result in results if not is_right(result["culprit"], *expected)]
            right = f"{len(results) - len(wrong)} of {len(results)}"
            print(f"{fault}, {kernels} kernels: {right} right", *map(describe, wrong), sep="\n", flush=True)


if __name__ == "__main__":
    main()
