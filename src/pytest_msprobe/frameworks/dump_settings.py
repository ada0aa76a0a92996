"""The settings of MindSpore's own dump. It reads them once, so they may be needed before it is imported."""

from __future__ import annotations

import atexit
import json
import os
import shutil
import tempfile
from pathlib import Path

VARIABLE = "MINDSPORE_DUMP_CONFIG"
KERNELS = "pytest-msprobe-kernels.json"
DUMPED_STEP = 2**30  # no run gets this far, so the dump is off until a check sets its step counter to this
_EXCEPTIONS_ONLY = 4


def arm(purpose: str, exceptions: Path) -> None:
    """For ``kernels``; or for ``exceptions``, which has Ascend save the inputs of a kernel that fails."""
    folder = Path(tempfile.mkdtemp(prefix="pytest-msprobe-"))
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    kernels = purpose == "kernels"
    common = {
        "op_debug_mode": 0 if kernels else _EXCEPTIONS_ONLY,
        "dump_mode": 0,
        "path": str(folder if kernels else exceptions.absolute()),
        "net_name": "net",
        "iteration": str(DUMPED_STEP) if kernels else "all",
        "saved_data": "tensor",
        "input_output": 0 if kernels else 1,
        "kernels": [],
        "support_device": list(range(8)),
    }
    file = folder / (KERNELS if kernels else "exceptions.json")
    file.write_text(
        json.dumps(
            {"common_dump_settings": common, "e2e_dump_settings": {"enable": True, "trans_flag": True}}
        )
    )
    os.environ[VARIABLE] = str(file)
