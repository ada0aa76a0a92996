"""Write a repro: pytest files and their tensors. They stand alone, and do not import this package."""

from __future__ import annotations

import os
import re
import runpy
from collections.abc import Callable, Iterable
from dataclasses import replace
from pathlib import Path
from typing import cast

import numpy as np
import safetensors.numpy

from pytest_msprobe.repro.case import Case, NoRepro
from pytest_msprobe.repro.expect import Expectation
from pytest_msprobe.store.output import SIGNATURE, repro_tag
from pytest_msprobe.trace.records import Array, Op

_PURPOSES = {
    "": "This test fails while the fault is there, and passes once it is gone.",
    "small": "The smallest and plainest case that was found to fail.",
    "nearby": "A property test over nearby shapes, strides and values.",
}


def _data_file(variant: str) -> str:
    return f"{variant or 'tensors'}.safetensors"


def _load(variant: str) -> str:
    return f"data = load_file(Path(__file__).with_name({_data_file(variant)!r}))"


def _save(folder: Path, variant: str, data: dict[str, Array]) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    tensors = {name: np.asarray(array, order="C") for name, array in data.items()}
    (folder / _data_file(variant)).write_bytes(safetensors.numpy.save(tensors))


def write_repro(folder: Path, op: Op, case: Case, expectation: Expectation, variant: str = "") -> Path:
    """Returns the test file."""
    checks, expected = expectation
    _save(folder, variant, case.data | expected)
    helper = ["def numbers(tensor):", f"    return {case.to_numpy}", "", ""]
    body = [_load(variant), *case.body, f"got = numbers({case.result})", *checks]
    return _write(folder, op, case, variant, "import numpy as np", helper, "", body)


def write_call(folder: Path, op: Op, case: Case) -> Path:
    """A test that fails by the op's own exception."""
    _save(folder, "", case.data)
    body = [_load(""), *case.body, f"repr({case.result})  # a device raises only when it is waited for"]
    return _write(folder, op, case, "", "", [], "", body)


def write_search(folder: Path, op: Op, case: Case, data_of: str) -> None:
    """It starts from a case that has been written as the variant ``data_of``."""
    if case.search is not None:
        body = [
            "if not request.config.pluginmanager.hasplugin('msprobe'):",
            "    pytest.skip('the search needs pytest-msprobe')",
            "msprobe = request.getfixturevalue('msprobe')",
            _load(data_of),
            *case.search,
        ]
        _write(folder, op, case, "nearby", "import pytest", [], "request", body)


def write_crash_search(folder: Path, op: Op, case: Case, examples: int) -> None:
    """Repeat a search that met a crash. A test that made the call itself would end pytest."""
    if case.search is None:
        raise NoRepro("its reference cannot be imported")
    search = [
        f"{line.removesuffix(')')}, examples={examples})" if "msprobe.fuzz(" in line else line
        for line in case.search
    ]
    _save(folder, "", case.data)
    write_search(folder, op, replace(case, search=search), "")


def _write(
    folder: Path,
    op: Op,
    case: Case,
    variant: str,
    needs: str,
    helper: list[str],
    fixture: str,
    body: Iterable[str],
) -> Path:
    where = f" in {op.scope.module}" if op.scope.module else ""
    path_lines = []
    if case.search_path is not None:
        relative = Path(os.path.relpath(case.search_path, folder)).as_posix()
        path_lines = [f"sys.path.insert(0, str((Path(__file__).parent / {relative!r}).resolve()))"]
    suffix = f"_{variant}" if variant else ""
    lines = [
        _comment(f"{op.op} ({op.phase}){where}, called at {op.location}."),
        f"{SIGNATURE} {_PURPOSES.get(variant, _PURPOSES[''])}",
        *(["import sys"] if path_lines else []),
        "from pathlib import Path",
        "",
        *filter(None, [needs]),
        *case.imports,
        *path_lines,
        "",
        "",
        *helper,
        f"def {_test_name(op)}{suffix}({fixture}):",
        *(f"    {line}" for line in body),
    ]
    file = folder / f"{_test_name(op)}_{repro_tag(folder)}{suffix}.py"
    file.write_text("\n".join(lines) + "\n", encoding="utf-8")
    return file


def load_test(file: Path) -> Callable[[], None]:
    [test] = (value for name, value in runpy.run_path(str(file)).items() if name.startswith("test_"))
    return cast(Callable[[], None], test)


def try_repro(file: Path) -> bool:
    """Run a repro that was just written. True if its assertion fails."""
    test = load_test(file)
    try:
        test()
    except AssertionError:
        return True
    return False


def _test_name(op: Op) -> str:
    return f"test_{re.sub('[^A-Za-z0-9]+', '_', op.op).strip('_')[:40]}_{op.phase}"


def _comment(text: str) -> str:
    return "# Op " + "".join(c if c.isprintable() else " " for c in text).replace("coding", "coding ")
