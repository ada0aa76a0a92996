"""Do peft with Trainer, Lightning and accelerate pass when healthy and fail when changed, with no glue?

Each case is labelled by training with and without the change, unwatched and on the same kernels.

python benchmarks/trainers.py [--only GLOB] [--verbose]
"""

import argparse
import sys
import tempfile
from collections import defaultdict
from fnmatch import filter as matching
from functools import partial
from itertools import product
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

from benchmarks.detection import run
from pytest_msprobe.store.location import file_stem

KERNELS = {
    "same": {},
    "other": {
        "ATEN_CPU_CAPABILITY": "default",
        "ONEDNN_MAX_CPU_ISA": "SSE41",
        "MKL_ENABLE_INSTRUCTIONS": "SSE4_2",
    },
}
COMMON = ("none", "logging", "lr", "schedule", "decay", "eps", "optimizer", "clipping", "accumulation")
CHANGES = {
    "trainer": (*COMMON, "alpha", "dropout"),
    "lightning": (*COMMON, "smoothing", "dropout"),
    "accelerate": (*COMMON, "zero_grad"),
}
# The trainer, the precision, whether ops are watched at all steps or at the first, and the change.
JOBS = [
    "-".join(job)
    for trainer, changes in CHANGES.items()
    for job in product([trainer], ("float32", "bfloat16"), ("all", "first"), changes)
]


def unchanged(job):
    return f"{job.rpartition('-')[0]}-none"


def share_goldens(folder, jobs):
    """Each change is checked against the golden of the unchanged program."""
    goldens = next(folder.rglob("*.msprobe")).parent
    for job in jobs:
        own, recorded = (
            goldens / f"{file_stem(f'test_trainer[{name}]')}.msprobe" for name in (job, unchanged(job))
        )
        own.write_bytes(recorded.read_bytes())


def is_right(result):
    return bool(result["culprit"]) == bool(result["moved"])


def describe(kernels, result):
    culprit = result["culprit"]
    found = culprit and f"step {culprit['step']}, {culprit['name']}, {culprit['cause']}: {culprit['detail']}"
    return f"{result['job']}, {kernels} kernels: moved by {result['moved']:.1e}; {found or 'passed'}"


def share(results):
    return f"{sum(map(is_right, results))} of {len(results)}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="*", help="a glob over trainer-precision-watched-change")
    parser.add_argument("--verbose", action="store_true", help="print every verdict, not only the wrong ones")
    options = parser.parse_args()
    jobs = matching(JOBS, options.only)
    with tempfile.TemporaryDirectory() as folder:
        check = partial(run, Path(folder), suite="benchmarks/trainers_suite.py", reports=False)
        check(sorted(set(map(unchanged, jobs))), "--msprobe-golden")
        share_goldens(Path(folder), jobs)
        results = {kernels: check(jobs, **environment) for kernels, environment in KERNELS.items()}

    rows = defaultdict(lambda: defaultdict(list))
    for kernels, own in results.items():
        for result in own:
            rows[tuple(result["job"].split("-")[:3])][kernels, bool(result["moved"])].append(result)
    columns = list(product(KERNELS, (False, True)))
    titles = [
        f"{'Changed, failed' if moved else 'Equal, passed'}: {kernels} kernels" for kernels, moved in columns
    ]
    print("| Trainer | Precision | Steps watched |", " | ".join(titles), "|\n" + "|---" * 7 + "|")
    for job, cells in rows.items():
        print("|", " | ".join([*job, *(share(cells[column]) for column in columns)]), "|")
    print()
    for kernels, own in results.items():
        for result in own:
            if options.verbose or not is_right(result):
                print("right:" if is_right(result) else "WRONG:", describe(kernels, result))
    sys.exit(not all(is_right(result) for own in results.values() for result in own))


if __name__ == "__main__":
    main()
