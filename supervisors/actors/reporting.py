"""The log records that pykka would write."""

import logging

from supervisors.actors.pykka_compat import pykka_logger
from supervisors.log import report_broken_handler
from supervisors.text import formattable


def tell_pykka(level: int, message: str, subject: object, error: BaseException) -> None:
    """A handler that raises must not cut a crash short."""
    try:
        if pykka_logger.isEnabledFor(level):
            pykka_logger.log(level, message, subject, exc_info=formattable(error))
    except Exception as failure:
        report_broken_handler(message.partition(" %s")[0], failure)


def reaches_a_handler(logger: logging.Logger | None) -> bool:
    while logger is not None:
        if any(not isinstance(handler, logging.NullHandler) for handler in logger.handlers):
            return True
        logger = logger.parent if logger.propagate else None
    return False
