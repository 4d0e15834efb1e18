"""How ids and arguments are spelt at the prompt. Nothing that is typed is ever evaluated."""

import ast
import contextlib
import json
import re
import shlex
from collections.abc import Hashable, Iterable, Mapping
from datetime import datetime
from typing import Any

from supervisors.lowlevel import safe_repr
from tasc.errors import InvalidSetting, TascError
from tasc.schedules.own import Own, read_changes
from tasc.settings import options

MAX_ID = 4000

_LITERAL = re.compile(r"""-?\d+(\.\d+)?(e[-+]?\d+)?|[(\['"].*|b['"].*|True|False|None""")
_RUNS_OPTION = r"(?:--failed|-n\s*([1-9]\d{0,5}))"
_LEADING_OPTION = re.compile(rf"{_RUNS_OPTION}(?=\s|$)")
_TRAILING_OPTION = re.compile(rf"\s{_RUNS_OPTION}$")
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


def split_path(schedulers: Iterable[str], path: str) -> tuple[str, str]:
    """The scheduler, whose name may have slashes too, and the id as it is written."""
    path = path.removeprefix("schedulers/")
    names = (name for name in schedulers if f"{path}/".startswith(f"{name}/"))
    name = max(names, key=len, default=path.partition("/")[0])
    return name, path[len(name) + 1 :]


def read_json(text: str) -> Any:
    try:
        return json.loads(unquoted(text) if text.startswith("'") else text)
    except (ValueError, RecursionError) as error:
        raise TascError(f'the args are not JSON ({error}); write them as in [1, "a"]') from None


def read_runs(text: str) -> tuple[str, bool, int]:
    """The path of `[PATH] [--failed] [-n COUNT]`, whether only failures count, and how many."""
    failed, limit = False, 20
    while option := _LEADING_OPTION.match(text) or _TRAILING_OPTION.search(text):
        failed, limit = failed or option[1] is None, int(option[1] or limit)
        text = (text[: option.start()] + text[option.end() :]).strip()
    return text, failed, limit


def read_rerun(text: str) -> tuple[str, float]:
    """The path of `PATH TIME`, and the wall time."""
    path, _, time = text.rpartition(" ")
    if not path:
        raise TascError("write it as: rerun PATH TIME")
    return path.strip(), _read_time("TIME", time).timestamp()


def read_rescheduling(text: str) -> tuple[str, Own]:
    """The path of `PATH [JSON-SCHEDULE]`, and the changes."""
    path, brace, rest = text.rpartition(" {")
    return (path.strip(), read_schedule(read_json(brace + rest))) if brace else (text.strip(), {})


def read_schedule(values: Mapping[str, object]) -> Own:
    """Changes to a task's schedule, with times as text."""
    times = {name: _read_time(name, values[name]) for name in ("start", "end") if values.get(name)}
    return read_changes({**values, **times})


def read_scheduling(text: str) -> tuple[str, Hashable, Any]:
    """The scheduler, id and args of `SCHEDULER ID [JSON-ARGS]`."""
    name, rest = split_word(text)
    id_text, args_text = split_word(rest)
    if not id_text:
        raise TascError("it needs an id; write schedule SCHEDULER ID [JSON-ARGS]")
    return unquoted(name), read_id(id_text), read_json(args_text) if args_text else ()


def _read_time(name: str, text: object) -> datetime:
    moment = options.read_one(name, str(text), options.iso_time)
    if moment.tzinfo is None:
        raise InvalidSetting(name, text, "add its offset, as in 2025-03-30T06:00+02:00 or …Z")
    return moment


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def _frozen(value: Any) -> Any:
    return tuple(map(_frozen, value)) if isinstance(value, list | tuple) else value
