"""What a command is pointed at: a config file, `module:runtime`, or a store."""

import re
from pathlib import Path

from supervisors.lowlevel import printable, safe_repr
from tasc.config import imports
from tasc.engine.stored import Stored
from tasc.errors import ConfigError, InvalidSetting
from tasc.runtime import Runtime, launcher_of
from tasc.settings import options
from tasc.settings.store_url import read_url

_REFERENCE = re.compile(r"(?!sqlite:|postgres)([^:]*/)?([\w.-]+?)(?:\.py)?:([\w.]+)")


def open_runtime(target: str) -> Runtime:
    """Raises `ConfigError`."""
    if (parts := _REFERENCE.fullmatch(target)) is None or Path(target).exists():
        if target.endswith(".py"):
            raise ConfigError(printable(f"{target}: name the runtime in it, as in {target}:rt"))
        return Runtime.from_config(target)
    try:
        found = imports.find(f"{parts[2]}:{parts[3]}", Path(parts[1] or "").absolute())
    except ValueError as error:
        raise ConfigError(printable(f"{target}: {error}")) from error.__cause__
    if not isinstance(found, Runtime):
        raise ConfigError(printable(f"{target} is {safe_repr(found)}; name a tasc.Runtime"))
    if launcher_of(found).engine is not None:
        remedy = 'start it only under `if __name__ == "__main__":`'
        raise ConfigError(printable(f"{target} was started by its import; {remedy}"))
    launcher_of(found).follow_environment()
    return found


def open_store(store: str, namespace: str) -> Stored:
    is_config = store.endswith(".toml") and "://" not in store
    if is_config or (_REFERENCE.fullmatch(store) and "@" not in store):
        return launcher_of(open_runtime(store)).ensure_stored()
    url = read_url(store)
    if url.file is not None and not url.file.is_file():
        raise InvalidSetting("--store", str(url), f"there is no file {url.file}; check the path")
    return Stored(url, options.read_one("--namespace", namespace, options.text))


def open_working_store(store: str, namespace: str) -> Stored:
    """For a command that stays up. A store that fails is refused at once."""
    (stored := open_store(store, namespace)).tasks.nodes()
    return stored
