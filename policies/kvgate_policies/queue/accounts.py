"""The engine time that each tenant has had in each class, over all the models and adapters of a pool.

It is counted in rounds, by weight. Within a tenant, sessions' turns and all else take rounds in turn too, so
that a chat does not queue behind its own team's agents.
"""

from dataclasses import dataclass
from functools import lru_cache

from kvgate_policies.request import Line, Priority, Request

_MAX_ACCOUNTS = 4096

AccountId = tuple[Priority, str]


@dataclass(slots=True)
class Account:
    rounds: float = 0.0
    starts: int = 0
    turns_lead: float = 0.0
    """How much more its sessions have had than its other requests, up to a round either way."""


def account_id(request: Request) -> AccountId:
    return request.priority, request.tenant.name


class Accounts:
    def __init__(self) -> None:
        self.round = dict.fromkeys(Priority, 0)
        """Of the least served tenant that waits."""
        self._account = lru_cache(_MAX_ACCOUNTS)(lambda id: Account())

    def __getitem__(self, id: AccountId) -> Account:
        account = self._account(id)
        account.rounds = max(account.rounds, self.round[id[0]] - 1)  # absence earns one round and no more
        return account

    def charge(self, request: Request, engine_s: float) -> None:
        account, rounds = self[account_id(request)], engine_s / request.estimate.round_s
        account.rounds += rounds / request.tenant.weight
        lead = account.turns_lead + (rounds if request.estimate.line is Line.TURN else -rounds)
        account.turns_lead = min(max(lead, -1.0), 1.0)
