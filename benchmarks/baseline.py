"""Shadow and compare: faults, false alarms, shrinking and cost.

Prints the tables of docs/internals/benchmarks.md.

python benchmarks/baseline.py [faults] [alarms] [compare] [shrink] [cost] [--device cpu|npu] [--only GLOB]

`--device npu` is the simulated device.
"""

import argparse
import os
import sys
import tempfile
from fnmatch import fnmatch
from pathlib import Path
from statistics import median

import detection
from detection import ARCHITECTURES, KERNELS, OTHER_KERNELS, SCENARIOS

from fixtures.architectures import PRETRAINED

DTYPES = ("float32", "float16", "bfloat16")
SLOW = {(name, "float16") for name in PRETRAINED}  # a step takes minutes on a CPU without float16 arithmetic


def plugins(options):
    return ["-p", "fixtures.simulated_npu.plugin"] if options.device == "npu" else []


def run(work, options, test, jobs, *, timed=False, **environment):
    """One result for each job, in order."""
    suite = f"benchmarks/baseline_suite.py::test_{test}"
    if not timed:
        environment |= {"OMP_NUM_THREADS": "1"}
    flags = [*plugins(options), *([] if timed else ["-n2"])]
    results = detection.run(work, jobs, *flags, suite=suite, **environment)
    return sorted(results, key=lambda result: jobs.index(result["job"]))


def table(*rows):
    header, *body = ("| " + " | ".join(map(str, row)) + " |" for row in rows)
    print(header, "|---" * len(rows[0]) + "|", *body, "", sep="\n", flush=True)


def reproduces(options, fault, result):
    key, flags = (
        ("PLANT_NPU", plugins(options)) if options.device == "npu" else ("PLANT", ["-p", "fixtures.faults"])
    )
    runs = (detection.pytest(*flags, result["repro"], **{key: planted}) for planted in (fault, ""))
    return bool(result["repro"]) and [done.returncode for done in runs] == [1, 0]


def faults(work, options):
    places = {(s.fault, s.architecture): s for s in SCENARIOS if s.fault in KERNELS}
    scenarios = [s for s in places.values() if fnmatch(f"{s.fault}-{s.architecture}", options.only)]
    jobs = [
        [s.architecture, d, s.fault] for s in scenarios for d in DTYPES if (s.architecture, d) not in SLOW
    ]
    results = {tuple(result["job"]): result for result in run(work, options, "shadow", jobs)}
    rows, right, repros = [], dict.fromkeys(DTYPES, 0), 0
    for scenario in scenarios:
        cells = []
        for dtype in DTYPES:
            if (result := results.get((scenario.architecture, dtype, scenario.fault))) is None:
                cells.append("not run")
                continue
            culprit = result["culprit"]
            good = detection.blamed_rightly(scenario, culprit)
            right[dtype] += good
            error = f"{culprit['error']:.0e}" if culprit and culprit["error"] else "yes"
            cells.append(error if good else f"**{culprit['name']}**" if culprit else "-")
            if options.verbose and culprit and (not good or result["other_faults"]):
                print(result["job"], result["text"], sep="\n", file=sys.stderr)
        repros += (
            works := reproduces(
                options, scenario.fault, results[scenario.architecture, "float32", scenario.fault]
            )
        )
        rows.append([scenario.fault, scenario.architecture, *cells, "yes" if works else "**no**"])
    table(["Fault", "Model", *DTYPES, "Repro"], *rows)
    print(f"Blamed rightly, of {len(scenarios)}: {right}. Repros that work: {repros}.\n")
    return right["float32"] == len(scenarios)


def count_alarms(options, results):
    false = [result for result in results if not result["passed"]]
    for result in results:
        if options.verbose and (result["text"] or result["notes"]):
            print(result["job"], result["text"], *result["notes"], sep="\n", file=sys.stderr)
    calls, redone = (sum((r["coverage"] or {key: 0})[key] for r in results) for key in ("calls", "compared"))
    print(
        f"False alarms: {len(false)} in {len(results)} checks; {redone} of {calls} calls were redone.",
        flush=True,
    )
    return not false


def healthy(options, dtypes):
    jobs = [[name, dtype, None] for name in ARCHITECTURES for dtype in dtypes if (name, dtype) not in SLOW]
    return [job for job in jobs if fnmatch(f"{job[0]}-{job[1]}", options.only)]


def alarms(work, options):
    jobs = healthy(options, DTYPES)
    results = run(work, options, "shadow", jobs)
    small = [job for job in jobs if job[0] not in PRETRAINED]
    if options.device == "cpu" and small:
        for name in ("default", "avx2"):
            results += run(work, options, "shadow", small, **OTHER_KERNELS[name])
    return count_alarms(options, results)


def compare(work, options):
    jobs = healthy(options, DTYPES[options.device == "cpu" :])
    return count_alarms(options, run(work, options, "compare", jobs))


def shrink(work, options):
    results = run(work, options, "shrink", [[65536], [256, 256], [4, 16, 32, 32]], timed=True)
    lines = [[line for line in r["text"].splitlines() if line.startswith("shrunk")] for r in results]
    for result, line in zip(results, lines, strict=True):
        print(result["job"], *line, f"in {result['seconds']:.1f} s")
    return all(lines)


def cost(work, options):
    results = run(work, options, "cost", [name for name in PRETRAINED for _ in range(5)], timed=True)
    rows = []
    for name in PRETRAINED:
        plain, watched = (median(r[key] for r in results if r["job"] == name) for key in ("plain", "watched"))
        rows.append([name, f"{plain:.2f} s", f"{watched / plain:.1f} times"])
    table(["Model", "Plain step", "Shadowed"], *rows)
    [memory] = run(work, options, "memory", [[100, 1000, 3000]], timed=True)
    print(f"Peak MB after {memory['job']} steps ({memory['calls']} calls):", *map(round, memory["peaks"]))
    return True


def main():
    parts = {part.__name__: part for part in (faults, alarms, compare, shrink, cost)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="|".join(parts), default=list(parts))
    parser.add_argument("--device", choices=["cpu", "npu"], default="cpu")
    parser.add_argument("--only", default="*", help="a glob over fault-model, or over model-dtype")
    parser.add_argument("--level", default="mix")
    parser.add_argument("--verbose", action="store_true", help="print the reports behind every surprise")
    options = parser.parse_args()
    os.environ |= {"BENCHMARK_LEVEL": options.level, "BENCHMARK_DEVICE": options.device}
    with tempfile.TemporaryDirectory() as work:
        outcomes = [parts[part](Path(work), options) for part in options.parts]
    sys.exit(not all(outcomes))


if __name__ == "__main__":
    main()
