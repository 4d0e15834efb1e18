"""The way into a store for a process that runs nothing, such as a web server."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Self

from tasc.jobs.pool import Pool
from tasc.settings import options
from tasc.settings.store_url import read_url

if TYPE_CHECKING:
    from tasc.durable.watcher import Watcher


class Client:
    """It queues on a store and looks into it. Each call raises `StoreError` if the store fails.

    It connects at its first use, may be made before a fork, and is safe from any thread. `types`
    are the dataclasses and enums among the arguments and results of jobs.
    """

    def __init__(self, store: str, *, namespace: str = "tasc", types: Sequence[type] = ()) -> None:
        from tasc.durable.store import JobStore  # Here, so that `import tasc` stays quick.
        from tasc.durable.watcher import Watcher

        namespace = options.read_one("namespace", namespace, options.text)
        types = options.read_one("types", types, options.storable_types)
        self._watcher = Watcher(JobStore(read_url(store), namespace, types))

    def __repr__(self) -> str:
        return f"<Client of {self._watcher.store.url}>"

    def pool(self, name: str) -> Pool:
        """A durable pool, to queue on and look into. No node needs to have started it yet."""
        from tasc.durable.pool import StoredPool

        return StoredPool(self._watcher, options.read_one("name", name, options.plain_name))

    def close(self) -> None:
        """Close its connections. A later call opens one for itself."""
        self._watcher.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class RuntimeClient(Client):
    def __init__(self, watcher: Watcher) -> None:
        self._watcher = watcher
