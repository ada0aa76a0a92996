"""Record a golden of distilgpt2, pass, meet a faulty kernel, and run the repro that names it."""

import os
import shlex
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
WORK = Path(".msprobe/demo")
CHECK = ["examples/test_distilgpt2.py", f"--msprobe-dir={WORK}", f"--msprobe-out={WORK}"]
FAULT = "tail_unwritten"


def run_pytest(title, arguments, *, faulty=False, passes=True):
    """Print a pytest command and run it, with the fault planted or not. Exit if its outcome is unexpected."""
    arguments = ["-q", "--tb=short", "-rN", *arguments]
    quiet = {"TRANSFORMERS_VERBOSITY": "error", "HF_HUB_DISABLE_PROGRESS_BARS": "1"}
    environment = os.environ | quiet | {"PLANT": ""}
    command = "pytest"
    if faulty:
        arguments += ["-p", "fixtures.faults"]
        environment["PLANT"] = FAULT
        command = f"PLANT={FAULT} pytest"
    print(f"\n### {title}\n$ {command} {shlex.join(arguments)}", flush=True)
    code = subprocess.run([sys.executable, "-m", "pytest", *arguments], cwd=ROOT, env=environment).returncode
    if code != (0 if passes else 1):
        sys.exit(f"pytest should have {'passed' if passes else 'failed'} here, but it exited with {code}.")


def main():
    run_pytest("Record a golden (the first run downloads the model, 350 MB)", [*CHECK, "--msprobe-golden"])
    [golden] = (ROOT / WORK).rglob("*.msprobe")
    print(f"The golden takes {golden.stat().st_size / 1000:.0f} kB.")
    run_pytest("Check against it", CHECK)
    run_pytest(
        "Check with a tanh kernel that leaves its last 16 outputs unwritten", CHECK, faulty=True, passes=False
    )
    [repro] = (ROOT / WORK).glob("repros/*/test_*_small.py")
    print(f"\n### The shrunk repro needs neither the model nor the plugin\n{repro.read_text()}", end="")
    folder = [str(repro.parent.relative_to(ROOT))]
    run_pytest("It fails with the faulty kernel", folder, faulty=True, passes=False)
    run_pytest("And passes with the sound one", folder)


if __name__ == "__main__":
    main()
