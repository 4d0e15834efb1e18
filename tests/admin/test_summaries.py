"""An error in one line is its type and its first line, however it was kept."""

import json

import pytest

from supervisors.lowlevel import format_traceback
from tasc.errors import RemoteError, error_summary


def raised(error, cause=None):
    try:
        raise error from cause
    except BaseException as caught:
        return caught


@pytest.mark.parametrize(
    ("error", "expected"),
    [
        (ValueError("no such row\nDETAIL: 7\nHINT: look"), "ValueError: no such row"),
        (ValueError("\n  late start\nmore"), "ValueError: late start"),
        (KeyError(), "KeyError"),
        (json.JSONDecodeError("bad", "", 0), "JSONDecodeError: bad: line 1 column 1 (char 0)"),
        (
            OSError("it said\nTraceback (most recent call last):\nKeyError: 1"),
            "OSError: it said",
        ),
        (ExceptionGroup("two", [KeyError(1)]), "ExceptionGroup: two (1 sub-exception)"),
    ],
)
@pytest.mark.parametrize("cause", [None, raised(TypeError("earlier\nand longer"))])
def test_an_exception_and_its_traceback_have_one_summary_on_any_node(error, expected, cause):
    error = raised(error, cause)
    remote = RemoteError.of(error)
    for kept in error, remote, format_traceback(error), remote.traceback:
        assert error_summary(kept) == expected
    assert error_summary(expected) == expected
