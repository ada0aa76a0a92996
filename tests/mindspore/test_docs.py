"""The examples in the MindSpore guide run as they are written."""

import pytest

from tests.support.manual import python_examples, run_example


@pytest.mark.parametrize("code", python_examples("mindspore"))
def test_python_example(project, code):
    run_example(project, code)
