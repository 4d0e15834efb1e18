"""Orders that wait three days for an approval: `tasc run examples/approval.py:rt`.

A web process asks an order to `"place"` or `"approve"` itself, and gets its status back:
`tasc.Client("sqlite:///orders.db").ask("Order", 7, "approve", timeout=5)`.
"""

import tasc

rt = tasc.Runtime("sqlite:///orders.db")


@rt.job
def ship(order: int) -> None:
    print(f"order {order} is on its way")


@rt.actor
class Order(tasc.TascBehaviour[str | None]):
    """Its state is its status."""

    def on_receive(
        self, task_id: int, message: str, state: str | None
    ) -> tasc.ReceiveResult[str | None]:
        match state, message:
            case None, "place":
                tasc.current().tell(Order, task_id, "expire", delay="3d")
                state = "waiting"
            case "waiting", "approve":
                ship.using(once=task_id).queue(task_id)
                state = "approved"
            case "waiting", "expire":
                state = "expired"
        return ("reply", state, state)
