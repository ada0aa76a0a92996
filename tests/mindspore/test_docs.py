"""The examples in the docs that use MindSpore alone."""

import pytest

from tests.support.manual import Reader, runnable_examples


@pytest.mark.parametrize("example", runnable_examples("mindspore"))
def test_example(project, monkeypatch, capsys, example):
    Reader(project, monkeypatch, capsys).follow(example)
