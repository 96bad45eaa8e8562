"""What a gate and the store tell each other about one tenant."""

from msgspec import Struct

PLACES, REQUESTS, TOKENS = "places", "requests", "tokens"
"""What is counted: requests at once, and the two buckets."""


class Want(Struct):
    amount: float
    ceiling: float
    """It fits if no more than this is in use."""


class BucketReport(Struct):
    per_minute: int
    taken: float
    """Since the last report, beside what the store took for claims. A refund is negative."""
    used: float
    """By all gates, as far as this one knows."""


class Report(Struct):
    places: int = 0
    """All that this gate holds, so that a lost report leaves nothing behind."""
    buckets: dict[str, BucketReport] = {}
    claims: list[dict[str, Want]] = []
    is_joining: bool = False


class Totals(Struct):
    before: dict[str, float]
    """In use before the claims: in each bucket by all gates, and of the places by the others."""
    taken: dict[str, float]
    """For the claims that fitted."""


class StoreError(Exception):
    """Says why the store cannot be used, and never holds a password."""
