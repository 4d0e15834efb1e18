"""Making a running tree match what is declared, at the start and at each later change.

The caller of `apply` holds `engine.applying`.
"""

import dataclasses
import time
from collections.abc import Container, Hashable, Iterator

from supervisors import StartFailed
from supervisors.lowlevel import children_of, run_shielded
from tasc.config.changes import differing, tasks_to_schedule
from tasc.config.declared import Config, DeclaredScheduler, DeclaredSubscriber, Source
from tasc.engine.engine import Engine
from tasc.errors import TascError
from tasc.subscriptions.delivery import key_of
from tasc.subscriptions.receiver import Receiver
from tasc.tasks import shutdown
from tasc.tasks.handover import Handover
from tasc.tasks.scheduler import Scheduler


def apply(engine: Engine, old: Config, new: Config) -> list[str]:
    """Returns what it did, in words."""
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
    running = children_of(engine.tree.branch("subscribers"))
    for name, subscriber in config.subscribers.items():
        for source in config.sources_of(subscriber) if name in running else ():
            if source[0] in engine.schedulers and _listener(engine, source, running[name]) is None:
                engine.subscribe(*source, running[name], subscriber.delivery)


def _start_pools(engine: Engine, old: Config, new: Config) -> Iterator[str]:
    for name, pool in new.pools.items():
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
        shutdown.start_no_more(scheduler)
    deadline = time.monotonic() + engine.settings.stop_timeout
    for name, scheduler in replaced.items():
        scheduler.executor.wait_until_idle(deadline)
        shutdown.name_unfinished(scheduler)
        if (declared := new.schedulers.get(name)) is None:
            engine.stop_scheduler(scheduler)
            yield f"stopped scheduler {name}"
        else:
            known = {task.id for task in scheduler.table.each_listed()}
            finished[name] = old.schedulers[name].tasks.keys() - known
            handover = Handover(scheduler)
            engine.stop_scheduler(scheduler)
            handover.pass_to(engine.start_scheduler(declared.spec, declared.tasks))
            keys = differing(old.schedulers[name].written, declared.written)
            yield f"changed {', '.join(keys)} of scheduler {name}"
    for name, declared in new.schedulers.items():
        if name not in old.schedulers:
            run_shielded(engine.start_scheduler, declared.spec, declared.tasks)
            yield f"started scheduler {name}"


def _start_subscribers(engine: Engine, old: Config, new: Config) -> Iterator[str]:
    running = children_of(engine.tree.branch("subscribers"))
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
                if (listener := _listener(engine, source, running[name])) is not None:
                    listener.close()
            yield f"changed what subscriber {name} hears"


def _start(engine: Engine, subscriber: DeclaredSubscriber) -> None:
    try:
        engine.start_child(subscriber.child)
    except StartFailed as error:
        raise TascError(f"a subscriber of the config file: {error}") from error.__cause__


def _listener(engine: Engine, source: Source, ref: object) -> Receiver | None:
    scheduler = engine.schedulers.get(source[0])
    return None if scheduler is None else scheduler.joins.listeners.get(source[1], key_of(ref))


def _start_tasks(
    engine: Engine,
    scheduler: Scheduler,
    old: DeclaredScheduler | None,
    new: DeclaredScheduler,
    finished: Container[Hashable],
) -> list[str]:
    scheduler.declare(new.tasks)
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
    return [
        f"{verb} {scheduler.name}/{ids[0]}" + (f" and {len(ids) - 1:,} more" if ids[1:] else "")
        for verb, ids in (("scheduled", changed), ("removed", removed))
        if ids and old is not None
    ]
