"""What a config file declares. It is checked whole before anything starts."""

import dataclasses
import os
from collections.abc import Hashable, Mapping
from pathlib import Path
from typing import Any

from supervisors import Child, InvalidSpec
from supervisors.lowlevel import safe_repr, signature_of, summary
from tasc.config.declared import Config, DeclaredPool, DeclaredScheduler, DeclaredSubscriber
from tasc.config.table import Table
from tasc.errors import ConfigError, InvalidSetting, suggest
from tasc.execution import hooks
from tasc.jobs.settings import DURABLE_SETTINGS, JOB_DEFAULTS, PoolSettings, pool_spec
from tasc.schedules.own import SCHEDULE_KEYS, read_own
from tasc.settings import options
from tasc.settings.runtime import RuntimeSettings, from_environment
from tasc.settings.store_url import read_url
from tasc.subscriptions.subscription import ALL, Delivery
from tasc.tasks.behaviour import periodic
from tasc.tasks.settings import Settings, check_loadable, check_units, scheduler_spec
from tasc.tasks.table import MAX_ID
from tasc.values.codec import Codec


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
    _import_list(table, "around", '["module:function"]')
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
        hooks.set_up(setup if callable(setup) else None)
    except Exception as error:
        table.fail("setup", reference, f"it raised {summary(error)}", error)


def _read_pool(name: str, table: Table, has_store: bool, is_kept_in_memory: bool) -> DeclaredPool:
    whole = table.read_settings([*_keys_of(PoolSettings), *JOB_DEFAULTS])
    for key in ("durable", *DURABLE_SETTINGS) if is_kept_in_memory else ():
        table.values.pop(key, None)
    if table.values.get("durable") is True and not has_store:
        table.fail(
            "durable", True, 'it needs a store; add store = "sqlite:///tasc.db" to [runtime]'
        )
    written = {key: table.values[key] for key in ("handlers", "types") if key in table.values}
    if isinstance(named := written.get("handlers"), dict):
        table.values["handlers"] = {key: table.imported("handlers", named[key]) for key in named}
    else:
        _import_list(table, "handlers", '["module:function"]')
    _import_list(table, "types", '["module:Class"]')
    with table.placing_errors(**written):
        return DeclaredPool(pool_spec(name, table.values), whole)


def _import_list(table: Table, key: str, example: str) -> None:
    if key in table.values:
        table.values[key] = [table.imported(key, each) for each in table.take_list(key, example)]


def _read_scheduler(name: str, table: Table, runtime: RuntimeSettings) -> DeclaredScheduler:
    whole = table.read_settings(["behaviour", "function", "factory", "tasks", *_keys_of(Settings)])
    whole.pop("tasks", None)
    references = {
        key: table.values.pop(key)
        for key in ("behaviour", "function", "factory")
        if key in table.values
    }
    if ("behaviour" in references) == ("function" in references):
        remedy = 'give either behaviour = "module:Class" or function = "module:name"'
        table.fail("", ..., remedy)
    if "function" in references and "factory" in references:
        remedy = "a function has no instances to build; remove it, or give a behaviour"
        table.fail("factory", references["factory"], remedy)
    found = {key: table.imported(key, reference) for key, reference in references.items()}
    _import_list(table, "types", '["module:Class"]')
    tasks = _read_tasks(table)
    with table.placing_errors(**references):
        behaviour = periodic(found["function"]) if "function" in found else found["behaviour"]
        if "function" in found:
            check_units(table.values)
        spec = scheduler_spec(behaviour, name, found.get("factory"), table.values)
        check_loadable(spec, runtime.setup)
    if "function" in found and not tasks:
        tasks = {"default": Table(table.file, f"{table.path}.tasks[0]", {})}
    schedules = {}
    for id, task in tasks.items():
        if own := {key: task.values[key] for key in SCHEDULE_KEYS if key in task.values}:
            with task.placing_errors():
                read_own(own)
            schedules[id] = own
        if "function" in found:
            _check_args(task, found["function"], references["function"])
        if runtime.store is not None and spec.settings.shared:
            with task.placing_errors():
                options.read_one("args", task.values.get("args"), Codec().pack)
    no_args: object = [] if "function" in found else ()  # With `()` it would keep stored args.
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
        table.fail(
            "actor", reference, "name a subclass of supervisors.Actor or pykka.ThreadingActor"
        )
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
