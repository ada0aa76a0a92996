"""Are generated kernel faults blamed on their ops, and do healthy kernels pass?

python benchmarks/planted.py [--half HALF] [--faults N] [--healthy N] [--jobs N]
python benchmarks/planted.py --only bfloat16-shadow-17

A case's id is its precision, its check and its number, and decides everything about it. The checks:
  same     a golden, on the kernels that recorded it
  other    a golden from stock kernels, checked on a stand-in for other hardware
  shadow   a shadow check, half of the time on the stand-in
  shared   as same or other, with a fault that float64 shares
  healthy  no fault: other, or shadow on stock kernels or on the stand-in
The plugin is taken from PYTHONPATH if it is there, and otherwise from this checkout.
"""

import argparse
import json
import os
import re
import subprocess
import sys
import tempfile
import time
from collections import Counter
from fnmatch import fnmatch
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
PRECISIONS = {"float32": "float32", "bfloat16": "bfloat16", "autocast": "bfloat16 autocast"}
CELLS = {"same": "Golden, same kernels", "other": "Golden, other kernels", "shadow": "Shadow"}
CHECKS = [*CELLS, "shared", "healthy"]
TARGET = 0.98


def case_id(text):
    if not re.fullmatch(rf"({'|'.join(PRECISIONS)})-({'|'.join(CHECKS)})-\d+", text):
        raise argparse.ArgumentTypeError(f"{text!r} is no id such as bfloat16-shadow-17")
    return text


def parse_options():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    option = parser.add_argument
    option("--half", choices=["development", "report"], default="development")
    option("--seed", type=int, default=0, help="for other weights, faults and hardware")
    option("--faults", type=int, default=100, metavar="N", help="in each cell of the table")
    option("--shared", type=int, metavar="N", help="for each precision; by default a tenth of --faults")
    option("--healthy", type=int, default=500, metavar="N", help="runs in all")
    option("--cells", action="append", metavar="GLOB", help="such as 'bfloat16-*' or '*-healthy'")
    option("--models", action="append", metavar="GLOB", help="keep the cases of these models")
    option("--small", action="store_true", help="leave out the cases of pretrained models")
    option("--only", nargs="+", type=case_id, metavar="ID", help="run these, and print their messages")
    option("--again", type=Path, metavar="FILE", help="run the misses and alarms of an earlier --out")
    option("--verbose", action="store_true", help="print the plugin's message for each miss and alarm")
    option("--jobs", type=int, default=1, metavar="N", help="processes")
    option("--out", type=Path, metavar="FILE", help="gets a JSON line as each case ends")
    option("--show", type=Path, metavar="FILE", help="run nothing, and print the figures of an earlier --out")
    options = parser.parse_args()
    if options.jobs < 1:
        parser.error("--jobs takes 1 or more")
    return options


def read_cases(file):
    return [json.loads(line) for line in file.read_text().splitlines()]


def chosen_ids(options):
    if options.only:
        return list(dict.fromkeys(options.only))
    if options.again:
        ids = [case["id"] for case in read_cases(options.again) if case["miss"]]
    else:
        counts = dict.fromkeys(CELLS, options.faults)
        counts["shared"] = options.faults // 10 if options.shared is None else options.shared
        ids = []
        for position, precision in enumerate(PRECISIONS):
            counts["healthy"] = len(range(position, options.healthy, len(PRECISIONS)))
            ids += [f"{precision}-{check}-{number}" for check in CHECKS for number in range(counts[check])]
    globs = options.cells or ["*"]
    return [case for case in ids if any(fnmatch(case.rpartition("-")[0], glob) for glob in globs)]


