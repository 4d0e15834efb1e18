"""What a node knows of the others: who is alive, what they declare, and how far it has read them.

It does no I/O.
"""

from collections.abc import Iterable, Mapping, Sequence
from typing import Literal, NamedTuple

NODE, CLIENTS = "node", "clients"
"""What a writer's id starts with. It has only letters and digits, to be a key in SQLite's JSON."""
BUSY_LEASES = 12
"""A node that holds its lock may be paused, or in a call that holds the GIL, for this many."""
KEPT_SECONDS = 600.0
"""How long the events of an ended session are kept."""


class Session(NamedTuple):
    """A row of `SESSIONS`."""

    id: str
    name: str
    turn: int
    declared: int
    """It rises whenever the session declares or withdraws a scheduler."""
    expires: float
    holds_lock: bool
    leases_late: float
    has_lost_lock: bool
    ended_ago: float | None
    has_orphans: int | None

    @property
    def is_node(self) -> bool:
        return not self.id.startswith(CLIENTS)

    @property
    def is_open(self) -> bool:
        return self.ended_ago is None

    @property
    def is_alive(self) -> bool:
        patience = BUSY_LEASES - 1 if self.holds_lock else 0
        return self.is_open and not self.has_lost_lock and self.leases_late <= patience

    @property
    def is_prompt(self) -> bool:
        """Only such a one is given more work."""
        return self.is_alive and self.leases_late <= 0


class Declared(NamedTuple):
    """A row of `DECLARATIONS`."""

    scheduler: str
    session: str
    is_withdrawn: int
    settings: str


class Peers:
    """The nodes of a namespace at one moment, this one among them, the oldest first."""

    def __init__(
        self,
        sessions: Sequence[Session] = (),
        catalog: Iterable[Declared] = (),
        made_from: object = None,
    ) -> None:
        self.made_from = made_from
        self.names = {each.id: each.name for each in sessions if each.is_alive}
        self.prompt = [each.id for each in sessions if each.is_prompt]
        self.last_settings: dict[str, str] = {}
        """Of each scheduler: those of its oldest live node, or else the last that were declared."""
        self._settings: dict[str, dict[str, str]] = {}
        ages = {session: age for age, session in enumerate(self.names)}
        for each in sorted(catalog, key=lambda each: ages.get(each.session, len(ages))):
            self.last_settings.setdefault(each.scheduler, each.settings)
            if each.session in ages and not each.is_withdrawn:
                self._settings.setdefault(each.scheduler, {})[each.session] = each.settings

    def is_served(self, scheduler: str) -> bool:
        return scheduler in self._settings

    def declarers(self, scheduler: str) -> list[str]:
        """The prompt ones. The first is the scheduler's heir, which loads its tasks."""
        return [each for each in self._settings.get(scheduler, ()) if each in self.prompt]

    def settings_of(self, scheduler: str) -> set[str]:
        return set(self._settings.get(scheduler, {}).values())

    def agree_on(self, scheduler: str) -> bool:
        return len(self.settings_of(scheduler)) == 1

    def names_of(self, sessions: Iterable[str]) -> tuple[str, ...]:
        return tuple(self.names[each] for each in sessions if each in self.names)


class Gap(OSError):
    """The events do not go on from where this node stopped reading."""

    def __init__(self, cause: Literal["restored", "trimmed"]) -> None:
        super().__init__("its events no longer go on from where this node was")
        self.cause = cause


class Cursors:
    """The last turn that this node has read of each writer. A writer's turns count up by one."""

    def __init__(self, sessions: Iterable[Session]) -> None:
        self.turns = {each.id: each.turn for each in sessions}
        self.is_in_doubt = False
        """True while a turn is only partly acted on."""
        self._finished: set[str] = set()

    def check_writers(self, sessions: Sequence[Session], seconds_away: float) -> None:
        """Raises `Gap` if one has gone back, or was purged with turns that may be unread."""
        if self.is_in_doubt:
            raise Gap("trimmed")
        turns = {each.id: each.turn for each in sessions}
        if any(turn < self.turns.get(writer, 0) for writer, turn in turns.items()):
            raise Gap("restored")
        for writer in self.turns.keys() - turns:
            if writer not in self._finished:
                raise Gap("trimmed" if seconds_away > KEPT_SECONDS else "restored")
            del self.turns[writer]
            self._finished.remove(writer)

    def advance(self, writer: str, turn: int) -> None:
        """Raises `Gap`."""
        if turn != self.turns.get(writer, 0) + 1:
            raise Gap("trimmed")
        self.turns[writer] = turn

    def check_caught_up(self, sessions: Iterable[Session]) -> None:
        """Once there is no more to read. Raises `Gap`."""
        for each in sessions:
            if each.turn > self.turns.setdefault(each.id, 0):
                raise Gap("trimmed")
            if not each.is_open and each.is_node:
                self._finished.add(each.id)


def spread(
    own: str, loads: Mapping[str, int], heirs: Mapping[str, Sequence[str]]
) -> dict[str, str]:
    """Which of a node's tasks it hands to whom. `heirs` has the sessions that could run each."""
    left, moves = dict(loads), {}
    fair_share = sum(loads.values()) / len(loads)
    for key, able in sorted(heirs.items()):
        heir = min((each for each in able if each in left), key=left.__getitem__, default=own)
        if left[own] > fair_share and left[own] > left[heir] + 1:
            moves[key] = heir
            left[own] -= 1
            left[heir] += 1
    return moves
