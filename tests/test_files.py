"""Decoding text, writing atomically and validating numbers."""

import io

import pytest

from pytest_msprobe import files
from pytest_msprobe.config import read_project
from pytest_msprobe.errors import MsprobeError
from pytest_msprobe.tools.explain import log


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32", "gbk"])
@pytest.mark.parametrize("text", ["", "lr: 1\n", "# 误差\nlr: 1\n", "层.Linear: fc1.Linear\r\n"])
def test_short_files_are_decoded(text, encoding):
    assert files.decode_text(text.encode(encoding), "the file") == text


def test_other_encodings_are_refused():
    with pytest.raises(MsprobeError, match=r"Cannot read the file: .* Save it as UTF-8"):
        files.decode_text("# café\n".encode("cp1252"), "the file")


def test_stray_bytes_spoil_no_other_text_of_a_log():
    raw = b"step 1 \xff\x81\n" + "段错误 (核心已转储)\n".encode()
    lines = log.read(io.BufferedReader(io.BytesIO(raw)), "the log")
    assert "段错误" in [text for _, text, _ in lines][-1]


def test_a_failed_write_leaves_the_older_file(tmp_path):
    path = tmp_path / "new" / "file"
    with files.atomic_write(path) as partial:
        partial.write_text("old")
    with pytest.raises(OSError, match="full"), files.atomic_write(path) as partial:
        partial.write_text("half")
        raise OSError("full")
    assert [(file, file.read_text()) for file in path.parent.iterdir()] == [(path, "old")]


@pytest.mark.parametrize("key", ["seed", "rank_timeout"])
@pytest.mark.parametrize("value", ["true", "nan", "inf", "-1", '"3"', "99999999999999999999999"])
def test_numbers_in_the_project_file_are_validated(tmp_path, key, value):
    path = tmp_path / "pyproject.toml"
    path.write_text(f"[tool.pytest-msprobe]\n{key} = {value}\n")
    with pytest.raises(MsprobeError, match=f"{key} takes a"):
        read_project(path)