def run(ids, options, out, work):
    """Runs the cases in one pytest session for each job. Returns what the sessions that broke printed."""
    (work / "pyproject.toml").write_text(
        "[tool.pytest.ini_options]\n[tool.pytest-msprobe]\nshrink_seconds = 0\n"
    )
    (work / "test_cases.py").write_text("from benchmarks.planted_suite import *\n")
    given = [Path(path).resolve() for path in os.environ.get("PYTHONPATH", "").split(os.pathsep) if path]
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", "--disable-warnings"]
    command += ["-p", "pytest_msprobe.plugin", "-p", "no:cacheprovider", "--msprobe-golden-missing"]
    plan = {key: getattr(options, key) for key in ("half", "seed", "models", "small", "jobs")}
    plan |= {"ids": ids, "out": str(out), "goldens": str(work / "goldens")}
    sessions = []
    for job in range(options.jobs):
        (work / f"{job}.json").write_text(json.dumps(plan | {"job": job}))
        variables = {
            "BENCHMARK_PLAN": str(work / f"{job}.json"),
            "PYTHONPATH": os.pathsep.join(map(str, [ROOT, *given, ROOT / "src"])),
            "OMP_NUM_THREADS": "1",
            "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
            "PYTHONDONTWRITEBYTECODE": "",
        }
        with (work / f"{job}.log").open("w") as log:
            arguments = [*command, f"--msprobe-dir={plan['goldens']}"]
            environment = os.environ | variables
            sessions.append(subprocess.Popen(arguments, cwd=work, env=environment, stdout=log, stderr=log))
    try:
        return [(work / f"{job}.log").read_text() for job, session in enumerate(sessions) if session.wait()]
    finally:
        for session in sessions:
            session.kill()


def describe(case):
    line = f"{case['id']}: {case['miss'] or 'right'}; {case['model']}, {case['tool']}"
    if hardware := case["hardware"]:
        unit = "output" if hardware["ulps_of_output"] else "float32"
        line += f" on {hardware['products']}/{hardware['reductions']}/{hardware['ulps']} ulp of {unit}"
    if fault := case["fault"]:
        line += (
            f"; {fault['kind']} of {fault['error']:.1e} ({fault['error'] / fault['rounding']:.0f}x rounding)"
        )
        line += f" in {fault['kernel']} of {fault['name']}"
    if case["miss"] and (culprit := case["culprit"]):
        line += f"; blamed {culprit['name']} ({culprit['cause']})"
    return line


def summarise(cases, options):
    """Prints the misses and the table. Returns whether the targets are met."""

    def among(precision, check):
        return [case for case in cases if (case["precision"], case["check"]) == (precision, check)]

    def right(group):
        return sum(not case["miss"] for case in group)

    def score(group):
        return f"{right(group)} of {len(group)}" if group else "-"

    for case in sorted(cases, key=lambda case: (case["check"], case["precision"], case["number"])):
        if case["miss"] or options.only:
            print(describe(case))
            if options.only or options.verbose:
                print(case["fault"]["signature"] if case["fault"] else "", case["text"], "", sep="\n")
    print(f"\n| Blamed rightly | {' | '.join(CELLS.values())} |\n|---|---|---|---|")
    for precision, title in PRECISIONS.items():
        print(f"| {title} | {' | '.join(score(among(precision, check)) for check in CELLS)} |")
    healthy = [case for case in cases if case["check"] == "healthy"]
    shared = [case for case in cases if case["check"] == "shared"]
    print(f"\nFalse alarms: {len(healthy) - right(healthy)} in {len(healthy)} healthy runs.")
    print(f"Faults that float64 shares, blamed rightly by a golden: {score(shared)}.")
    if misses := Counter(case["miss"] for case in cases if case["miss"]):
        print("Misses:", ", ".join(f"{count} {miss}" for miss, count in misses.most_common()))
    print(f"{len(cases)} cases took {sum(case['seconds'] for case in cases):.0f} s of processor time.")
    cells = [among(precision, check) for precision in PRECISIONS for check in CELLS]
    return right(healthy) == len(healthy) and all(right(cell) >= TARGET * len(cell) for cell in cells)


def main():
    options = parse_options()
    if options.show:
        sys.exit(not summarise(read_cases(options.show), options))
    ids = chosen_ids(options)
    default = "only" if options.only or options.again else options.half
    out = (options.out or ROOT / ".tox" / "kernels" / f"{default}.jsonl").resolve()
    out.parent.mkdir(parents=True, exist_ok=True)
    out.write_text("")
    start = time.perf_counter()
    with tempfile.TemporaryDirectory() as work:
        try:
            problems = run(ids, options, out, Path(work).resolve())
        except KeyboardInterrupt:
            problems = ["The run was interrupted."]
    cases = read_cases(out)
    if not cases and not problems:
        sys.exit("No case was chosen.")
    met = summarise(cases, options)
    print(f"Each is a line of {out}. The run took {time.perf_counter() - start:.0f} s.")
    sys.exit("\n".join(problems) or not met)


if __name__ == "__main__":
    main()
