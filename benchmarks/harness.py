"""What edits.py and upgrades.py share: options, pytest sessions, checks of labelled cases, and the table."""

import hashlib
import json
import os
import shutil
import subprocess
import sys
import time
import traceback
from collections import defaultdict
from fnmatch import fnmatch
from importlib.metadata import version
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
OTHER_KERNELS = {"ATEN_CPU_CAPABILITY": "default", "ONEDNN_MAX_CPU_ISA": "SSE41", "MKL_CBWR": "COMPATIBLE"}
RIGHT_MODULES = 0.98  # the target
TEST_FILE = "test_cases"


def add_options(parser, name, example):
    option = parser.add_argument
    option("--half", choices=["development", "report"], default="development")
    option("--only", action="append", metavar="GLOB", help=f"a model, or a glob over ids such as {example}")
    option("--small", action="store_true", help="leave out the pretrained models")
    option("--cases", type=int, metavar="N", help="take an even slice of at most N cases")
    option("--verbose", action="store_true", help="print each miss, with its edit and its report")
    option("--record-with", type=Path, metavar="SRC", help="the source tree that records the goldens")
    option("--goldens", type=Path, metavar="DIR", help="keep the goldens here, and reuse those that are")
    option("--cache", type=Path, default=ROOT / ".tox" / name, metavar="DIR", help="for labels and the like")
    option("--out", type=Path, metavar="FILE", help="a JSON line for each case; by default in the cache")


def is_chosen(case_id, options):
    globs = options.only or ["*"]
    return any(fnmatch(case_id, glob) or fnmatch(case_id, f"{glob}-*") for glob in globs)


def digest(*files):
    """Changes with these files of the project, and with the libraries that they run on."""
    content = b"".join((ROOT / file).read_bytes() for file in files)
    libraries = f"{version('torch')} {version('transformers')}"
    return hashlib.sha256(content + libraries.encode()).hexdigest()[:12]


class Sessions:
    """Runs a suite in pytest sessions, in a project of its own that spends no time on shrinking."""

    def __init__(self, work, suite, options, labels):
        self._work, self._labels = work, labels.resolve()
        self._bytecode = options.cache.resolve() / "bytecode"
        self.goldens = (options.goldens or work / "goldens").resolve()
        self.out = (options.out or options.cache / f"{options.half}.jsonl").resolve()
        for folder in (self._labels, self.out.parent):
            folder.mkdir(parents=True, exist_ok=True)
        self.out.write_text("")
        (work / "pyproject.toml").write_text(
            "[tool.pytest.ini_options]\n[tool.pytest-msprobe]\nshrink_seconds = 0\n"
        )
        (work / f"{TEST_FILE}.py").write_text(f"from benchmarks.{suite} import *\n")

    def has_golden(self, name):
        return golden_path(self.goldens, f"test_record[{name}]").exists()

    def run(self, title, jobs, *, source=None, libraries=(), environment=None):
        """`jobs` has a list for each test of the suite. Starts nothing if all are empty."""
        if not any(jobs.values()):
            return
        plan = {"jobs": jobs, "goldens": str(self.goldens), "labels": str(self._labels), "out": str(self.out)}
        (self._work / "plan.json").write_text(json.dumps(plan))
        paths = [(source or ROOT / "src").resolve(), ROOT, *libraries]
        variables = {
            "BENCHMARK_PLAN": str(self._work / "plan.json"),
            "PYTHONPATH": os.pathsep.join(map(str, paths)),
            "OMP_NUM_THREADS": "1",
            "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
            # The libraries are installed uncompiled, and compiling them is most of a session's start.
            "PYTHONPYCACHEPREFIX": str(self._bytecode),
            "PYTHONDONTWRITEBYTECODE": "",
        }
        command = [sys.executable, "-m", "pytest", "-q", "--tb=short", "--disable-warnings"]
        command += ["-p", "pytest_msprobe.plugin", "-p", "no:cacheprovider"]
        command += ["--msprobe-golden-missing", f"--msprobe-dir={self.goldens}"]
        start = time.perf_counter()
        done = subprocess.run(
            command,
            cwd=self._work,
            env=os.environ | variables | (environment or {}),
            capture_output=True,
            text=True,
        )
        print(f"{title}: {time.perf_counter() - start:.0f} s", file=sys.stderr)
        if done.returncode:
            sys.exit(done.stdout + done.stderr)

    def cases(self):
        return [json.loads(line) for line in self.out.read_text().splitlines()]


# Inside a session


def read_plan():
    return json.loads(Path(os.environ["BENCHMARK_PLAN"]).read_text())


def golden_path(folder, label):
    from pytest_msprobe.store import location

    return Path(folder) / TEST_FILE / (location.file_stem(label) + location.SUFFIX)


