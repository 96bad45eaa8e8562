"""Events in, decisions out. After any event, call `decide`; call it again at `wake_s`."""

from random import Random

from kvgate_policies.pool import Pool, PoolId, Reading
from kvgate_policies.price import Price
from kvgate_policies.report import Report
from kvgate_policies.scratch import ScratchLimits
from kvgate_policies.settings import Settings
from kvgate_policies.ticket import Decision, Outcome, Ticket, Usage


class Scheduler:
    wake_s: float | None
    """When `decide` is next due if no event comes first."""

    def __init__(self, settings: Settings, rng: Random) -> None: ...

    def configure(self, settings: Settings) -> None:
        """Take new settings, keeping every request and all that was learned."""

    def open_pool(self, pool_id: PoolId, pool: Pool, now_s: float) -> None:
        """A pool can serve: first seen, back from a fault, or measured again."""

    def close_pool(self, pool_id: PoolId, now_s: float) -> None:
        """Start nothing more on a pool. Its requests keep their leases until released."""

    def remove_pool(self, pool_id: PoolId, now_s: float) -> None:
        """Close a pool for good, and forget it once its last request has gone."""

    def limit_scratch(self, pool_id: PoolId, limits: ScratchLimits) -> None:
        """Say what memory there is outside the pool. It may come before `open_pool`."""

    def observe(self, pool_id: PoolId, reading: Reading, now_s: float) -> None:
        """Correct the books by a fresh scrape."""

    def is_busy(self, pool_id: PoolId) -> bool:
        """Whether the pool has requests, and so is worth scraping often."""

    def has_ample_room(self, ticket: Ticket, now_s: float) -> bool:
        """Whether the ticket would start at once, so that an upper bound will do for its price."""

    def partition(self, ticket: Ticket) -> list[range]:
        """The runs of its prompts to submit as separate tickets; one run if it needs no split."""

    def submit(self, ticket: Ticket, now_s: float) -> None:
        """Queue a ticket. It will get one `Start` or one `Refuse`, perhaps after some `Warm`s."""

    def reprice(self, ticket: Ticket, price: Price, now_s: float) -> None:
        """Replace a bound by the exact count. Harmless after release."""

    def warmed(self, ticket: Ticket, now_s: float, *, ok: bool, cached_tokens: int | None = None) -> None:
        """The slice of a `Warm` has come back, with its cache hit if the engine told."""

    def first_token(self, ticket: Ticket, now_s: float) -> None:
        """A stream's prefill has ended. From here on, the relay adds to `ticket.events`."""

    def requeue(self, ticket: Ticket, now_s: float) -> None:
        """A started request never reached its engine: free its lease and let it wait again."""

    def release(self, ticket: Ticket, outcome: Outcome, now_s: float, usage: Usage | None = None) -> None:
        """The request is over, in whatever state it was. Harmless to repeat."""

    def refuse_waiters(self, now_s: float) -> None:
        """Tell all that have not started to retry elsewhere, as the gate is stopping."""

    def decide(self, now_s: float) -> list[Decision]:
        """Check and reserve in one step. The caller carries the decisions out."""

    def report(self, now_s: float) -> Report: ...

    def check_invariants(self) -> None: ...
