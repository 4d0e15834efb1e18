"""Reading a config file, which is checked whole before anything starts.

After `load` and the readers of its tables come their tools: `Table`, settings that are written as
`{ env = "NAME" }`, and finding what `module:name` stands for.
"""

from __future__ import annotations

import contextlib
import dataclasses
import importlib
import io
import json
import os
import re
import sys
import tomllib
import traceback
import typing
from collections.abc import Hashable, Iterable, Iterator, Mapping
from datetime import datetime
from importlib.machinery import PathFinder
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

from supervisors import Child, InvalidSpec
from supervisors.lowlevel import one_line, printable, safe_repr, signature_of, summary
from tasc import options
from tasc.config.declarations import Config, DeclaredPool, DeclaredScheduler, DeclaredSubscriber
from tasc.errors import ConfigError, InvalidSetting, suggest
from tasc.execution.env import set_up
from tasc.jobs.settings import DURABLE_SETTINGS, JOB_DEFAULTS, JobSettings, PoolSettings, pool_spec
from tasc.options import RuntimeSettings, from_environment, read_url
from tasc.schedules import SCHEDULE_KEYS, read_own
from tasc.subscriptions import ALL, Delivery
from tasc.tasks.behaviour import Settings, check_loadable, check_units, periodic, scheduler_spec
from tasc.tasks.joins import MAX_ID
from tasc.values.codec import Codec

MAX_FILE_BYTES = 16 * 2**20
MAX_NESTING = 100
_TOO_DEEP_A_KEY = re.compile(rf"(?m)^[ \t\[]*+(?:[\w-]++\.){{{MAX_NESTING}}}")
_NOT_TO_BE_HIDDEN = sys.stdlib_module_names | {"tasc", "supervisors", "pykka", "structlog"}
_HOW = 'write { env = "NAME" }, or { env = "NAME", default = "…" }'
_SECRET_NAME = re.compile(r"(?i)pass|secret|token|key|credential|auth|dsn|url")
_KINDS = {
    name: {hint, *typing.get_args(hint)}
    for schema in (RuntimeSettings, Settings, PoolSettings, JobSettings, Delivery)
    for name, hint in typing.get_type_hints(schema).items()
}
"""The types that each setting may have."""


def load(path: str | os.PathLike[str], store: Any = ..., is_reload: bool = False) -> Config:
    """Read and check a config file, importing what it names. Raises `ConfigError`.

    `store` stands in for the file's. With `None`, its durable pools become pools in memory.
    """
    top = Table.read(Path(path))
    top.allow_only(["runtime", "schedulers", "subscribers", "pools"])
    runtime = _read_runtime(top.take_table("runtime"), store, is_reload)
    schedulers = {
        name: _read_scheduler(name, table, runtime)
        for name, table in top.take_tables("schedulers").items()
    }
    subscribers = {
        name: _read_subscriber(name, table, schedulers)
        for name, table in top.take_tables("subscribers").items()
    }
    pools = {
        name: _read_pool(name, table, runtime.store is not None, is_kept_in_memory=store is None)
        for name, table in top.take_tables("pools").items()
    }
    return Config(runtime, schedulers, subscribers, pools, Path(path).absolute(), store)


def _keys_of(schema: type[Any]) -> list[str]:
    return [field.name for field in dataclasses.fields(schema)]


def _read_runtime(table: Table, store: Any, is_reload: bool) -> RuntimeSettings:
    if store is not ...:
        table.values.pop("store", None)
    try:
        table.values |= from_environment(has_own_store=store is not ...)
    except InvalidSetting as error:
        raise ConfigError(str(error)) from None
    written = table.read_settings(_keys_of(RuntimeSettings))
    if "setup" in written:
        table.values["setup"] = table.imported("setup", written["setup"])
        if not is_reload:  # Else it has been called, or the reload is going to be refused.
            _set_up(table, table.values["setup"], written["setup"])
    table.import_list("around", '["module:function"]')
    with table.placing_errors(**written | {"store": ...}):  # A store's URL may hold a password.
        settings = options.read(RuntimeSettings, table.values)
    if settings.store is not None:
        settings = dataclasses.replace(settings, store=settings.store.starting_at(table.folder))
    elif store not in (..., None):
        settings = dataclasses.replace(settings, store=read_url(store))
    if isinstance(settings.control, Path):
        settings = dataclasses.replace(settings, control=table.folder / settings.control)
    return settings


