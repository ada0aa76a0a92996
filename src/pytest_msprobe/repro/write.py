"""Write a repro: pytest files and their tensors. They stand alone, and do not import this package."""

from __future__ import annotations

import dataclasses
import os
import re
import runpy
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import cast

import numpy as np
import safetensors.numpy

from pytest_msprobe.repro.case import Case, NoRepro
from pytest_msprobe.repro.expect import Expectation
from pytest_msprobe.store.output import SIGNATURE, repro_tag
from pytest_msprobe.trace.records import Array, Op

# What the comment at the top of a test file says, by variant.
_PURPOSES = {
    "": "This test fails while the fault is there, and passes once it is gone.",
    "small": "The smallest and plainest case that was found to fail.",
    "nearby": "A property test over nearby shapes, strides and values.",
}


def _data_file(variant: str) -> str:
    return f"{variant or 'tensors'}.safetensors"


def _load_line(variant: str) -> str:
    return f"data = load_file(Path(__file__).with_name({_data_file(variant)!r}))"


def _save_tensors(folder: Path, variant: str, data: dict[str, Array]) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    tensors = {name: np.asarray(array, order="C") for name, array in data.items()}
    (folder / _data_file(variant)).write_bytes(safetensors.numpy.save(tensors))


def write_repro(folder: Path, op: Op, case: Case, expectation: Expectation, variant: str = "") -> Path:
    """Write a test that makes the call and asserts on its result. Return the test's file."""
    checks, expected = expectation
    _save_tensors(folder, variant, case.data | expected)
    helper = ["def numbers(tensor):", f"    return {case.to_numpy}", "", ""]
    body = [_load_line(variant), *case.body, f"got = numbers({case.result})", *checks]
    return _write_test_file(
        folder, op, case, body, variant=variant, imports=["import numpy as np"], helper=helper
    )


def write_call(folder: Path, op: Op, case: Case) -> Path:
    """Write a test that only makes the call, and so fails by the op's own exception. Return its file."""
    _save_tensors(folder, "", case.data)
    body = [_load_line(""), *case.body, f"repr({case.result})  # a device raises only when it is waited for"]
    return _write_test_file(folder, op, case, body)


def write_search(folder: Path, op: Op, case: Case, data_of: str) -> None:
    """Write a test that fuzzes the op, starting from the tensors already saved for variant ``data_of``."""
    if case.search is not None:
        body = [
            "if not request.config.pluginmanager.hasplugin('msprobe'):",
            "    pytest.skip('the search needs pytest-msprobe')",
            "msprobe = request.getfixturevalue('msprobe')",
            _load_line(data_of),
            *case.search,
        ]
        _write_test_file(
            folder, op, case, body, variant="nearby", imports=["import pytest"], fixture="request"
        )


def write_crash_search(folder: Path, op: Op, case: Case, examples: int) -> None:
    """Write a test that repeats a search which met a crash. Making the call directly would end pytest."""
    if case.search is None:
        raise NoRepro("it has no reference that a repro can import")
    search = [
        f"{line.removesuffix(')')}, examples={examples})" if "msprobe.fuzz(" in line else line
        for line in case.search
    ]
    _save_tensors(folder, "", case.data)
    write_search(folder, op, dataclasses.replace(case, search=search), "")


def _write_test_file(
    folder: Path,
    op: Op,
    case: Case,
    body: Iterable[str],
    *,
    variant: str = "",
    imports: Iterable[str] = (),
    helper: Iterable[str] = (),
    fixture: str = "",
) -> Path:
    """Write a file with one test function, and return its path. ``helper`` goes before the function."""
    where = f" in {op.scope.module}" if op.scope.module else ""
    path_lines = []
    if case.search_path is not None:
        relative = Path(os.path.relpath(case.search_path, folder)).as_posix()
        path_lines = [f"sys.path.insert(0, str((Path(__file__).parent / {relative!r}).resolve()))"]
    suffix = f"_{variant}" if variant else ""
    lines = [
        _op_comment(f"{op.op} ({op.phase}){where}, called at {op.location}."),
        f"{SIGNATURE} {_PURPOSES.get(variant, _PURPOSES[''])}",
        *(["import sys"] if path_lines else []),
        "from pathlib import Path",
        "",
        *imports,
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
    """Run a repro's file, and return its one test function."""
    [test] = (value for name, value in runpy.run_path(str(file)).items() if name.startswith("test_"))
    return cast(Callable[[], None], test)


def try_repro(file: Path) -> bool:
    """Run a repro that was just written, and return whether its assertion fails."""
    test = load_test(file)
    try:
        test()
    except AssertionError:
        return True
    return False


def _test_name(op: Op) -> str:
    return f"test_{re.sub('[^A-Za-z0-9]+', '_', op.op).strip('_')[:40]}_{op.phase}"


def _op_comment(text: str) -> str:
    """Make a comment of the text, such that it can neither end the line nor declare the file's encoding."""
    return "# Op " + "".join(c if c.isprintable() else " " for c in text).replace("coding", "coding ")
