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


def act(title, arguments, *, faulty=False, passes=True):
    arguments = ["-q", "--tb=short", "-rN", *arguments]
    arguments += ["-p", "fixtures.faults"] if faulty else []
    print(f"\n### {title}\n$ {f'PLANT={FAULT} ' * faulty}pytest {shlex.join(arguments)}", flush=True)
    quiet = {"TRANSFORMERS_VERBOSITY": "error", "HF_HUB_DISABLE_PROGRESS_BARS": "1"}
    environment = os.environ | quiet | {"PLANT": FAULT * faulty}
    code = subprocess.run([sys.executable, "-m", "pytest", *arguments], cwd=ROOT, env=environment).returncode
    if code != (0 if passes else 1):
        sys.exit(f"pytest should have {'passed' if passes else 'failed'} here, but it exited with {code}.")


def main():
    act("Record a golden (the first run downloads the model, 350 MB)", [*CHECK, "--msprobe-golden"])
    [golden] = (ROOT / WORK).rglob("*.msprobe")
    print(f"The golden takes {golden.stat().st_size / 1000:.0f} kB.")
    act("Check against it", CHECK)
    act(
        "Check with a tanh kernel that leaves its last 16 outputs unwritten", CHECK, faulty=True, passes=False
    )
    [repro] = (ROOT / WORK).glob("repros/*/test_*_small.py")
    print(f"\n### The shrunk repro needs neither the model nor the plugin\n{repro.read_text()}", end="")
    folder = [str(repro.parent.relative_to(ROOT))]
    act("It fails with the faulty kernel", folder, faulty=True, passes=False)
    act("And passes with the sound one", folder)


if __name__ == "__main__":
    main()