def _set_up(table: Table, setup: object, reference: object) -> None:
    try:
        set_up(setup if callable(setup) else None)
    except Exception as error:
        table.fail("setup", reference, f"it raised {summary(error)}", error)


def _read_pool(name: str, table: Table, has_store: bool, is_kept_in_memory: bool) -> DeclaredPool:
    whole = table.read_settings([*_keys_of(PoolSettings), *JOB_DEFAULTS])
    if is_kept_in_memory:
        for key in ("durable", *DURABLE_SETTINGS):
            table.values.pop(key, None)
    if table.values.get("durable") is True and not has_store:
        remedy = 'it needs a store; add store = "sqlite:///tasc.db" to [runtime]'
        table.fail("durable", True, remedy)
    written = {key: table.values[key] for key in ("handlers", "types") if key in table.values}
    if isinstance(named := written.get("handlers"), dict):
        table.values["handlers"] = {key: table.imported("handlers", named[key]) for key in named}
    else:
        table.import_list("handlers", '["module:function"]')
    table.import_list("types", '["module:Class"]')
    with table.placing_errors(**written):
        return DeclaredPool(pool_spec(name, table.values), whole)


def _read_scheduler(name: str, table: Table, runtime: RuntimeSettings) -> DeclaredScheduler:
    code_keys = ("behaviour", "function", "factory")
    whole = table.read_settings([*code_keys, "tasks", *_keys_of(Settings)])
    whole.pop("tasks", None)
    references = {key: table.values.pop(key) for key in code_keys if key in table.values}
    is_function = "function" in references
    if is_function == ("behaviour" in references):
        remedy = 'give either behaviour = "module:Class" or function = "module:name"'
        table.fail("", ..., remedy)
    if is_function and "factory" in references:
        remedy = "a function has no instances to build; remove it, or give a behaviour"
        table.fail("factory", references["factory"], remedy)
    found = {key: table.imported(key, reference) for key, reference in references.items()}
    table.import_list("types", '["module:Class"]')
    tasks = _read_tasks(table)
    with table.placing_errors(**references):
        behaviour = periodic(found["function"]) if is_function else found["behaviour"]
        if is_function:
            check_units(table.values)
        spec = scheduler_spec(behaviour, name, found.get("factory"), table.values)
        check_loadable(spec, runtime.setup)
    if is_function and not tasks:
        tasks = {"default": Table(table.file, f"{table.path}.tasks[0]", {})}
    schedules = {}
    for id, task in tasks.items():
        if own := {key: task.values[key] for key in SCHEDULE_KEYS if key in task.values}:
            with task.placing_errors():
                read_own(own)
            schedules[id] = own
        if is_function:
            _check_args(task, found["function"], references["function"])
        if runtime.store is not None and spec.settings.shared:
            with task.placing_errors():
                options.read_one("args", task.values.get("args"), Codec().pack)
    no_args: object = [] if is_function else ()  # With `()` it would keep stored args.
    args = {id: task.values.get("args", no_args) for id, task in tasks.items()}
    return DeclaredScheduler(spec, args, schedules, whole)


def _read_tasks(scheduler: Table) -> dict[Hashable, Table]:
    """The table of each task, by id."""
    tasks: dict[Hashable, Table] = {}
    for index, entry in enumerate(scheduler.take_list("tasks", '[{ id = "a", args = [1] }]')):
        values = entry if isinstance(entry, dict) else {"id": entry}
        table = Table(scheduler.file, f"{scheduler.path}.tasks[{index}]", values)
        written = table.read_settings(["id", "args", *SCHEDULE_KEYS]).get("id", ...)
        parts = written if isinstance(written, list) else [written]
        if written in ("", []) or not all(type(part) in (str, int) for part in parts):
            remedy = 'give an id: text such as "a", a whole number, or a list of these'
            table.fail("id", written, remedy)
        if len(str(written)) > MAX_ID:
            table.fail("id", written, f"use at most {MAX_ID} characters")
        task_id = tuple(written) if isinstance(written, list) else written
        if task_id in tasks:
            table.fail("id", written, "another task has this id; give each its own")
        tasks[task_id] = table
    return tasks


