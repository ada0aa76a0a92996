"""Arguments written as source code."""

import enum

import numpy as np
import pytest

from pytest_msprobe.repro.case import NoRepro
from pytest_msprobe.repro.literals import value_to_source


class Mode(enum.IntEnum):
    MEAN = 1


class Label(str):
    def __repr__(self):
        return "other_code()"


def no_framework(value, slot):
    return None


@pytest.mark.parametrize(
    ("value", "source"),
    [
        ([1, (2.5,), (), (None, True)], "[1, (2.5,), (), (None, True)]"),
        ({"a": 1, 2: "b"}, "{'a': 1, 2: 'b'}"),
        ((slice(1, None), ..., range(3)), "(slice(1, None, None), Ellipsis, range(0, 3, 1))"),
        (complex(1, -np.inf), "complex(1.0, float('-inf'))"),
        ([np.float32("nan"), np.int8(3), np.True_], "[float('nan'), 3, True]"),
        ([Mode.MEAN, Label("sum")], "[1, 'sum']"),
    ],
)
def test_plain_values(value, source):
    assert value_to_source(value, "0", {}, no_framework) == source


def test_a_tensor_is_written_as_its_variable():
    assert value_to_source([None, {"a": None}], "0", {"0.1.a": "x"}, no_framework) == "[None, {'a': x}]"


def test_the_framework_sees_keys_as_well_as_values():
    def hide_text(value, slot):
        return "TEXT" if isinstance(value, str) else None

    assert value_to_source({"a": ["b", 1]}, "0", {}, hide_text) == "{TEXT: [TEXT, 1]}"


def test_an_unknown_type_is_refused():
    with pytest.raises(NoRepro, match=r"argument 0\.1 is a set"):
        value_to_source([1, {2}], "0", {}, no_framework)
