"""The smallest tasc program: a task that counts to five, or to the number that you pass."""

import itertools
import sys

import tasc


class Counter(tasc.TascBehaviour):
    def init(
        self, task_id: str, args: object, state: dict | None, interval: int | None
    ) -> tasc.InitResult:
        return ("ok", {"counter": 0}) if state is None else "nochange"

    def run(self, task_id: str, state: dict) -> tasc.RunResult:
        n = state["counter"]
        return ("continue", n, {"counter": n + 1})


if __name__ == "__main__":
    with tasc.Runtime() as rt:
        rt.start_scheduler(Counter, interval=1000, timeout=30000)
        with rt.schedule(Counter, "a", [0, 1]) as counts:
            for n in itertools.islice(counts, int(sys.argv[1]) if sys.argv[1:] else 5):
                print(n)