def _read_subscriber(
    name: str, table: Table, schedulers: Mapping[str, DeclaredScheduler]
) -> DeclaredSubscriber:
    whole = table.read_settings(["actor", "args", "to", *_keys_of(Delivery)])
    reference = table.values.pop("actor", ...)
    if isinstance(table.values.get("to"), str):
        table.values["to"] = [table.values["to"]]
    paths = table.take_list("to", '["counter", "counter/a"]')
    if not paths:
        table.fail("to", ..., 'name what it listens to, as in to = ["counter", "counter/a"]')
    sources = dict.fromkeys(_read_source(table, path, schedulers) for path in paths)
    actor = table.imported("actor", reference)
    _check_args(table, actor, reference)
    args = table.values.pop("args", [])
    try:
        child = Child(name, actor, (), args) if isinstance(args, dict) else Child(name, actor, args)
    except InvalidSpec:
        remedy = "name a subclass of supervisors.Actor or pykka.ThreadingActor"
        table.fail("actor", reference, remedy)
    with table.placing_errors():
        options.read(Delivery, table.values)
    written = {key: whole.get(key) for key in ("actor", "args")}
    return DeclaredSubscriber(child, tuple(sources), table.values, written)


def _read_source(
    table: Table, path: object, schedulers: Mapping[str, DeclaredScheduler]
) -> tuple[str, Hashable]:
    names = [name for name in schedulers if f"{path}/".startswith(f"{name}/")]
    if not isinstance(path, str) or not names:
        remedy = suggest(str(path).partition("/")[0], schedulers, "schedulers")
        table.fail("to", path, f"there is no such scheduler; {remedy}")
    name = max(names, key=len)
    if path == name:
        return name, ALL
    written = path.removeprefix(f"{name}/")
    return name, next((id for id in schedulers[name].tasks if str(id) == written), written)


def _check_args(table: Table, target: Any, reference: object) -> None:
    """Refuse the table's `args` unless `target` can be called with them."""
    args, written = table.values.get("args", []), table.values.get("args", ...)
    if not isinstance(args, list | dict):
        table.fail("args", args, f"give a list or a table, such as [{safe_repr(args)}]")
    try:
        signature = signature_of(target)
    except (TypeError, ValueError):  # It is no function, or one written in C.
        return
    try:
        signature.bind(**args) if isinstance(args, dict) else signature.bind(*args)
    except TypeError as error:
        table.fail("args", written, f"give what {reference} takes ({error})")


class Table:
    """A TOML table that knows where it stands, so that its errors can say so."""

    def __init__(self, file: Path, path: str, values: object) -> None:
        self.file, self.path = file, path
        self._variables: dict[str, Variable] = {}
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
            if _is_reference(key, value):
                try:
                    variable = _look_up(key, value)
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
            return import_reference(reference, self.folder)
        except ValueError as error:
            self.fail(key, reference, str(error), error.__cause__)

    def import_list(self, key: str, example: str) -> None:
        if key in self.values:
            self.values[key] = [self.imported(key, each) for each in self.take_list(key, example)]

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
    values = tomllib.loads(text)
    _check_nesting(values)
    return values


def _check_nesting(value: object, depth: int = 0) -> None:
    if depth > MAX_NESTING:
        raise RecursionError
    if isinstance(value, dict | list):
        for each in value.values() if isinstance(value, dict) else value:
            _check_nesting(each, depth + 1)


# Settings that are written as `{ env = "NAME" }`.


class Variable(NamedTuple):
    name: str
    value: Any
    is_set: bool

    def __str__(self) -> str:
        return f'{{ env = "{self.name}" }}'

    @property
    def may_be_secret(self) -> bool:
        return bool(_SECRET_NAME.search(self.name) or re.search(r"://|=", str(self.value)))


