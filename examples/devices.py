"""Devices that raise an alarm when they go quiet: `tasc run examples/devices.py:rt`.

Any process can report a reading:
`tasc.Client("sqlite:///devices.db").tell("Device", "boiler", 61.5)`.
"""

import tasc

rt = tasc.Runtime("sqlite:///devices.db")


@rt.job
def raise_alarm(device: str, last_reading: float) -> None:
    print(f"{device} has gone quiet; its last reading was {last_reading}")


@rt.actor
class Device(tasc.TascBehaviour[float]):
    """Its state is its last reading."""

    def on_receive(self, task_id: str, message: float, state: float) -> tasc.ReceiveResult[float]:
        return ("reschedule", message, "5m")  # Each reading puts the alarm off.

    def run(self, task_id: str, state: float) -> tasc.RunResult[float]:
        raise_alarm.using(once=tasc.current().key).queue(task_id, state)
        return ("continue", state)
