"""A plain pykka program, put under a two-level supervision tree.

Run it with `python examples/supervised_pykka.py`. The actors know nothing of supervision. Two
crashes are staged, and their tracebacks go to stderr.
"""

import pykka

from supervisors import Child, Supervisor, sibling


class Ledger(pykka.ThreadingActor):
    """Holds the state worth keeping, so it sits above the parts that may crash."""

    def __init__(self) -> None:
        super().__init__()
        self.total = 0

    def add(self, cents: int) -> None:
        self.total += cents


class Prices(pykka.ThreadingActor):
    def __init__(self) -> None:
        super().__init__()
        self._cents = {"tea": 250, "cake": 400}

    def of(self, item: str) -> int:
        return self._cents[item]

    def update(self, item: str, text: str) -> None:
        self._cents[item] = int(text)


class Till(pykka.ThreadingActor):
    def __init__(self, prices: pykka.ActorRef[Prices]) -> None:
        super().__init__()
        self._prices = prices.proxy()

    def ring_up(self, item: str) -> int:
        return self._prices.of(item).get()


def main() -> None:
    shop = [Child("prices", Prices), Child("till", Till, args=(sibling("prices"),))]
    root = Supervisor.start(
        [
            Child("ledger", Ledger),
            Child("shop", Supervisor, args=(shop,), kwargs={"strategy": "rest_for_one"}),
        ]
    )
    try:
        # These proxies follow their actors across restarts.
        ledger = root.child("ledger").proxy()
        prices = root.child("shop").child("prices").proxy()
        till = root.child("shop").child("till").proxy()

        ledger.add(till.ring_up("tea").get())

        till.ring_up.defer("coffee")  # Crashes the till alone.
        ledger.add(till.ring_up("cake").get())

        prices.update.defer("tea", "two fifty")  # Crashes the prices, and the till restarts too.
        print("tea still costs", prices.of("tea").get())
        ledger.add(till.ring_up("tea").get())

        print("takings:", ledger.total.get())
        print(root.tree())
    finally:
        root.stop()


if __name__ == "__main__":
    main()
