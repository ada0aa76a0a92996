"""Write a repro: a pytest file and its tensors. It stands alone, and does not import this package."""

from __future__ import annotations

import math
import os
import re
import runpy
import shutil
from pathlib import Path

import numpy as np
import safetensors.numpy

from pytest_msprobe.repro.case import Case, NoRepro
from pytest_msprobe.trace import fingerprint
from pytest_msprobe.trace.dtypes import FLOATS
from pytest_msprobe.trace.records import Array
from pytest_msprobe.verdict.result import Finding

DATA = "tensors.safetensors"


def write_repro(folder: Path, finding: Finding, case: Case, golden: Array | None) -> Path:
    """``golden`` holds the failed output's recorded elements, if they were kept. Returns the test file."""
    checks, expected = _checks(finding, case, golden)
    op = finding.op
    where = f" in {op.scope.module}" if op.scope.module else ""
    path_lines = []
    if case.search_path is not None:
        relative = Path(os.path.relpath(case.search_path, folder)).as_posix()
        path_lines = [f"sys.path.insert(0, str((Path(__file__).parent / {relative!r}).resolve()))"]
    lines = [
        _comment(f"{op.op} ({op.phase}){where}, called at {op.location}."),
        "# Written by pytest-msprobe. This test fails while the fault is there, and passes once it is gone.",
        *(["import sys"] if path_lines else []),
        "from pathlib import Path",
        "",
        "import numpy as np",
        *case.imports,
        *path_lines,
        "",
        "",
        "def numbers(tensor):",
        f"    return {case.to_numpy}",
        "",
        "",
        f"def {_test_name(finding)}():",
        f"    data = load_file(Path(__file__).with_name({DATA!r}))",
        *(f"    {line}" for line in (*case.body, f"got = numbers({case.result})", *checks)),
    ]
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    tensors = {name: np.asarray(array, order="C") for name, array in (case.data | expected).items()}
    (folder / DATA).write_bytes(safetensors.numpy.save(tensors))
    # Each file has its own name, so that pytest can run several repros together.
    file = folder / f"{_test_name(finding)}_{folder.name.rpartition('.')[2]}.py"
    file.write_text("\n".join(lines) + "\n", encoding="utf-8")
    return file


def try_repro(file: Path) -> bool:
    """Run a repro that was just written. True if its assertion fails."""
    [test] = (value for name, value in runpy.run_path(str(file)).items() if name.startswith("test_"))
    try:
        test()
    except AssertionError:
        return True
    return False


def _test_name(finding: Finding) -> str:
    return f"test_{re.sub('[^A-Za-z0-9]+', '_', finding.op.op).strip('_')[:40]}_{finding.op.phase}"


def _comment(text: str) -> str:
    return "# Op " + "".join(c if c.isprintable() else " " for c in text).replace("coding", "coding ")


def _checks(finding: Finding, case: Case, golden: Array | None) -> tuple[list[str], dict[str, Array]]:
    evidence, value = finding.evidence, finding.golden
    if case.before is not None:
        return ["np.testing.assert_array_equal(got, numbers(data['want']), 'an argument was overwritten')"], {
            "want": case.before
        }
    if value and finding.value and value.describe() != finding.value.describe():
        form = f"str({case.result}.dtype).rpartition('.')[2], tuple({case.result}.shape)"
        return [f"assert ({form}) == ({value.dtype!r}, {value.shape})"], {}
    if evidence is None or value is None or value.summary is None:
        raise NoRepro("the golden holds no values to test it against")
    if evidence.reference is not None and math.isfinite(evidence.own_limit):
        want, limit, source = evidence.reference, evidence.own_limit, "the same call in float64"
    elif golden is not None:
        want, limit, source = golden.astype(np.float64), evidence.ruling.limit, "from the golden"
    else:
        return _fingerprint_checks(finding)
    lines = [f"want = numbers(data['want'])  # {source}"]
    if value.dtype == "float16":
        want = np.where(np.abs(want) >= 65520, np.copysign(np.inf, want), want)
    if value.dtype not in FLOATS:
        return [*lines, "np.testing.assert_array_equal(got, want)"], {"want": want}
    if share := evidence.element_limit:
        atol = share * value.summary.norm / math.sqrt(want.size)
        return [*lines, f"np.testing.assert_allclose(got, want, rtol={share:.3g}, atol={atol:.3g})"], {
            "want": want
        }
    limit = limit or 4 * FLOATS[value.dtype].eps
    if value.summary.masked or not np.isfinite(want).all():
        lines += [
            f"plain = np.isfinite(want) & (want > {fingerprint.MASK_BELOW:g})  # masks would drown the rest",
            f"np.testing.assert_allclose(got[~plain], want[~plain], rtol={limit:.3g})",
            "got, want = got[plain], want[plain]",
        ]
    plain = want[np.isfinite(want) & (want > fingerprint.MASK_BELOW)]
    size = "np.linalg.norm(want)" if plain.any() else f"{max(value.summary.norm, 1e-30):.3g}"
    return [
        *lines,
        f"error = np.linalg.norm(got - want) / {size}",
        f"assert error <= {limit:.3g}, f'relative L2 error {{error:.3g}}'",
    ], {"want": want}


def _fingerprint_checks(finding: Finding) -> tuple[list[str], dict[str, Array]]:
    """For a fault that float64 shares: the golden's fingerprint is all that knows the right answer."""
    assert finding.golden and finding.golden.summary and finding.evidence
    value, summary = finding.golden, finding.golden.summary
    if summary.sketch is None:
        raise NoRepro("a checksum golden holds no values to test it against")
    width, size = fingerprint.WIDTH, value.size * (2 if value.dtype.startswith("complex") else 1)
    rows = -(-size // width)
    weights = np.concatenate(
        [fingerprint.row_weights(b) for b in range(-(-rows // fingerprint.BLOCK))], axis=1
    )
    scale = fingerprint.VARIANCE * math.sqrt(summary.sketch.size) * (summary.norm or 1e-30)
    limit = finding.evidence.ruling.limit or 16 * FLOATS.get(value.dtype, (1e-15,))[0]
    plain, nonfinite = "np.isfinite(got)", sum(summary.nonfinite[:3]) if summary.nonfinite else 0
    if value.dtype in FLOATS:
        plain += f" & (got > {fingerprint.MASK_BELOW:g}) & (got < {fingerprint.MASK_ABOVE:g})"
    return [
        "# The golden keeps a random projection of the right answer, so project this one in the same way.",
        f"assert np.count_nonzero(~np.isfinite(got)) == {nonfinite}",
        f"rows = np.pad(np.where({plain}, got, 0), (0, {-size % width})).reshape(-1, {width})",
        "sketch = np.einsum('rk,krj->kj', rows @ data['columns'].numpy(), data['rows'].numpy()).ravel()",
        f"error = np.linalg.norm(sketch - data['want'].numpy()) / {scale:.6g}",
        f"assert error <= {limit:.3g}, f'relative L2 error {{error:.3g}}'",
    ], {
        "want": summary.sketch.astype(np.float64),
        "columns": fingerprint.column_weights("float64"),
        "rows": weights[:, :rows],
    }
