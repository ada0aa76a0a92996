"""What does the command find in stored runs, and how soon? Prints the tables of docs/internals/benchmarks.md.

python benchmarks/stored.py [detection] [speed] [--verbose]
"""

import argparse
import contextlib
import io
import json
import os
import shutil
import subprocess
import sys
import tempfile
from fnmatch import fnmatch
from pathlib import Path
from time import perf_counter

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

from benchmarks import large_dump
from benchmarks.detection import OTHER_KERNELS, ROOT
from benchmarks.speed import environment_of
from fixtures.architectures import ARCHITECTURES, PRETRAINED
from fixtures.scenarios import SCENARIOS
from pytest_msprobe import cli

FAULTS = [scenario for scenario in SCENARIOS if scenario.architecture not in PRETRAINED]
HEALTHY = [
    [name, dtype, None]
    for name in ARCHITECTURES
    if name not in PRETRAINED
    for dtype in ("float32", "bfloat16")
]
MKL = OTHER_KERNELS["MKL"]
RUNS = {
    "bench": (HEALTHY, {}),
    "avx2": (HEALTHY + [[s.architecture, s.dtype, s.name] for s in FAULTS], OTHER_KERNELS["avx2"] | MKL),
    "default": (HEALTHY, OTHER_KERNELS["default"] | OTHER_KERNELS["sse4.1"] | MKL),
}
PAIRS = [
    ("ours statistics", "ours statistics"),
    ("26.2.0 tensor", "26.2.0 tensor"),
    ("26.2.0 statistics", "26.2.0 statistics"),
    ("26.2.0 statistics-L0", "26.2.0 statistics-L0"),
    ("8.2.1 statistics", "8.2.1 statistics"),
    ("8.2.1 statistics", "26.2.0 statistics"),
    ("ours statistics", "26.2.0 statistics"),
]


def dumped(work, source):
    tool, task = source.split()
    python, package = (
        (sys.executable, "pytest_msprobe") if tool == "ours" else (environment_of(tool), "msprobe.pytorch")
    )
    for run, (jobs, environment) in RUNS.items():
        if not (folder := work / tool / task / run).exists():
            command = [python, ROOT / "benchmarks/dumping.py", package, task, folder, json.dumps(jobs)]
            subprocess.run(
                command,
                env=os.environ | environment | {"OMP_NUM_THREADS": "1"},
                check=True,
                capture_output=True,
            )
    return work / tool / task


def culprit(target, bench):
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        if cli.main(["compare", str(target), str(bench), "--json"]) == 2:
            sys.exit(f"no verdict on {target}")
    return json.loads(printed.getvalue())["culprit"]


def detection(work, options):
    print(
        "| Target | Bench | False alarms | Faults found | In the right module | On the right op |\n"
        + "|---" * 6
        + "|"
    )
    for pair in PAIRS:
        target, bench = (dumped(work, source) for source in pair)
        names = [f"{name}-{dtype}" for name, dtype, _ in HEALTHY]
        alarms = [
            culprit(target / run / name, bench / "bench" / name)
            for run in ("avx2", "default")
            for name in names
        ]
        found = {
            s: culprit(target / "avx2" / s.name, bench / "bench" / f"{s.architecture}-{s.dtype}")
            for s in FAULTS
        }
        placed = [s for s, c in found.items() if c and fnmatch(c["module"], s.module)]
        right = [s for s in placed if (found[s]["op"], found[s]["phase"]) == (s.op, s.phase)]
        counts = [
            f"{sum(map(bool, alarms))} of {len(alarms)}",
            f"{sum(map(bool, found.values()))} of {len(found)}",
        ]
        print("|", " | ".join(map(str, [*pair, *counts, len(placed), len(right)])), "|", flush=True)
        if options.verbose:
            print(*filter(None, alarms), *(s.name for s in found if not found[s]), sep="\n", file=sys.stderr)


def seconds(*command, code):
    start = perf_counter()
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode != code:
        sys.exit(done.stdout + done.stderr)
    return perf_counter() - start


def speed(work, options):
    bench = large_dump.write(work / "bench", 100_000)
    target = large_dump.write(work / "target", 100_000, noise=2e-7, fault_at=8000)
    (work / "out").mkdir()
    its = seconds(
        environment_of("26.2.0").with_name("msprobe"),
        "compare",
        "-tp",
        target,
        "-gp",
        bench,
        "-o",
        work / "out",
        code=0,
    )
    print(
        "| Comparison | Seconds | Times faster |\n|---|---|---|\n"
        f"| msprobe 26.2.0, which writes a CSV file | {its:.0f} | |"
    )
    for flag in ("", "--html", "--csv"):
        output = [flag, work / f"report.{flag[2:]}"] if flag else []
        ours = seconds(sys.executable, "-m", "pytest_msprobe", "compare", target, bench, *output, code=1)
        command = f"compare {flag}".rstrip()
        print(f"| `{command}` | {ours:.1f} | {its / ours:.1f} |")
    page(work / "report.html")


def page(file):
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        tab = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page()
        start = perf_counter()
        tab.goto(file.as_uri())
        opened = perf_counter()
        tab.fill("input", "gelu backward")
        searched = perf_counter() - opened
    print(
        f"\nThe page takes {file.stat().st_size / 1e6:.0f} MB, opens in {opened - start:.1f} s "
        f"and is searched in {searched:.2f} s.\n"
    )


def main():
    parts = {"detection": detection, "speed": speed}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="detection|speed", default=list(parts))
    parser.add_argument("--verbose", action="store_true", help="print the false alarms and the misses")
    parser.add_argument("--keep", type=Path, metavar="DIR", help="keep the dumps here, and use them again")
    options = parser.parse_args()
    for part in options.parts:
        with tempfile.TemporaryDirectory() as work:
            parts[part]((part == "detection" and options.keep) or Path(work), options)


if __name__ == "__main__":
    main()
