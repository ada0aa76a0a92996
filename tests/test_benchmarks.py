"""The benchmarks take too long to run here, but a change must not leave one unable to start."""

import os
import subprocess
import sys

from tests.support.project import ROOT


def test_every_script_loads():
    folder = ROOT / "benchmarks"
    scripts = sorted(file.stem for file in folder.glob("*.py") if not file.stem.endswith("suite"))
    assert "baseline" in scripts
    result = subprocess.run(
        [sys.executable, "-c", f"import {', '.join(scripts)}"],
        cwd=folder,
        env=os.environ | {"PYTHONPATH": str(ROOT)},
        capture_output=True,
        text=True,
        check=False,
    )
    assert result.returncode == 0, result.stderr
