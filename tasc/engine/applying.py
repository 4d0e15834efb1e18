"""Making a running tree match what is declared, at the start and at each reload.

Last comes a process that exists to run a runtime: its signals, its end, restarting it when its
source changes, and its garbage collector.
"""

import contextlib
import dataclasses
import gc
import importlib.util
import math
import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Container, Hashable, Iterator
from concurrent.futures import Future
from pathlib import Path
from typing import Any, Self

from supervisors import StartFailed
from supervisors.lowlevel import children_of, run_shielded
from tasc import options
from tasc.config.declarations import (
    Config,
    DeclaredScheduler,
    DeclaredSubscriber,
    differing,
    keys_that_need_a_restart,
    tasks_to_schedule,
)
from tasc.engine.engine import Engine
from tasc.errors import ConfigError, InvalidSetting, StoreError, TascError
from tasc.log import log
from tasc.subscriptions import Receiver, key_of
from tasc.tasks.scheduler import Handover, Scheduler
from tasc.tasks.views import loaded_tasks, status_of

THRESHOLDS = 50_000, 20, 100
"""With Python's own, the collector walks all tasks again and again while many are made or due."""
_PYTHONS_OWN = [(700, 10, 10)] if sys.version_info < (3, 13) else [(2000, 10, 10), (2000, 10, 0)]
_RESTARTER = "TASC_RESTARTER"
"""It is in the environment of a process that `restart_at_changes` has started."""
_UNCHANGED = "nothing was changed"


def apply(engine: Engine, old: Config, new: Config) -> list[str]:
    """The caller holds `engine.applying`. Returns what it did, in words."""
    finished: dict[str, set[Hashable]] = {}
    done = [*_start_pools(engine, old, new), *_start_schedulers(engine, old, new, finished)]
    done += _start_subscribers(engine, old, new)
    subscribe(engine, new)
    for name, declared in new.schedulers.items():
        if (scheduler := engine.schedulers.get(name)) is not None:  # Else code has stopped it.
            earlier = old.schedulers.get(name)
            done += _start_tasks(engine, scheduler, earlier, declared, finished.get(name, ()))
    for name in old.pools.keys() - new.pools & engine.pools.keys():
        engine.pools[name].pool.shutdown(wait=False)
        done.append(f"shut down pool {name}")
    return done


def add_scheduler(engine: Engine, config: Config, declared: DeclaredScheduler) -> None:
    """It runs no user code, and touches nothing else that is declared."""
    scheduler = run_shielded(engine.start_scheduler, declared.spec, declared.tasks)
    to_all = {name: each for name, each in config.subscribers.items() if each.sources is None}
    only_it = {scheduler.name: declared}
    subscribe(engine, dataclasses.replace(config, schedulers=only_it, subscribers=to_all))
    _start_tasks(engine, scheduler, None, declared, ())


def subscribe(engine: Engine, config: Config) -> None:
    """Have each subscriber that is running hear all that it lists."""
    running = children_of(engine.tree.branches["subscribers"])
    for name, subscriber in config.subscribers.items():
        if (ref := running.get(name)) is None:
            continue
        for scheduler, task_id in config.sources_of(subscriber):
            if scheduler in engine.schedulers and not _listener(engine, scheduler, task_id, ref):
                engine.subscribe(scheduler, task_id, ref, subscriber.delivery)


def _start_pools(engine: Engine, old: Config, new: Config) -> Iterator[str]:
    for name, pool in new.pools.items():
        if not engine.role.runs(pool.spec):
            continue
        if name not in old.pools:
            run_shielded(engine.start_pool, pool.spec)
            yield f"started pool {name}"
        elif pool.written != old.pools[name].written and name in engine.pools:
            engine.pools[name].resize(pool.spec)
            yield f"resized pool {name}"


def _start_schedulers(
    engine: Engine, old: Config, new: Config, finished: dict[str, set[Hashable]]
) -> Iterator[str]:
    """For each that it replaces, it notes in `finished` the declared tasks that had stopped."""
    replaced = {
        name: scheduler
        for name, was in old.schedulers.items()
        if (scheduler := engine.schedulers.get(name)) is not None
        and (name not in new.schedulers or new.schedulers[name].written != was.written)
    }
    for scheduler in replaced.values():
        scheduler.start_no_more()
    deadline = time.monotonic() + engine.settings.stop_timeout
    for name, scheduler in replaced.items():
        scheduler.executor.wait_until_idle(deadline)
        scheduler.name_unfinished()
        if (declared := new.schedulers.get(name)) is None:
            engine.stop_scheduler(scheduler)
            yield f"stopped scheduler {name}"
        else:
            finished[name] = _finished(scheduler, old.schedulers[name])
            handover = Handover(scheduler)
            engine.stop_scheduler(scheduler)
            handover.pass_to(engine.start_scheduler(declared.spec, declared.tasks))
            keys = differing(old.schedulers[name].written, declared.written)
            yield f"changed {', '.join(keys)} of scheduler {name}"
    for name, declared in new.schedulers.items():
        if name not in old.schedulers and engine.role.runs_schedulers:
            run_shielded(engine.start_scheduler, declared.spec, declared.tasks)
            yield f"started scheduler {name}"