def record(msprobe, program):
    program.prepare()
    with msprobe.golden(program.model):
        program.run()


def check(msprobe, request, program, golden, case):
    """Checks a run against the golden of `test_record[golden]`, and writes the case with its verdict."""
    from pytest_msprobe import NumericalMismatch

    plan = read_plan()
    own = golden_path(plan["goldens"], f"{request.node.name}::={case['id']}")
    shutil.copyfile(golden_path(plan["goldens"], f"test_record[{golden}]"), own)
    program.prepare()
    start = time.process_time()
    try:
        with msprobe.golden(program.model, name=case["id"]) as watched:
            program.run()
    except NumericalMismatch as mismatch:
        culprit = mismatch.report.culprit
        blamed = {key: getattr(culprit, key) for key in ("module", "op", "phase", "cause", "location")}
        outcome = {"verdict": "failed", "culprit": blamed, "text": str(mismatch)}
    except Exception:  # the same run raised nothing when it was not watched
        outcome = {"verdict": "error", "text": traceback.format_exc()}
    else:
        if watched.report.recorded:
            raise RuntimeError(f"The check did not find its golden at {own}.")
        outcome = {"verdict": "passed", "text": "\n".join(watched.report.notes)}
    finally:
        own.unlink()
    case = case | outcome | {"seconds": round(time.process_time() - start, 2)}
    with Path(plan["out"]).open("a") as file:
        file.write(json.dumps(case | {"miss": miss(case)}) + "\n")


# The table


def has_module_to_name(case):
    """A failure that a change of known place has earned."""
    return case["verdict"] == "failed" and case["label"] != "same bits" and bool(case["modules"])


def miss(case):
    """What the plugin got wrong in a case, or None."""
    if case["verdict"] == "error":
        return "internal error"
    if case["verdict"] == "passed":
        return "wrong pass" if case["label"] == "moved" else None
    if case["label"] == "same bits":
        return "false alarm"
    if has_module_to_name(case) and case["culprit"]["module"] not in case["modules"]:
        return "wrong module"
    return "harmless failed" if case["harmless"] and case["label"] == "between" else None


def row(cases):
    def count(key, value, among=cases):
        return sum(case[key] == value for case in among)

    blamed = [case for case in cases if has_module_to_name(case)]
    harmless = [case for case in cases if case["harmless"] and case["label"] == "between"]
    return {
        "Cases": len(cases),
        "Wrong passes": f"{count('miss', 'wrong pass')} of {count('label', 'moved')}",
        "False alarms": f"{count('miss', 'false alarm')} of {count('label', 'same bits')}",
        "Between": count("label", "between"),
        "Harmless, failed": f"{count('verdict', 'failed', harmless)} of {len(harmless)}",
        "Right module": f"{len(blamed) - count('miss', 'wrong module')} of {len(blamed)}",
        "Internal errors": count("miss", "internal error"),
    }


def meets_targets(cases):
    misses = [case["miss"] for case in cases]
    blamed = sum(map(has_module_to_name, cases))
    if {"wrong pass", "false alarm", "internal error"} & set(misses):
        return False
    return blamed - misses.count("wrong module") >= RIGHT_MODULES * blamed


def describe(case):
    lines = [f"=== {case['id']}: {case['miss']} ({case['label']})"]
    if "result" in case:
        lines.append(f"{case['result']} is off by {case['distance']:.1e}; the limit is {case['limit']:.1e}")
    if case["modules"]:
        lines += [f"{case['kind']} in {', '.join(map(repr, case['modules'][:6]))}", case["diff"]]
    return "\n".join([*lines, case["text"], ""])


def conclude(sessions, columns, options):
    """Prints the table, with a row for each combination of `columns`, and exits with 1 below the targets."""
    cases = sessions.cases()
    if not cases:
        sys.exit(f"No case of the {options.half} half was chosen, or all their edits raise.")
    for case in cases:
        if options.verbose and case["miss"]:
            print(describe(case))
    groups = defaultdict(list)
    for case in cases:
        groups[tuple(case[column] for column in columns)].append(case)
    padding = [""] * (len(columns) - 1)
    pretrained = [case for case in cases if case["pretrained"]]
    rows = [*sorted(groups.items()), (["Pretrained", *padding], pretrained), (["All", *padding], cases)]
    header = [*map(str.capitalize, columns), *row(cases)]
    print(f"| {' | '.join(header)} |\n{'|---' * len(header)}|")
    for names, members in rows:
        print(f"| {' | '.join(map(str, [*names, *row(members).values()]))} |")
    print(f"\nEach case is a line of {sessions.out}.")
    sys.exit(not meets_targets(cases))
