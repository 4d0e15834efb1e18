"""A task that notes when it runs."""

from datetime import UTC, datetime

import tasc

START = datetime(2025, 1, 1, tzinfo=UTC)


class Runs:
    """Starts task `a` of scheduler `timed`. The times are seconds from `START`."""

    def __init__(self, rt, clock, work=lambda _number: None, **settings):
        self.due, self.began = [], []

        def note():
            self.due.append((tasc.current().due - START).total_seconds())
            self.began.append(round(clock.time() - START.timestamp(), 6))
            work(len(self.due))

        rt.start_scheduler(tasc.periodic(note), name="timed", timeout="never", **settings)
        rt.schedule("timed", "a")
        clock.advance()


def taking(*seconds):
    """Work whose first runs take this long on the clock."""
    return lambda number: number <= len(seconds) and tasc.current().wait(seconds[number - 1])


def unread(subscription):
    messages = []
    try:
        while True:
            messages.append(subscription.get(0))
    except (TimeoutError, tasc.TaskEnded):
        return messages
