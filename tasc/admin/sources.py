"""What a command is put to: a live node, or a store alone."""

from tasc.admin.words import split_path, split_word, unquoted
from tasc.engine.engine import Engine
from tasc.engine.stored import Stored

Source = Engine | Stored


def store_of(source: Source) -> Stored | None:
    if isinstance(source, Stored):
        return source
    return None if source.cluster is None else source.stored()


def source_for(source: Source, path: str) -> Source:
    """A node's store stands in for it where the node does not run the scheduler or pool."""
    if isinstance(source, Engine):
        name = split_path(path)[0]
        if name in source.schedulers or path.removeprefix("pools/") in source.pools:
            return source
    return store_of(source) or source


def is_only_stored(engine: Engine, argument: str) -> bool:
    """Does it start with a scheduler that has stored tasks, and is not started on this node?"""
    stored = [] if engine.cluster is None else engine.cluster.schedulers()
    word = unquoted(split_word(argument)[0])
    names = split_path(word)[0], word
    return any(name in stored and name not in engine.schedulers for name in names)


def now_of(source: Source) -> float:
    return source.tasks.now() if isinstance(source, Stored) else source.env.system.clock.time()
