"""An order whose last step fails, so the steps before it are undone, latest first."""

import tasc


def reserve(item: str) -> str:
    print(f"reserved {item}")
    return item


def release(item: str) -> None:
    print(f"released {item}")


def charge(item: str, cents: int) -> int:
    print(f"charged {cents} cents for {item}")
    return cents


def refund(cents: int) -> None:
    print(f"refunded {cents} cents")


def ship(item: str) -> None:
    print(f"shipping {item}, attempt {tasc.current().attempt}")
    raise ConnectionError("the courier does not answer")


if __name__ == "__main__":
    with tasc.Pool(size=5) as pool:
        with pool.group(on_error="undo") as order:
            # A job as an argument is waited for, and its result is passed.
            stock = order.queue(reserve, args=("a teapot",), undo=release)
            paid = order.queue(charge, args=(stock, 2500), undo=refund)
            order.queue(ship, args=(stock,), after=paid, retries=1)
        try:
            order.result()
        except tasc.GroupFailed as failure:
            print(failure)
