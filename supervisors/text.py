"""Users' values and exceptions as text that is safe to show. Nothing here raises."""

import re
import traceback

_CONTROLS = re.compile(
    r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028\u2029\u202a-\u202e\u2066-\u2069\ud800-\udfff]"
)


def printable(text: str) -> str:
    """Spell out the characters that a terminal would obey. Tabs and newlines stay."""
    return _CONTROLS.sub(lambda match: ascii(match[0])[1:-1], text)


def one_line(text: str, limit: int = 200) -> str:
    """`text` as one printable line of at most about `limit` characters."""
    short = text if len(text) <= limit else text[: limit - 1] + "…"
    return printable(short).replace("\n", "\\n").replace("\t", "\\t")


def safe_repr(value: object, limit: int = 200) -> str:
    """A `repr` that is short and is one line."""
    try:
        text = repr(value)
    except Exception as error:
        text = f"<{type(value).__name__} whose repr raised {type(error).__name__}>"
    return one_line(text, limit)


def summary(reason: object) -> str:
    """An exit reason in one line: `ValueError: bad price`, or `killed`."""
    if not isinstance(reason, BaseException):
        return one_line(str(reason))
    try:
        text = str(reason)
    except Exception:
        text = "<its str() raised>"
    return one_line(f"{type(reason).__name__}: {text}" if text else type(reason).__name__, 400)


def formattable(error: BaseException) -> BaseException:
    """`error`, or a stand-in with its traceback if the `traceback` module would raise on it.

    That happens with a `__getattr__` that raises `KeyError`, as many API clients' errors have.
    """
    try:
        list(traceback.TracebackException.from_exception(error, limit=0).format())
    except Exception:
        return Exception(summary(error)).with_traceback(error.__traceback__)
    return error


def format_traceback(error: BaseException) -> str:
    """The exception with its traceback, as Python prints it."""
    return "".join(traceback.format_exception(formattable(error)))