def _finished(scheduler: Scheduler, declared: DeclaredScheduler) -> set[Hashable]:
    missing = declared.tasks.keys() - {task.id for task in loaded_tasks(scheduler)}
    try:
        stored = list(scheduler.backend.elsewhere_among(missing))
    except StoreError:  # A declared task stays loaded, so these have likely ended.
        return missing
    return missing - {task.id for task in stored if status_of(task) != "expired"}


def _start_subscribers(engine: Engine, old: Config, new: Config) -> Iterator[str]:
    running = children_of(engine.tree.branches["subscribers"])
    for name, was in old.subscribers.items():
        is_kept = name in new.subscribers and new.subscribers[name].written == was.written
        if not is_kept and running.pop(name, None) is not None:
            engine.tree.remove("subscribers", name).get()
            yield f"stopped subscriber {name}"
    for name, subscriber in new.subscribers.items():
        earlier, sources = old.subscribers.get(name), new.sources_of(subscriber)
        if earlier is None or earlier.written != subscriber.written:
            _start(engine, subscriber)
            yield f"started subscriber {name}"
        elif name not in running:  # It was evicted, or stopped by a command.
            continue
        elif (earlier.sources, earlier.delivery) != (subscriber.sources, subscriber.delivery):
            kept = sources if earlier.delivery == subscriber.delivery else ()
            for source in set(old.sources_of(earlier)).difference(kept):
                if (listener := _listener(engine, *source, running[name])) is not None:
                    listener.close()
            yield f"changed what subscriber {name} hears"


def _start(engine: Engine, subscriber: DeclaredSubscriber) -> None:
    try:
        engine.start_child(subscriber.child)
    except StartFailed as error:
        raise TascError(f"a subscriber of the config file: {error}") from error.__cause__


def _listener(engine: Engine, name: str, task_id: Hashable, ref: object) -> Receiver | None:
    scheduler = engine.schedulers.get(name)
    return None if scheduler is None else scheduler.joins.listeners.get(task_id, key_of(ref))


def _start_tasks(
    engine: Engine,
    scheduler: Scheduler,
    old: DeclaredScheduler | None,
    new: DeclaredScheduler,
    finished: Container[Hashable],
) -> list[str]:
    scheduler.declared, scheduler.declared_schedules = new.tasks, new.schedules
    changed = tasks_to_schedule(old, new)
    has_just_started = old is None or old.written != new.written
    unfinished = [id for id in new.tasks if id not in finished] if has_just_started else []
    not_handed_over = [id for id in unfinished if id not in scheduler.table.live]
    for task_id in dict.fromkeys([*changed, *not_handed_over]):
        own = new.schedules.get(task_id)
        engine.schedule(scheduler.name, task_id, new.tasks[task_id], keywords=own)
        if old is not None and own is None and task_id in old.schedules:
            scheduler.reschedule(task_id, {})
    removed = [id for id in old.tasks if id not in new.tasks] if old else []
    for task in filter(None, map(scheduler.table.live.get, removed)):
        with task.lock:
            if task.end_reason is None:
                scheduler.backend.give_up(task)
    if has_just_started:  # Last, so that no stored task runs unheard or with old args.
        scheduler.backend.resume_stored()
    done = []
    for verb, ids in (("scheduled", changed), ("removed", removed)):
        if ids and old is not None:
            more = f" and {len(ids) - 1:,} more" if len(ids) > 1 else ""
            done.append(f"{verb} {scheduler.name}/{ids[0]}{more}")
    return done


# Reading the config file again, for SIGHUP and for the REPL.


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
        base = load(old.path, old.store_override, is_reload=True)
        new = declarations.whole(base)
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
    declarations.base = base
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


# For a process that exists to run a runtime.


