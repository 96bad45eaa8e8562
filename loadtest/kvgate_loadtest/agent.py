"""An agent plays sessions in a closed loop: each turn waits for the answer to the one before.

A `Player` decides what is sent and when, and does no I/O, so virtual time and HTTP share it.
"""

import math
from collections.abc import Callable, Generator, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from kvgate_loadtest.call import Call, Message, Result
from kvgate_loadtest.call import Script as Script
from kvgate_loadtest.caller import Caller
from kvgate_loadtest.history import History, PromptWriter
from kvgate_loadtest.session_tally import SessionTally
from kvgate_policies.request import Priority
from kvgate_policies.tuning import SDK_TIMEOUT_S

RETRY_PAUSE_S = 20.0
GIVE_UP_S = 3600.0
"""A turn that has failed for this long ends its session, so that a job ends even at a dead server."""


class Turn(NamedTuple):
    pause_s: float
    """From the end of the previous turn, or from the agent's start."""
    prompt_tokens: int
    answer_tokens: int
    kept_tokens: int | None = None
    """How much of the previous prompt and its answer this prompt begins with. None is all of both."""
    forks: Sequence[Sequence["Turn"]] = ()
    """Sessions that go on from this turn's answer, side by side. The next turn waits for them all."""


@dataclass(frozen=True, slots=True)
class Agent:
    at_s: float
    sessions: Iterable[Sequence[Turn]]
    """Played one after another. Nothing tells the server that one has ended."""
    until_s: float = math.inf
    """Nothing is sent from then on."""
    trunk_tokens: int = 0
    """The tools and system prompt, which open every session."""
    trunk_id: int = 0
    """Agents with the same id have the same trunk."""
    tenant: str = "default"
    priority: Priority = Priority.STANDARD
    streamed: bool = True
    max_tokens: int | None = None
    timeout_s: float = SDK_TIMEOUT_S


Arrival = Call | Agent | Caller


def script_of(client: Agent | Caller, serial: int, now_s: Callable[[], float], tally: SessionTally) -> Script:
    if isinstance(client, Caller):
        return client.script(serial, now_s)
    return Player(client, serial, now_s, tally).script()


class Player:
    def __init__(self, agent: Agent, serial: int, now_s: Callable[[], float], tally: SessionTally) -> None:
        self._agent, self._serial, self._now_s, self._tally = agent, serial, now_s, tally
        self._writer = PromptWriter(serial)
        self._rest_until_s = 0.0
        self._out_of_time = False
        self._session_id: str | None = None

    def script(self) -> Script:
        agent = self._agent
        self._tally.enlist(agent.until_s)
        trunk = (Message("system", agent.trunk_id, agent.trunk_tokens),)
        for number, session in enumerate(agent.sessions):
            self._session_id = f"{self._serial}-{number}"
            yield from self._session(session, trunk, opens=True)
            if self._out_of_time:
                self._tally.reach(agent.until_s)
                return

    def _session(self, turns: Sequence[Turn], history: History, *, opens: bool) -> Script:
        for turn in turns:
            result = yield from self._until_answered(self._call(turn, history), opens=opens)
            if result is None:
                return
            opens, history = False, self._writer.history_after(result)
            if turn.forks:
                yield [self._session(fork, history, opens=False) for fork in turn.forks]

    def _until_answered(self, call: Call, *, opens: bool) -> Generator[Result, None, Result | None]:
        give_up_s = call.at_s + GIVE_UP_S
        while call.at_s < self._agent.until_s:
            result = Result(call)
            yield result
            now_s, rest_s = self._now_s(), result.retry_after_s or RETRY_PAUSE_S
            self._tally.add(result, now_s, self._serial, opens=opens, rest_s=rest_s)
            if result.answered:
                return result
            call = replace(call, at_s=now_s + rest_s)
            if not result.retryable or now_s >= give_up_s:
                self._tally.abandoned += 1
                self._rest_until_s = call.at_s
                return None
        self._out_of_time = True
        return None

    def _call(self, turn: Turn, history: History) -> Call:
        agent = self._agent
        wanted_tokens = (
            turn.prompt_tokens if turn.kept_tokens is None else max(turn.kept_tokens, agent.trunk_tokens)
        )
        return Call(
            max(self._now_s(), self._rest_until_s) + turn.pause_s,
            turn.prompt_tokens,
            min(turn.answer_tokens, agent.max_tokens or turn.answer_tokens),
            tenant=agent.tenant,
            priority=agent.priority,
            streamed=agent.streamed,
            max_tokens=agent.max_tokens,
            messages=self._writer.prompt(history, wanted_tokens, turn.prompt_tokens),
            timeout_s=agent.timeout_s,
            session_id=self._session_id,
        )
