"""How ids and arguments are spelt at the prompt. Nothing that is typed is ever evaluated."""

import ast
import contextlib
import json
import re
import shlex
from collections.abc import Hashable
from typing import Any

from supervisors.lowlevel import safe_repr
from tasc.errors import TascError

MAX_ID = 4000

_LITERAL = re.compile(r"""-?\d+(\.\d+)?(e[-+]?\d+)?|[(\['"].*|b['"].*|True|False|None""")
_PIECE = re.compile(r""""(?:\\.|[^"\\])*"|'(?:\\.|[^'\\])*'|\\.|.""", re.DOTALL)


def spell(id: Hashable) -> str:
    """An id as it is shown and typed. Text is quoted only where it could be misread."""
    if isinstance(id, str) and id.isprintable() and id and id == id.strip() and read_id(id) == id:
        return id
    return safe_repr(id, MAX_ID)


def read_id(text: str) -> Hashable:
    """A number, a quoted text or a tuple if it is written as one, and else the text itself."""
    if len(text) <= MAX_ID and _LITERAL.fullmatch(text):
        with contextlib.suppress(Exception):  # It is text after all, however it failed.
            value: Hashable = _frozen(ast.literal_eval(text))
            hash(value)
            return value
    return text


def unquoted(text: str) -> str:
    """The text as a shell would read it, if it is one word there."""
    with contextlib.suppress(ValueError):
        if len(text) <= MAX_ID and len(words := shlex.split(text)) == 1:
            return words[0]
    return text


def split_word(text: str) -> tuple[str, str]:
    """The first word and the rest. A space within quotes or brackets does not end a word."""
    text, depth = text.strip(), 0
    for piece in _PIECE.finditer(text, 0, MAX_ID):
        depth += (piece[0] in ("(", "[")) - (piece[0] in (")", "]"))
        if piece[0].isspace() and depth <= 0:
            return text[: piece.start()], text[piece.end() :].lstrip()
    return text, ""


def read_json(text: str) -> Any:
    try:
        return json.loads(unquoted(text) if text.startswith("'") else text)
    except (ValueError, RecursionError) as error:
        raise TascError(f'the args are not JSON ({error}); write them as in [1, "a"]') from None


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def _frozen(value: Any) -> Any:
    return tuple(map(_frozen, value)) if isinstance(value, list | tuple) else value
