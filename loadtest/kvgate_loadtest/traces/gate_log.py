"""Lines of the gate's request log, turned back into the calls that clients made."""

from collections import Counter, deque
from random import Random
from typing import Annotated, Literal

import msgspec

from kvgate_loadtest.call import SPAN_TOKENS, Call, Link
from kvgate_loadtest.traces.table import Row, column_key
from kvgate_policies.request import Priority

VERSION_KEY = column_key("kvgate_log")
_VERSION = 1
_FIRST_GUESS_TOKENS = 200

_Count = Annotated[int, msgspec.Meta(ge=0)]
_FanOut = Annotated[int, msgspec.Meta(ge=0, le=65_536)]


class _Line(msgspec.Struct, rename=column_key):
    arrived_at: float
    outcome: str
    prompt_tokens: _Count
    answer_tokens: _Count
    offered_prompt_tokens: _Count | None = None
    tenant: str = "default"
    priority: Literal["interactive", "standard", "batch"] = "standard"
    streamed: bool = True
    answer_limit: _Count | None = None
    prompts: _FanOut = 1
    copies: _FanOut = 1
    prompt_logprobs: int | None = None
    span_tokens: Annotated[int, msgspec.Meta(gt=0)] = SPAN_TOKENS
    prefix: list[int] = []
    session: str | None = None
    session_id: Annotated[str, msgspec.Meta(pattern=r"^[0-9a-f]{12}\Z")] | None = None
    duration_s: Annotated[float, msgspec.Meta(ge=0)] | None = None


class GateLogRows:
    def __init__(self, skipped: Counter[str]) -> None:
        self._skipped = skipped
        self._recent_answers: deque[int] = deque(maxlen=500)
        self._rng = Random(0)

    def calls(self, row: Row | None) -> list[Call]:
        """One call for each sequence that the request asked for."""
        if row is None or VERSION_KEY not in row:
            self._skipped["that are not request lines"] += 1  # a container's log has stderr mixed in
            return []
        if row[VERSION_KEY] != _VERSION:
            raise ValueError(f"log format {row[VERSION_KEY]!r}, but this kvgate reads {_VERSION}; upgrade it")
        line = msgspec.convert(row, _Line, strict=False)
        if line.outcome == "summary":
            self._skipped["that only sum up other requests"] += 1
            return []
        sequences, offered_tokens = (
            line.prompts * line.copies,
            line.offered_prompt_tokens or line.prompt_tokens,
        )
        if line.outcome == "invalid" or not offered_tokens or not sequences or line.answer_limit == 0:
            self._skipped["that asked for no generation"] += 1
            return []
        prompt_tokens = max(1, offered_tokens // line.prompts)
        call = Call(
            line.arrived_at,
            prompt_tokens,
            self._answer_tokens(line, sequences),
            _spans(line, prompt_tokens),
            line.tenant,
            Priority[line.priority.upper()],
            line.streamed,
            line.answer_limit,
            line.prompt_logprobs,
            link=Link(line.session, line.session, line.duration_s)
            if line.session and sequences == 1
            else None,
            session_id=line.session_id,
        )
        return [call] * min(sequences, 65_536)

    def _answer_tokens(self, line: _Line, sequences: int) -> int:
        """A request that was refused or cut short borrows the length of one that completed."""
        tokens = max(1, line.answer_tokens // sequences)
        if line.outcome == "completed":
            self._recent_answers.append(tokens)
            return tokens
        borrowed = max(tokens, self._rng.choice(self._recent_answers or [_FIRST_GUESS_TOKENS]))
        return min(borrowed, line.answer_limit or borrowed)


def _spans(line: _Line, prompt_tokens: int) -> tuple[int, ...]:
    """Names each of our spans by the logged hash that covers its last token."""
    hashed_tokens = min(prompt_tokens, len(line.prefix) * line.span_tokens)
    ends = range(SPAN_TOKENS, hashed_tokens + 1, SPAN_TOKENS)
    return tuple(line.prefix[(end - 1) // line.span_tokens] + end for end in ends)
