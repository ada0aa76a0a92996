"""The examples in the docs that use torch and MindSpore together."""

import pytest

from tests.support.manual import Reader, runnable_examples


@pytest.mark.parametrize("example", runnable_examples("torch", "mindspore"))
def test_example(project, monkeypatch, capsys, example):
    Reader(project, monkeypatch, capsys).follow(example)
