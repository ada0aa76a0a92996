"""An outside test: shadow torch's own operator samples on its stock CPU kernels.

python benchmarks/opinfo.py [shadow|fuzz] [--dtype DTYPE] [--level LEVEL] [-k EXPRESSION] [--verbose]
"""

import argparse
import json
import sys
import tempfile
from collections import Counter
from pathlib import Path

from detection import pytest


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("check", nargs="?", choices=["shadow", "fuzz"], default="shadow")
    parser.add_argument("--dtype", default="float32")
    parser.add_argument("--level", default="mix")
    parser.add_argument("-k", default="", help="chooses entries, as pytest's -k does")
    parser.add_argument(
        "--verbose", action="store_true", help="print every report, and what was not compared"
    )
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as work:
        file = Path(work, "results.jsonl")
        file.touch()
        done = pytest(
            f"benchmarks/opinfo_suite.py::test_{options.check}",
            *("-n2", "--max-worker-restart=50", "--tb=short", "-k", options.k, f"--msprobe-out={work}"),
            BENCHMARK_DTYPE=options.dtype,
            BENCHMARK_LEVEL=options.level,
            BENCHMARK_RESULTS=str(file),
            OMP_NUM_THREADS="1",
        )
        results = [json.loads(line) for line in file.read_text().splitlines()]
    compared = [result for result in results if result["tensors"]]
    flagged = [result for result in compared if result["text"]]
    calls, redone = (sum(result["coverage"][key] for result in results) for key in ("calls", "compared"))
    print(f"Operators compared: {len(compared)} of {len(results)}; calls: {redone} of {calls}.")
    print(
        f"Flagged: {len(flagged)} ({len(flagged) / max(len(compared), 1):.1%})", *(r["name"] for r in flagged)
    )
    if options.verbose:
        print(*(f"\n{result['name']}: {result['text'].partition('repro ')[0]}" for result in flagged))
        gaps = Counter((gap["reason"], gap["op"]) for r in results for gap in r["coverage"]["not_compared"])
        for reason in {reason for reason, _ in gaps}:
            print(f"\nNot compared, as {reason}:", *(op for why, op in gaps if why == reason))
    if done.returncode:
        print(done.stdout, done.stderr)
    sys.exit(bool(done.returncode) or len(flagged) >= len(compared) / 100)


if __name__ == "__main__":
    main()
