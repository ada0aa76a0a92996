"""Do memory and time stay in bounds as a run grows? Prints the tables of docs/internals/benchmarks.md.

python benchmarks/scale.py [memory] [ops] [--sizes 10000 100000 1000000]
"""

import argparse
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

from benchmarks.detection import OTHER_KERNELS
from benchmarks.speed import run_parts, suite
from benchmarks.workloads import LARGER

# Otherwise glibc keeps freed tensors, and the peak of one and the same program varies by a tenth.
RETURNING = {"MALLOC_MMAP_THRESHOLD_": "131072"}
CHANGES = ("none", "rounding", "other ops")


def memory(work, options):
    print("| Workload | Plain step | Record | Check | Check, other bits | Shadow |\n" + "|---" * 6 + "|")
    for name in ("distilgpt2", "resnet50", *LARGER):

        def peak(*flags, check="golden", name=name, **environment):
            job = {"workload": name, "check": check}
            return suite(work, "test_memory", job, *flags, **RETURNING, **environment)[0]["peak"] / 1e6

        plain, peaks = peak(check=None), [peak("--msprobe-golden"), peak()]
        peak("--msprobe-golden", **OTHER_KERNELS["default"])
        peaks += [peak(), peak(check="shadow")]
        cells = [f"+{watched - plain:,.0f} MB ({watched / plain - 1:.0%})" for watched in peaks]
        print(f"| {name} | {plain:,.0f} MB | {' | '.join(cells)} |", flush=True)


def ops(work, options):
    print(
        "\n| Ops | Record | Same bits | Other bits throughout | Other ops throughout |\n" + "|---" * 5 + "|"
    )
    base = suite(work, "test_ops", {"ops": 104, "change": "none"}, "--msprobe-golden")[0]
    for count in options.sizes:
        results = suite(work, "test_ops", {"ops": count, "change": "none"}, "--msprobe-golden")
        results += [suite(work, "test_ops", {"ops": count, "change": change})[0] for change in CHANGES]
        assert [result["passed"] for result in results] == [True, True, True, False]
        cells = [
            f"{1e6 * (r['seconds'] - base['seconds']) / count:.0f} µs, "
            f"{(r['peak'] - base['peak']) / count / 1e3:.1f} kB"
            for r in results
        ]
        print(f"| {count:,} | {' | '.join(cells)} |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sizes", nargs="*", type=int, default=[10_000, 100_000, 1_000_000])
    run_parts(parser, memory, ops)


if __name__ == "__main__":
    main()
