"""Agents that outgrow a small pool within seconds, and cost little CPU."""

from kvgate_loadtest.agent import Agent, Turn
from kvgate_loadtest.engine.card import Card

CARD = Card(pool_tokens=16_384, context_tokens=8192, prefill_token_s=200e-6)
"""At its own speed. It keeps four of these agents."""


def agents(number, **facts):
    session = [Turn(0.3, 3200 + 40 * turn, 20) for turn in range(100)]
    return [Agent(0, [session], trunk_tokens=128, **facts) for _ in range(number)]
