"""Agents for the rig. A pool of 60,000 tokens holds five histories of 10,000."""

from itertools import count

from kvgate_policies.cost import Cost, Prompt
from kvgate_policies.request import Request, Wait
from kvgate_policies.settings import SessionSettings
from tests.scheduler.rig import A, Rig, pool

TOOLS = [-n for n in range(1, 9)]
PATIENT = SessionSettings(max_wait_s=100)
_fresh_hashes = count(1)


class Client:
    """An agent, whose prompts open with the same tools as every other's."""

    def __init__(self, rig, tokens=10_000, history=TOOLS, **facts):
        self.rig, self.facts, self.hashes, self.turn = rig, facts, list(history), None
        self.turns = 0
        self.grow(tokens - 64 * len(history))

    def grow(self, tokens):
        self.hashes += [next(_fresh_hashes) for _ in range(tokens // 64)]

    def next_turn(self, new_tokens=64):
        self.grow(new_tokens)
        self.turns += bool(new_tokens)
        cost = Cost([Prompt(64 * len(self.hashes) + self.turns, list(self.hashes))], 1, 1)
        self.turn = Request("m", "chat", cost, self.rig.now_s, **self.facts)
        return self.turn

    def send(self, new_tokens=64):
        self.rig.scheduler.submit(self.next_turn(new_tokens), self.rig.now_s)
        self.rig.settle()
        return self.turn

    @property
    def is_held(self):
        return self.turn.is_queued and self.turn.waits_for is Wait.SESSION


def work(rig, clients, seconds, new_tokens=0):
    """Each takes a turn a second, unless its last still waits. With no new tokens it rewrites its end."""
    for _ in range(seconds):
        for client in clients:
            if client.turn is None or not client.turn.is_queued:
                if client.turn:
                    rig.finish(client.turn)
                    del client.hashes[len(client.hashes) - (not new_tokens) :]
                client.send(new_tokens or 64)
            if client.turn in rig.started:
                rig.finish(client.turn)
        rig.wait(1)


def full_pool(pools=None, *, residents=5, facts=None, **settings):
    rig = Rig(pools or {A: pool(60_000)}, **{"sessions": PATIENT, **settings})
    rig.teach_speed()
    clients = [Client(rig, **(facts or {})) for _ in range(residents)]
    work(rig, clients, 4)
    return rig, clients
