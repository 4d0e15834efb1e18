"""A web process and two workers take two orders. Each order's worker is killed as it charges."""

import contextlib
import http.client
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

HERE = Path(__file__).parent


class Shop:
    def __init__(self, folder: Path, stack: contextlib.ExitStack) -> None:
        self.ledger, self._stack = folder / "ledger", stack
        self._settings = {"TASC_STORE": f"sqlite:///{folder}/tasc.db", "PORT": "0"}
        self._settings["SHOP_LEDGER"] = str(self.ledger)
        # All of them print into one pipe, which this process reads.
        reading, self._output = os.pipe()
        self._lines = stack.enter_context(os.fdopen(reading))
        self.start(HERE / "web.py")
        self._address = self._lines.readline().strip().removeprefix("http://")
        self.workers: dict[str, subprocess.Popen[bytes]] = {}

    def start(self, *arguments: object, **settings: str) -> subprocess.Popen[bytes]:
        command = [sys.executable, *map(str, arguments)]
        environment = os.environ | self._settings | settings
        process = subprocess.Popen(
            command, env=environment, stdout=self._output, stderr=subprocess.DEVNULL
        )
        self._stack.enter_context(process)
        self._stack.callback(process.terminate)
        return process

    def start_worker(self, name: str) -> None:
        self.workers[name] = self.start("-m", "tasc", "run", HERE / "tasc.toml", TASC_NODE=name)

    def ask(self, method: str, path: str) -> str:
        with contextlib.closing(http.client.HTTPConnection(self._address)) as connection:
            connection.request(method, path)
            return connection.getresponse().read().decode()

    def follow(self, *until: str) -> str:
        """Show what the workers say, up to a line with one of these words. Returns its node."""
        for line in self._lines:
            print(line, end="")
            if any(word in line for word in until):
                return line.split()[3].rstrip(":")
        raise EOFError


def main(shop: Shop) -> None:
    shop.start_worker("ash")
    for id, item, spare in [(1, "teapot", "birch"), (2, "piano", "cedar")]:
        shop.start_worker(spare)
        shop.ask("POST", f"/orders/{id}/{item}")
        victim = shop.follow("charged")
        print(f"kill -9 {victim}")
        shop.workers[victim].kill()
        shop.follow("shipped", "released")
    for id in (1, 2):
        while (status := shop.ask("GET", f"/orders/{id}")) in ("doing", "undoing"):
            time.sleep(0.05)
        charges = len(list(shop.ledger.glob(f"charge-{id}-*")))
        print(f"order {id}: {status}, charged {charges} time{'s' * (charges != 1)}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        main(Shop(Path(folder), stack))
