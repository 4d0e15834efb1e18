"""A device manager: names, groups, state machines, async actors and a supervisor that ends itself.

Run it with: python examples/device_manager.py
"""

import asyncio

from supervisors import Actor, Child, Registry, StateMachine, Supervisor, send_interval, sibling

registry = Registry()


class Sensor(StateMachine):
    def __init__(self, name):
        super().__init__()
        self.name = name

    def init(self):
        return ("ok", "connecting", 20.0, [("state_timeout", 0.1, "connected")])

    def on_enter(self, old, new, degrees):
        registry.publish("status", f"{self.name} is {new}")

    def connecting(self, event, degrees):
        if event == "connected":
            return ("next_state", "online", degrees)
        return ("keep_state", degrees, ["postpone"])  # Its caller waits until it is online.

    def online(self, event, degrees):
        if event == "read":
            return ("keep_state", degrees + 0.5, [("reply", degrees)])
        raise ValueError(f"{self.name} got a garbled frame")


class Display(Actor):
    max_mailbox = 100

    def on_start(self):
        registry.register("display", self.actor_ref)
        registry.join("status", self.actor_ref)

    def on_receive(self, line):
        print(line)


class Survey(Actor):
    """Reads all sensors three times, and then its work, and so the tree's, is done."""

    def __init__(self, *sensors):
        super().__init__()
        self.sensors, self.rounds = sensors, 0

    def on_start(self):
        send_interval(0.5, self.actor_ref, "tick")

    async def on_receive(self, _tick):
        readings = await asyncio.gather(*(each.ask("read", block=False) for each in self.sensors))
        registry.publish("status", f"readings: {readings}")
        self.rounds += 1
        if self.rounds == 1:
            self.sensors[0].tell("\x00")  # It crashes, and the ref follows its successor.
        elif self.rounds == 3:
            await registry.ref("display").ask("the survey is done", block=False)
            self.exit("normal")


rooms = ["attic", "cellar"]
root = Supervisor.start(
    [
        Child("display", Display),
        *(Child(room, Sensor, (room,), start_seconds=5) for room in rooms),
        Child("survey", Survey, [*map(sibling, rooms)], restart="transient", significant=True),
    ],
    auto_shutdown="any_significant",
)
print(root.tree())
root.wait()
