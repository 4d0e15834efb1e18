"""`StateMachine`, against what `gen_statem` does in Erlang/OTP 29."""

from pathlib import Path

import pykka
import pytest

from supervisors import Child, InvalidSpec, StateMachine
from tests.waiting import PATIENCE

# A line has a script and a log. Each event that is handled takes the script's next step: a state
# to go to, and actions. The machine is sent x, y and w, and then all its timeouts pass.
RECORDED = Path(__file__).with_name("otp_machines.txt").read_text().splitlines()[1:]


class Scripted(StateMachine):
    def __init__(self, script, log):
        super().__init__()
        self.steps, self.log = enumerate(step.split() for step in script.split("; ")), log

    def init(self):
        return ("ok", "a", None)

    def on_enter(self, old, new, data):
        self.log.append(f"{old}>{new}")

    def a(self, event, data):
        return self._step(f"a:{event}")

    def b(self, event, data):
        return self._step(f"b:{event}")

    def _step(self, entry):
        self.log.append(entry)
        n, (state, *words) = next(self.steps, (0, ["keep"]))
        actions = [
            {
                "postpone": "postpone",
                "insert": ("next_event", f"i{n}{m}"),
                "zero": ("state_timeout", 0, f"z{n}{m}"),
                "long": ("state_timeout", 1, f"t{n}{m}"),
                "cancel": ("state_timeout", None, None),
            }[word]
            for m, word in enumerate(words)
        ]
        return ("keep_state", 0, actions) if state == "keep" else ("next_state", state, 0, actions)


class AsyncScripted(Scripted):
    async def b(self, event, data):
        return super().b(event, data)


class Door(StateMachine):
    def init(self):
        return ("ok", "locked", 0)

    def locked(self, event, opened):
        if event == "code":
            return ("next_state", "open", opened + 1, [("state_timeout", 10, "close")])
        return event() if callable(event) else ("keep_state", opened, [("reply", "locked")])

    def open(self, event, opened):
        if event == "close":
            return ("next_state", "locked", opened)
        return ("keep_state", opened, ["postpone"])


@pytest.mark.parametrize("kind", [Scripted, AsyncScripted])
def test_events_come_in_the_order_that_erlang_gives_them(pooled, kind):
    logs = {line: [] for line in RECORDED}
    for line, log in logs.items():
        machine = pooled.system.start(kind, line.partition(" | ")[0], log)
        for event in "xyw":
            machine.tell(event)
    for _ in range(8):
        pooled.advance(1)
    assert [" ".join(log) for log in logs.values()] == [line.partition(" | ")[2] for line in logs]


def test_a_postponed_ask_is_answered_in_the_next_state_and_the_tree_shows_the_state(pooled):
    door = (root := pooled.supervise(Child("door", Door))).child("door")
    assert (door.ask("knock"), door.ask("code")) == ("locked", None)
    knock = door.ask("knock", block=False)
    pooled.advance(9)
    assert root.tree()["door"].detail == "state open, 1 postponed"
    pooled.advance(1)
    assert (knock.get(timeout=0), root.tree()["door"].detail) == ("locked", "state locked")
    door.tell("code")
    knock = door.ask("knock", block=False)
    pooled.settle()
    root.stop()
    with pytest.raises(pykka.ActorDeadError):
        knock.get(timeout=PATIENCE)
    assert pooled.system.timers.earliest()[0] == float("inf")


@pytest.mark.parametrize(
    ("result", "said"),
    [
        (None, "locked() returned the result None: use one of"),
        (("next_sate", "open", 0), 'did you mean ("next_state", state, data[, actions])?'),
        (("next_state", "open"), 'did you mean ("next_state", state, data[, actions])?'),
        (("next_state", "opne", 0), "the state 'opne': did you mean 'open'?"),
        (("next_state", "on_stop", 0), "the state 'on_stop'"),
        (("keep_state", 0, ["postpon"]), "the action 'postpon': did you mean \"postpone\"?"),
        (("keep_state", 0, ("reply", 1)), "put them in a list"),
        (("keep_state", 0, [("state_timeout", "1s", 0)]), "use seconds"),
    ],
)
def test_a_wrong_result_is_a_crash_that_names_the_nearest_right_one(pooled, result, said):
    door = pooled.system.start(Door)
    with pytest.raises(InvalidSpec) as caught:
        door.ask(lambda: result)
    assert said in str(caught.value)
    assert not door.is_alive()


def test_the_error_of_a_postponed_event_goes_to_its_own_caller(pooled):
    (door := pooled.system.start(Door)).tell("code")
    earlier = door.ask(lambda: 1 / 0, block=False)
    assert door.ask("close") is None
    with pytest.raises(ZeroDivisionError):
        earlier.get(timeout=PATIENCE)


def test_a_stop_may_reply_and_ends_it_with_that_reason(pooled):
    root = pooled.supervise(Child("door", Door, restart="transient"))
    assert root.child("door").ask(lambda: ("stop", "normal", [("reply", "bye")])) == "bye"
    pooled.settle()
    assert root.tree()["door"].status == "stopped"
