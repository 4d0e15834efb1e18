"""A store as a client or a command sees it: its tasks and its jobs, with no node."""

from collections.abc import Iterable

from supervisors import Clock
from tasc.cluster.store import TaskStore
from tasc.durable.futures import Watcher
from tasc.durable.job_store import JobStore
from tasc.jobs.settings import NO_TRANSACTIONS, Transactions
from tasc.options import StoreUrl


class Stored:
    """It connects at its first use."""

    def __init__(
        self,
        url: StoreUrl,
        namespace: str,
        types: Iterable[type] = (),
        clock: Clock | None = None,
        transactions: Transactions = NO_TRANSACTIONS,
    ) -> None:
        self.tasks = TaskStore(url, namespace, types, clock)
        self.jobs = JobStore(url, namespace, types, clock, transactions)
        self.watcher = Watcher(self.jobs)

    def close(self) -> None:
        self.tasks.close()
        self.watcher.close()
