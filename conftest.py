"""Also puts the checkout on the import path, so that every run finds `fixtures`."""

import pytest

pytest_plugins = ["pytester"]
pytest.register_assert_rewrite("tests.support.project", "tests.support.manual")
