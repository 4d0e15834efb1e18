"""What differs between two readings of a config file."""

import dataclasses
from collections.abc import Hashable, Iterator, Mapping
from typing import Any

from tasc.config.declared import Config, DeclaredScheduler


def keys_that_need_a_restart(old: Config, new: Config) -> Iterator[str]:
    for field in dataclasses.fields(old.runtime):
        if getattr(old.runtime, field.name) != getattr(new.runtime, field.name):
            yield f"runtime.{field.name}"
    for name in old.pools.keys() & new.pools:
        for key in differing(old.pools[name].written, new.pools[name].written):
            if key != "size":
                yield f"pools.{name}.{key}"


def differing(old: Mapping[Any, Any] | None, new: Mapping[Any, Any] | None) -> list[Any]:
    old, new = old or {}, new or {}
    return [key for key in {**old, **new} if old.get(key, ...) != new.get(key, ...)]


def tasks_to_schedule(old: DeclaredScheduler | None, new: DeclaredScheduler) -> list[Hashable]:
    """Those that are new, or have other args or another schedule."""
    if old is None:
        return list(new.tasks)
    changed = {*differing(old.tasks, new.tasks), *differing(old.schedules, new.schedules)}
    return [id for id in new.tasks if id in changed]
