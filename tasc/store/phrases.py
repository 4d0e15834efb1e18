"""Parts of statements that take their rows as one JSON parameter."""

NOW = "coalesce(CAST(:now AS DOUBLE PRECISION), {began})"
"""The store's clock, unless a manual one stands in."""


def each(parameter: str) -> str:
    """The rows of a JSON array, as the table `w`."""
    return f"{{each}}(CAST(CAST(:{parameter} AS TEXT) AS {{json}})) AS w"


def text(index: int) -> str:
    return f"(w.value ->> {index})"


def whole(index: int) -> str:
    return f"CAST(w.value ->> {index} AS INTEGER)"


def real(index: int) -> str:
    return f"CAST(w.value ->> {index} AS DOUBLE PRECISION)"


def uuid(index: int) -> str:
    return f"CAST(w.value ->> {index} AS {{id}})"


def among(select: str) -> str:
    return f"{{among}} {select}))"
