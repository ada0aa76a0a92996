"""The op times of --msprobe-trace against those of torch.profiler on the same step, unwatched.

python benchmarks/timeline.py [WORKLOAD ...] [--rounds N] [--keep FOLDER]
"""

import argparse
import json
import os
import sys
import tempfile
from pathlib import Path
from statistics import median

import pytest
import torch

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

from benchmarks.workloads import WORKLOADS, build

SUITE = """
def test(msprobe, bench):
    bench.measure(msprobe)
"""


class Bench:
    """The two kinds of run take turns, so that a busy machine slows both."""

    def __init__(self, workload, rounds, out):
        self._workload, self._rounds, self._out = workload, rounds, out
        self.plain, self.ops = [], []

    @pytest.fixture
    def bench(self):
        return self

    def measure(self, msprobe):
        model, step = build(self._workload)
        for number in range(1 + self._rounds):
            model.zero_grad()
            with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profiler:
                step()
            self.plain.append(sum(event.self_cpu_time_total for event in profiler.events()) / 1000)
            model.zero_grad()
            with msprobe.golden(model, name=str(number)):
                step()
            newest = max((self._out / "timelines").iterdir(), key=os.path.getmtime)
            events = json.loads(newest.read_text())["traceEvents"]
            self.ops.append(sum(event["dur"] for event in events if event.get("cat") == "op") / 1000)
        del self.plain[0], self.ops[0]  # the first round warms up

    def figures(self):
        ratios = [ours / theirs for ours, theirs in zip(self.ops, self.plain, strict=True)]
        spread = f"{median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})"
        return f"{median(self.plain):.1f} ms | {median(self.ops):.1f} ms | {spread}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=list(WORKLOADS))
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--keep", type=Path, help="where to leave the timelines")
    given = parser.parse_args()
    lines = ["| Workload | Golden | torch.profiler | Op slices | Ratio: median (range) |", "|---" * 5 + "|"]
    for workload in given.workloads:
        with tempfile.TemporaryDirectory() as folder:
            suite, out = Path(folder) / f"test_{workload}.py", (given.keep or Path(folder)) / workload
            suite.write_text(SUITE)
            flags = ["-qq", "--msprobe-trace", f"--msprobe-out={out}", f"--rootdir={folder}"]
            for mode, more in (("recorded", ["--msprobe-golden"]), ("checked", [])):
                bench = Bench(workload, given.rounds, out)
                if code := pytest.main([str(suite), *flags, *more], [bench]):
                    sys.exit(code)
                lines.append(f"| {workload} | {mode} | {bench.figures()} |")
    print("\n".join(lines))


if __name__ == "__main__":
    main()
