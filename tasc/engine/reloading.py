"""Reading the config file again, for SIGHUP and for the REPL."""

import dataclasses
import threading
from collections.abc import Iterator
from concurrent.futures import Future

from tasc.config.changes import differing, keys_that_need_a_restart
from tasc.config.declared import Config
from tasc.engine.applying import apply
from tasc.engine.engine import Engine
from tasc.errors import ConfigError, InvalidSetting, TascError
from tasc.log import log

_UNCHANGED = "nothing was changed"


def begin_reload(engine: Engine) -> Future[list[str]]:
    """It is logged, and gives what it did in words."""
    outcome = Future[list[str]]()

    def reload_and_log() -> None:
        try:
            with engine.applying:
                done = _reload(engine)
        except Exception as error:
            log.error("reload_failed", error=str(error) if isinstance(error, TascError) else error)
            outcome.set_exception(error)
        else:
            log.info("config_reloaded", changes="; ".join(done) or "none")
            outcome.set_result(done)

    # Not on a worker, where stopping a scheduler would not wait for its instances to close.
    threading.Thread(target=reload_and_log, name="tasc-reload", daemon=True).start()
    return outcome


def _reload(engine: Engine) -> list[str]:
    from tasc.config.file import load

    engine.check_running()
    declarations, old = engine.declarations, engine.declarations.whole()
    if old.path is None:
        raise TascError("the runtime has no config file; a change of its code needs a restart")
    try:
        new = declarations.whole(base := load(old.path, old.store_override, is_reload=True))
    except (ConfigError, InvalidSetting) as error:
        raise ConfigError(f"{error}; {_UNCHANGED}") from error.__cause__
    if keys := [*keys_that_need_a_restart(old, new), *_in_use_by_code(engine, old, new)]:
        raise ConfigError(f"{old.path}: changing {', '.join(keys)} needs a restart; {_UNCHANGED}")
    # New pools and subscribers may fail to start. So the tree first gets only those, which can be
    # taken back, and then the rest.
    pools = {**new.pools, **old.pools}
    halfway = dataclasses.replace(old, pools=pools, subscribers=new.subscribers)
    try:
        done = apply(engine, old, halfway)
    except TascError as error:
        apply(engine, halfway, old)
        raise ConfigError(f"{error}; the earlier config is in force") from error.__cause__
    done += apply(engine, halfway, new)
    declarations.rebase(base)
    return done


def _in_use_by_code(engine: Engine, old: Config, new: Config) -> Iterator[str]:
    for name in new.schedulers.keys() - old.schedulers & engine.schedulers.keys():
        yield f"schedulers.{name} (the program has started one of that name)"
    for name in new.pools.keys() - old.pools & engine.pools.keys():
        if not engine.pools[name].has_ended:
            yield f"pools.{name} (one of that name is running)"
    for name in old.schedulers.keys() & new.schedulers & engine.schedulers.keys():
        keys = differing(old.schedulers[name].written, new.schedulers[name].written)
        tasks = list(engine.schedulers[name].table.live.values()) if keys else []
        if "shared" in keys and engine.cluster is not None:
            yield f"schedulers.{name}.shared"
        elif any(each.is_open for task in tasks for each in task.subscribers.all()):
            yield f"schedulers.{name}.{keys[0]} (the program holds subscriptions to its tasks)"
