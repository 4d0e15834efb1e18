"""Several nodes in this process, on one store and one manual clock."""

import contextlib
import dataclasses
import enum
import threading

import tasc
from tasc.cluster.tables import TaskTables
from tasc.options import read_url
from tasc.store.opening import open_database
from tests.tasks import kit
from tests.waiting import PATIENCE, eventually


class Colour(enum.Enum):
    RED = "red"
    GREY = (1, 1, 1)


@dataclasses.dataclass(frozen=True)
class Point:
    x: object
    y: object = 0


def count_and_sign(task_id, state):
    """Emits 1, 2, 3 and so on, each with the name of the node that ran it."""
    n = (state or 0) + 1
    return ("continue", f"{n}{tasc.current().node}", n)


def with_types(value):
    """Equal only for values that are equal and have the same types throughout."""
    if isinstance(value, dict):
        inside = [(with_types(key), with_types(each)) for key, each in value.items()]
    elif isinstance(value, set):
        inside = sorted(map(repr, map(with_types, value)))
    elif isinstance(value, list | tuple):
        inside = [with_types(each) for each in value]
    elif isinstance(value, Point):
        inside = with_types(vars(value))
    else:
        inside = repr(value)
    return type(value), inside


def leave_to_manual_clock(url):
    """Migrate the store, and forget that real time has used it."""
    with connect(url, "") as tables:
        tables.write("UPDATE tasc_clock SET kind = 'manual'")


@contextlib.contextmanager
def connect(url, namespace):
    database = open_database(read_url(url), f'"{namespace}"', PATIENCE, None, True)
    with contextlib.closing(database):
        yield TaskTables(database, f'"{namespace}"', None)


def link_of(rt):
    return rt._engine.cluster.connection


class Nodes(contextlib.ExitStack):
    def __init__(self, url, clock, namespace="tasc"):
        super().__init__()
        self.url, self.clock, self.namespace = url, clock, namespace
        self._runtimes = []

    def bare(self, name):
        """A node with no scheduler. Its lease never runs out by itself."""
        options = {"node": name, "namespace": self.namespace, "lease": "10m", "clock": self.clock}
        return self.adopt(tasc.Runtime(self.url, **options))

    def adopt(self, rt):
        self._runtimes.append(rt.start())
        self.callback(rt.stop, 0)
        self.settle()
        return rt

    def start(self, names, run=count_and_sign, **options):
        """A node for each letter, each with the scheduler `job`."""
        runtimes = [self.bare(name) for name in names]
        for rt in runtimes:
            kit.start(rt, run, **options)
        self.settle()
        return runtimes

    def schedule(self, runtimes, task_id="t", **options):
        """On each node in turn."""
        subscriptions = []
        for rt in runtimes:
            subscriptions.append(rt.schedule("job", task_id, **options))
            self.clock.advance()
        return subscriptions

    def stop(self, *runtimes):
        for rt in runtimes:
            rt.stop(0)
            self.settle()

    def settle(self):
        """Have every node read the events, whoever wrote them."""
        for rt in self._runtimes:
            link_of(rt).post(lambda: None)
        self.clock.advance()

    def connect(self):
        return connect(self.url, self.namespace)

    def execute(self, statement, **values):
        """Behind the back of every node. `:namespace` and `:prefix` are theirs."""
        with self.connect() as tables:
            return tables.write(statement, **values)

    def records(self):
        """The roster and the progress of each stored task, and each request."""
        ours = "WHERE substr(key, 1, length(:prefix)) = :prefix"
        tasks = self.execute(f"SELECT key, roster, progress FROM tasc_task {ours}")
        requests = self.execute(f"SELECT key || ticket, body FROM tasc_request {ours}")
        return {key.partition("\t")[2]: tuple(rest) for key, *rest in tasks + requests}

    @contextlib.contextmanager
    def deaf(self, rt):
        """The node neither reads nor writes the store meanwhile, and its tasks go on."""
        link, is_held, go_on = link_of(rt), threading.Event(), threading.Event()
        self.clock.advance()
        link.wake = lambda: None  # Else the clock would wait for it.
        link.post(lambda: (is_held.set(), go_on.wait(PATIENCE)))
        link._doorbell._bell.send(b".")
        assert is_held.wait(PATIENCE)
        try:
            yield
        finally:
            del link.wake
            go_on.set()

    @contextlib.contextmanager
    def cut_off(self, rt):
        """It is deaf and found dead. Afterwards it has a new session."""
        link = link_of(rt)
        session = link.session
        with self.deaf(rt):
            with self.connect() as tables:
                tables.end_session(session)
            self.settle()
            yield
        self.await_new_session(rt, session)

    def await_new_session(self, rt, old):
        link = link_of(rt)
        eventually(lambda: link.session not in (None, old) and link.problem is None)
        self.settle()
