"""Goldens and repros that earlier releases stored for MindSpore still work."""

import shutil

from fixtures.mindspore_faults import plant
from tests.support.project import ROOT


def test_stored_samples_still_open(project):
    shutil.copytree(ROOT / "fixtures/formats/mindspore", project.path, dirs_exist_ok=True)
    result = project.run("test_sample.py")
    result.assert_outcomes(passed=2)
    result.stdout.no_fnmatch_line("*the ops changed*")
    with plant("sigmoid"):
        project.run("test_sample.py", "-k", "eager").stdout.fnmatch_lines(["*Mismatch: sigmoid (forward)*"])
    project.reproduces({"repro": "repro"}, plant("sigmoid"))
