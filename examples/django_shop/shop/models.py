from django.db import models


class Order(models.Model):
    email = models.EmailField()
    is_mailed = models.BooleanField(default=False)
