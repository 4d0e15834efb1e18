"""A TOML table that knows where it stands, so that its errors can say so."""

from __future__ import annotations

import contextlib
import io
import json
import re
import tomllib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NoReturn

from supervisors.lowlevel import one_line, printable, safe_repr
from tasc.config import environment, imports
from tasc.errors import ConfigError, InvalidSetting, suggest

MAX_FILE_BYTES = 16 * 2**20
MAX_NESTING = 100
_TOO_DEEP_A_KEY = re.compile(rf"(?m)^[ \t\[]*+(?:[\w-]++\.){{{MAX_NESTING}}}")


class Table:
    def __init__(self, file: Path, path: str, values: object) -> None:
        self.file, self.path = file, path
        self._variables: dict[str, environment.Variable] = {}
        if not isinstance(values, dict):
            self.fail("", values, f"it must be a table; write [{path}] with its keys below")
        self.values: dict[str, Any] = dict(values)

    @classmethod
    def read(cls, file: Path) -> Table:
        try:
            with file.open("rb") as stream:
                content = stream.read(MAX_FILE_BYTES + 1)
            if len(content) <= MAX_FILE_BYTES:
                text = io.TextIOWrapper(io.BytesIO(content), "utf-8-sig").read()
                return cls(file, "", _parse(text))
            problem = "it is over 16 MiB; schedule so many tasks from code"
        except OSError as error:
            problem = f"it cannot be read ({error.strerror}); check the path"
        except UnicodeDecodeError:
            problem = "it is not UTF-8; save it as UTF-8"
        except RecursionError:
            problem = f"a value is nested more than {MAX_NESTING} deep; flatten it"
        except tomllib.TOMLDecodeError as error:
            problem = f"it is not valid TOML: {error}{_quoted_line(text, error)}"
        except ValueError as error:  # Such as a number of thousands of digits.
            problem = f"it cannot be read ({error})"
        raise ConfigError(printable(f"{file}: {problem}"))

    @property
    def folder(self) -> Path:
        return self.file.absolute().parent

    def allow_only(self, keys: Iterable[str]) -> None:
        known = list(keys)
        for key, value in self.values.items():
            if key not in known:
                remedy = suggest(key, known, "keys")
                self.fail(key, value, f"there is no such key; {remedy}")

    def read_settings(self, keys: Iterable[str]) -> dict[str, Any]:
        """Allow only these, and look up those from the environment. Returns a copy of them."""
        self.allow_only(keys)
        for key, value in self.values.items():
            if environment.is_reference(key, value):
                try:
                    variable = environment.look_up(key, value)
                except ValueError as error:
                    self.fail(key, ..., str(error))
                self.values[key] = variable.value
                if variable.is_set:
                    self._variables[key] = variable
        return dict(self.values)

    def take_table(self, key: str) -> Table:
        return Table(self.file, self.path_of(key), self.values.pop(key, {}))

    def take_tables(self, key: str) -> dict[str, Table]:
        """The tables `[key.NAME]`, by name."""
        group = self.take_table(key)
        for name, value in group.values.items():
            if not isinstance(value, dict):
                group.fail(name, value, f"put it in a table with a name, as in [{key}.NAME]")
        return {name: group.take_table(name) for name in list(group.values)}

    def take_list(self, key: str, example: str) -> list[Any]:
        value = self.values.pop(key, [])
        if not isinstance(value, list):
            self.fail(key, value, f"it must be a list, such as {example}")
        return value

    def imported(self, key: str, reference: object) -> Any:
        try:
            return imports.find(reference, self.folder)
        except ValueError as error:
            self.fail(key, reference, str(error), error.__cause__)

    @contextlib.contextmanager
    def placing_errors(self, **as_written: object) -> Iterator[None]:
        """Turn an `InvalidSetting` into a `ConfigError` that shows the value as written."""
        try:
            yield
        except InvalidSetting as error:
            value = (self.values | as_written).get(error.name, error.value)
            self.fail(error.name, value, error.problem)

    def path_of(self, key: str) -> str:
        if key and not re.fullmatch(r"[\w-]+", key):
            key = json.dumps(key, ensure_ascii=False)
        return ".".join(filter(None, (self.path, key)))

    def fail(
        self, key: str, value: object, problem: str, cause: BaseException | None = None
    ) -> NoReturn:
        subject = one_line(self.path_of(key))
        if (variable := self._variables.get(key)) is not None:
            subject += f" = {variable}"
            if variable.may_be_secret and key != "store":  # Whose problems quote no secret.
                problem, cause = "its value does not fit, and may be a secret; check it", None
            elif value is not ...:
                subject += f", which is {safe_repr(value)}"
        elif value is not ...:
            subject += f" = {safe_repr(value)}"
        raise ConfigError(printable(f"{self.file}: {subject}: {problem}")) from cause


def _quoted_line(text: str, error: tomllib.TOMLDecodeError) -> str:
    """As a `repr`, which shows a no-break space or another character that hides in an editor."""
    place = re.search(r"\(at line (\d+), column \d+\)$", str(error))
    if place is None:
        return ""
    line = text.split("\n")[int(place[1]) - 1]
    may_hold_a_password = re.search(r"(?i)://.*@|password", line)
    return "" if may_hold_a_password else f"; the line is {safe_repr(line)}"


def _parse(text: str) -> dict[str, Any]:
    """Raises `RecursionError` if it is nested too deep."""
    if _TOO_DEEP_A_KEY.search(text):  # Over such a key, tomllib takes quadratic time and memory.
        raise RecursionError
    _check_nesting(values := tomllib.loads(text))
    return values


def _check_nesting(value: object, depth: int = 0) -> None:
    if depth > MAX_NESTING:
        raise RecursionError
    if isinstance(value, dict | list):
        for each in value.values() if isinstance(value, dict) else value:
            _check_nesting(each, depth + 1)
