"""What users' functions take."""

import inspect
import sys
from collections.abc import Callable
from typing import Any


def signature_of(function: Callable[..., Any], follow_wrapped: bool = False) -> inspect.Signature:
    """Its annotations may name what is defined later, or is imported only for a type checker."""
    if sys.version_info >= (3, 14):  # It evaluates them here, and by default they must all exist.
        from annotationlib import Format

        return inspect.signature(
            function, follow_wrapped=follow_wrapped, annotation_format=Format.FORWARDREF
        )
    return inspect.signature(function, follow_wrapped=follow_wrapped)