class Signals:
    """Handlers only set flags, since they may interrupt the holder of any lock."""

    def __init__(self) -> None:
        self.should_stop = self._had_stop_signal = self._should_reload = False
        self._earlier: dict[int, Any] = {}
        self.restarter = os.environ.pop(_RESTARTER, None)
        """The id of the process that starts this one again when its source changes."""

    def __enter__(self) -> Self:
        self.take()
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self._earlier.items():
            signal.signal(number, handler)

    def take(self) -> None:
        for number in (signal.SIGINT, signal.SIGTERM):
            self._handle(number, self._on_stop_signal)

    def take_sighup(self) -> None:
        if hasattr(signal, "SIGHUP"):
            self._handle(signal.SIGHUP, self._on_sighup)

    def ask_to_stop(self) -> None:
        self.should_stop = True

    def wait_for_stop(self) -> None:
        while not self.should_stop:
            time.sleep(0.1)

    def is_over(self, engine: Engine, deadline: float) -> bool:
        """To be asked often. It begins a reload if one was asked for."""
        if self._should_reload:
            self._should_reload = False
            begin_reload(engine)
        if os.name == "posix" and self.restarter not in (None, str(os.getppid())):  # It has died.
            return True
        return self.should_stop or engine.is_stopping or time.monotonic() >= deadline

    def _handle(self, number: int, handler: Callable[..., None]) -> None:
        self._earlier.setdefault(number, signal.signal(number, handler) or signal.SIG_DFL)

    def _on_sighup(self, *_: object) -> None:
        if _has_lost_its_terminal():
            self.should_stop = True
        else:
            self._should_reload = True

    def _on_stop_signal(self, number: int, _frame: object) -> None:
        if self.restarter is not None and number == signal.SIGTERM:
            self.should_stop = True  # It passes on a signal that may have reached both.
            return
        if self._had_stop_signal:
            os.write(2, b"tasc: a second signal; exiting at once\n")
            os._exit(1)
        self.should_stop = self._had_stop_signal = True


def _has_lost_its_terminal() -> bool:
    """Closing a terminal sends SIGHUP too, and must not leave the process running unseen."""
    try:
        os.write(2, b"")
    except OSError:
        return True
    return False


class Ending:
    """When the process stops its runtime: at a signal, after a time, or once it has drained."""

    def __init__(
        self, engine: Engine, signals: Signals, drains: bool, seconds: float = math.inf
    ) -> None:
        self._engine, self._signals, self._drains = engine, signals, drains
        self.deadline = time.monotonic() + seconds
        self._when_idle: object = None
        """The pools' counts at the last look, if that found no work."""

    def has_come(self) -> bool:
        """To be asked often."""
        if self._signals.is_over(self._engine, self.deadline):
            return True
        return self._drains and self._has_drained()

    def _has_drained(self) -> bool:
        """It takes two looks with no job in between, since one job may queue another meanwhile."""
        if self._engine.has_work():
            self._when_idle = None
            return False
        earlier = self._when_idle
        self._when_idle = [dict(pool.state()[1]) for pool in list(self._engine.pools.values())]
        return earlier == self._when_idle


def restart_at_changes(signals: Signals, flag: str, *folders: Path) -> int:
    """Run this program again as a child, and anew at each change. Returns the exit status.

    After a change, a child that fails has likely been saved half done, so it waits for the next.
    """
    import subprocess

    options.read_one(flag, ..., lambda _: options.need_extra("reload", "watchfiles"))
    program = Path(sys.argv[0]).parent  # Such as that of manage.py.
    watched = {each.resolve() for each in (Path.cwd(), program, *folders) if each.is_dir()}
    command = [sys.executable, *sys.orig_argv[1:]]
    environment = {**os.environ, _RESTARTER: str(os.getpid())}
    child, has_changed, has_complained = None, False, False
    for paths in _changed_sources(watched):
        if paths and child is not None:
            log.info("source_changed", path=min(paths), remark="starting again")
            child.terminate()
            child.wait()
            child, has_changed, has_complained = None, True, False
        if signals.should_stop:
            break
        child = child or subprocess.Popen(command, env=environment)
        status = child.poll()
        if status is not None and (status == 0 or not has_changed):
            return status if status >= 0 else 1
        if status is not None and not has_complained:
            log.error("node_failed", status=status, remark="it starts again at the next change")
            has_complained = True
    if child is not None:
        child.terminate()
        child.wait()
    return 0


def _changed_sources(folders: set[Path]) -> Iterator[list[str]]:
    """Several times a second, the files that have changed since."""
    import watchfiles

    is_source = watchfiles.PythonFilter(extra_extensions=[".toml"])
    for changes in watchfiles.watch(
        *folders,
        watch_filter=None,  # With one, it would not yield while any other file keeps changing.
        debounce=200,
        rust_timeout=100,
        yield_on_timeout=True,
        ignore_permission_denied=True,
    ):
        paths = [path for change, path in changes if is_source(change, path)]
        for path in paths:  # Python would miss an edit within one second that keeps the length.
            with contextlib.suppress(OSError):
                os.remove(importlib.util.cache_from_source(path))
        yield paths


@contextlib.contextmanager
def tuned_collector() -> Iterator[None]:
    """Thresholds that the application has set stay as they are."""
    before = gc.get_threshold()
    if before in _PYTHONS_OWN:
        gc.set_threshold(*THRESHOLDS)
    try:
        yield
    finally:
        if gc.get_threshold()[0] == THRESHOLDS[0]:
            gc.set_threshold(*before)
