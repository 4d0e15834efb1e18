"""Three processes schedule one task. Its owner is killed, twice, and the count goes on."""

import multiprocessing
import tempfile
from multiprocessing.connection import Connection

import tasc


class Counter(tasc.TascBehaviour):
    def init(
        self, task_id: str, args: object, state: int | None, interval: int | None
    ) -> tasc.InitResult:
        return ("ok", 1) if state is None else "nochange"

    def run(self, task_id: str, state: int) -> tasc.RunResult:
        return ("continue", (state, tasc.current().node), state + 1)


def node(name: str, store: str, parent: Connection) -> None:
    """Every node runs the same code, and gets every message, whichever node ran the task."""
    with tasc.Runtime(store, node=name) as rt:
        rt.start_scheduler(Counter, interval="200ms", timeout="5s")
        with rt.schedule(Counter, "shared") as counts:
            for message in counts:
                parent.send(message)


def main(store: str) -> None:
    nodes, pipes = {}, []
    spawning = multiprocessing.get_context("spawn")
    try:
        for name in ("ash", "birch", "cedar"):
            heard, parent = spawning.Pipe(duplex=False)
            nodes[name] = spawning.Process(target=node, args=(name, store, parent))
            nodes[name].start()
            parent.close()
            pipes.append(heard)  # A node ends if its pipe closes.
            heard.poll(None)  # It has joined, so the next node will stand behind it.
            print(f"{name} has joined")

        for name, process in nodes.items():
            runs = 0
            while runs < 3:
                count, owner = heard.recv()  # From cedar, which outlives the others.
                print(f"  {count:>2}  counted by {owner}")
                runs += owner == name
            if name != "cedar":
                print(f"kill -9 {name}")
                process.kill()
    finally:
        for process in nodes.values():
            process.kill()
            process.join()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(f"sqlite:///{folder}/tasc.db")
