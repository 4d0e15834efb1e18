from django.core.mail import send_mail
from django.tasks import task

from shop.models import Order
from tasc.django import rt


@rt.job(pool="mail", retries=5)
def send_receipt(order_id: int) -> None:
    order = Order.objects.get(id=order_id)
    send_mail(f"Receipt for order {order.id}", "Thank you.", "shop@example.com", [order.email])
    Order.objects.filter(id=order_id).update(is_mailed=True)


@rt.every("1s")
def count_unmailed() -> str:
    return f"{Order.objects.filter(is_mailed=False).count()} receipts to send"


@task
async def count_orders(email: str) -> int:
    return await Order.objects.filter(email=email).acount()
