"""Photograph the HTML report of the demo's fault, for the README."""

import os
import shutil
import subprocess
import sys

from demo import CHECK, FAULT, ROOT, WORK
from playwright.sync_api import sync_playwright

pytest = [sys.executable, "-m", "pytest", "-q", "--tb=no", "-p", "fixtures.faults", *CHECK]
subprocess.run([*pytest, "--msprobe-golden"], cwd=ROOT, check=True)
elsewhere = {"PLANT": FAULT, "ATEN_CPU_CAPABILITY": "avx2", "MKL_CBWR": "COMPATIBLE"}
subprocess.run(pytest, cwd=ROOT, env=os.environ | elsewhere)

with sync_playwright() as playwright:
    browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
    page = browser.new_page(viewport={"width": 1360, "height": 1190})
    page.goto((ROOT / WORK / "report.html").as_uri())
    page.screenshot(path=ROOT / "docs/report.png")