def _is_reference(key: str, value: object) -> bool:
    return isinstance(value, dict) and "env" in value and key not in ("args", "handlers")


def _look_up(key: str, reference: dict[str, Any]) -> Variable:
    """Raises `ValueError` with the remedy."""
    name = reference["env"]
    if not isinstance(name, str) or not name or reference.keys() - {"env", "default"}:
        raise ValueError(_HOW)
    if text := os.environ.get(name):
        return Variable(name, _typed(key, text), True)
    if "default" not in reference:
        state = "is empty" if name in os.environ else "is not set"
        raise ValueError(f"the variable {name} {state}; set it, or give a default")
    default = reference["default"]
    return Variable(name, _typed(key, default) if isinstance(default, str) else default, False)


def _typed(key: str, text: str) -> object:
    """A variable is always text, so it is read as what the setting takes."""
    kinds, word = _KINDS.get(key, set()), text.strip().lower()
    if int in kinds and re.fullmatch(r"-?[0-9]{1,18}", word):
        return int(word)
    if bool in kinds and word in ("true", "false", "1", "0"):
        return word in ("true", "1")
    if key in ("start", "end"):
        try:
            return datetime.fromisoformat(text.strip())
        except ValueError:
            raise ValueError("set it to an ISO 8601 time, such as 2025-03-30T06:00Z") from None
    return text


# Finding what `module:name` stands for, in the config file's folder first.


def import_reference(reference: object, folder: Path) -> Any:
    """Raises `ValueError` with the remedy."""
    module_name, _, name = (part.strip() for part in str(reference).partition(":"))
    if not isinstance(reference, str) or not module_name or not name or module_name[0] == ".":
        raise ValueError('write "module:name", such as "counter:Counter" for counter.py')
    found = _import(module_name, folder)
    for part in name.split("."):
        if not hasattr(found, part):
            public = [each for each in dir(found) if not each.startswith("_")]
            raise ValueError(f"{module_name} has no {part!r}; {suggest(part, public, 'names')}")
        found = getattr(found, part)
    return found


def _import(name: str, folder: Path) -> Any:
    _put_first(name.partition(".")[0], str(folder))
    try:
        return importlib.import_module(name)
    except (Exception, SystemExit) as error:
        if isinstance(error, ModuleNotFoundError) and f"{name}.".startswith(f"{error.name}."):
            modules = sorted(path.stem for path in folder.glob("*.py"))
            remedy = suggest(name, modules, "modules there")
            problem = f"module {name!r} is neither in {folder} nor installed; {remedy}"
            raise ValueError(problem) from None
        problem = f"importing {name} raised {summary(error)}{_place_of(error, folder)}"
        raise ValueError(problem) from error


def _put_first(package: str, folder: str) -> None:
    # It stays on the path, for imports inside callbacks and for worker processes.
    sys.path[:] = [folder, *(entry for entry in sys.path if entry != folder)]
    importlib.invalidate_caches()
    local, loaded = PathFinder.find_spec(package, [folder]), sys.modules.get(package)
    if local is None or local.origin is None:
        return
    origin = getattr(loaded, "__file__", None)
    if origin is not None and os.path.realpath(origin) == os.path.realpath(local.origin):
        return
    if package in _NOT_TO_BE_HIDDEN:
        sys.path.remove(folder)
        raise ValueError(f"{local.origin} would hide the module {package!r}; rename the file")
    for name in [each for each in sys.modules if each.partition(".")[0] == package]:
        del sys.modules[name]  # Another config's module of the same name.


def _place_of(error: BaseException, folder: Path) -> str:
    """The last line on the way to `error` that is the user's own, or else the last of all."""
    frames = traceback.extract_tb(error.__traceback__)[1:]
    if isinstance(error, SyntaxError) or not frames:
        return ""
    own = [each for each in frames if Path(each.filename).parent == folder]
    place = (own or frames)[-1]
    return f" ({place.filename}, line {place.lineno})"
