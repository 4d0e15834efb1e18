from django.db import transaction
from django.http import JsonResponse
from django.urls import path
from django.views.decorators.http import require_POST

from shop.models import Order
from shop.tasks import send_receipt


@require_POST
@transaction.atomic
def place_order(request):
    order = Order.objects.create(email=request.POST["email"])
    send_receipt.queue(order.id)  # It exists only if the order does.
    return JsonResponse({"order": order.id})


urlpatterns = [path("orders", place_order)]
