"""A job's answer in each generating API's own shape, whole or as server-sent events."""

import time
from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from itertools import accumulate
from typing import Any

import msgspec

from kvgate_loadtest.engine.bodies import ApiError, Sampling, StreamOptions
from kvgate_loadtest.engine.job import Choice, Job, Token
from kvgate_loadtest.engine.model import END_OF_TURN, Tokenizer

VERSION = "0.35.0"
_FINGERPRINT = f"vllm-{VERSION}-simulated"
_DONE = b"data: [DONE]\n\n"

Json = dict[str, Any]


def _data(payload: Json) -> bytes:
    return b"data: %b\n\n" % msgspec.json.encode(payload)


def _event(kind: str, **fields: object) -> bytes:
    return b"event: %b\n%b" % (kind.encode(), _data({"type": kind, **fields}))


@dataclass
class Reply(ABC):
    job: Job
    body: Sampling
    id: str
    model: str
    tells_cached_tokens: bool
    created: int = field(default_factory=lambda: int(time.time()))

    def opening(self) -> bytes:
        """What a stream says before the engine has done anything."""
        return b""

    @abstractmethod
    def frames(self, token: Token) -> bytes: ...

    @abstractmethod
    def closing(self) -> bytes: ...

    @abstractmethod
    def failure(self, error: ApiError) -> bytes: ...

    @abstractmethod
    def whole(self) -> Json: ...


class _ChoicesReply(Reply):
    chunk_object: str
    whole_object: str

    def closing(self) -> bytes:
        if not self._options.include_usage:
            return _DONE
        usage = {"usage": self._usage(), "system_fingerprint": _FINGERPRINT}
        return _data(self._head(self.chunk_object) | {"choices": []} | usage) + _DONE

    def failure(self, error: ApiError) -> bytes:
        return _data(error.envelope) + _DONE

    def whole(self) -> Json:
        choices = [
            {
                "index": choice.index,
                "logprobs": None,
                "finish_reason": choice.finish_reason,
                "stop_reason": None,
            }
            | self._content(choice)
            for choice in self.job.choices
        ]
        tail = {"choices": choices, "system_fingerprint": _FINGERPRINT, "usage": self._usage()}
        return self._head(self.whole_object) | tail

    @abstractmethod
    def _content(self, choice: Choice) -> Json: ...

    @property
    def _options(self) -> StreamOptions:
        return self.body.stream_options or StreamOptions()

    def _head(self, kind: str) -> Json:
        return {"id": self.id, "object": kind, "created": self.created, "model": self.model}

    def _chunk(self, choice: Choice, content: Json, finish_reason: str | None, tokens: int) -> bytes:
        chunk = self._head(self.chunk_object)
        chunk["choices"] = [
            {"index": choice.index, **content, "logprobs": None, "finish_reason": finish_reason}
        ]
        if self._options.include_usage and self._options.continuous_usage_stats:
            chunk["usage"] = token_usage(len(choice.prompt), tokens)
        if finish_reason is not None and not self._options.include_usage:
            chunk["system_fingerprint"] = _FINGERPRINT
        return _data(chunk)

    def _usage(self) -> Json:
        usage = token_usage(self.job.prompt_tokens, self.job.answer_tokens)
        if self.tells_cached_tokens:
            usage["prompt_tokens_details"] = {"cached_tokens": self.job.cached_tokens}
        return usage


class ChatReply(_ChoicesReply):
    chunk_object = "chat.completion.chunk"
    whole_object = "chat.completion"

    def frames(self, token: Token) -> bytes:
        frames = b""
        if token.position == 0:
            frames = self._chunk(token.choice, {"delta": {"role": "assistant", "content": ""}}, None, 0)
        delta = {"delta": {"content": token.text}}
        return frames + self._chunk(token.choice, delta, token.finish_reason, token.position + 1)

    def _content(self, choice: Choice) -> Json:
        return {"message": {"role": "assistant", "content": choice.text, "refusal": None}}


@dataclass
class CompletionReply(_ChoicesReply):
    chunk_object = whole_object = "text_completion"

    tokenizer: Tokenizer = field(kw_only=True)
    echo: bool = False
    only_echo: bool = False
    """`max_tokens` was 0: one token is generated and counted, but not shown."""
    logprobs: bool = False

    def frames(self, token: Token) -> bytes:
        text = "" if self.only_echo else token.text
        if self.echo and token.position == 0:
            text = self.tokenizer.decode(token.choice.prompt) + text
        return self._chunk(token.choice, {"text": text}, token.finish_reason, token.position + 1)

    def _content(self, choice: Choice) -> Json:
        echoed = self.tokenizer.decode(choice.prompt) if self.echo else ""
        content: Json = {"text": echoed + ("" if self.only_echo else choice.text), "prompt_logprobs": None}
        if self.body.prompt_logprobs is not None:
            content["prompt_logprobs"] = [None] + [
                {str(token): {"logprob": -1.0, "rank": 1, "decoded_token": self.tokenizer.decode([token])}}
                for token in choice.prompt[1:]
            ]
        if self.logprobs:
            content["logprobs"] = self._logprobs(choice)
        return content

    def _logprobs(self, choice: Choice) -> Json:
        texts = [self.tokenizer.decode([token]) for token in choice.prompt] if self.echo else []
        if not self.only_echo:
            texts += (
                choice.text_at(position) or END_OF_TURN for position in range(choice.sequence.generated)
            )
        unscored: list[Any] = [None] * self.echo
        return {
            "text_offset": list(accumulate(map(len, texts[:-1]), initial=0)),
            "token_logprobs": unscored + [-1.0] * (len(texts) - self.echo),
            "tokens": texts,
            "top_logprobs": unscored + [{text: -1.0} for text in texts[self.echo :]],
        }


class MessagesReply(Reply):
    def frames(self, token: Token) -> bytes:
        frames = b""
        if token.position == 0:
            frames = _event("message_start", message=self._message([], None, 0))
            frames += _event("content_block_start", content_block={"type": "text", "text": ""}, index=0)
        if token.text:
            frames += _event("content_block_delta", delta={"type": "text_delta", "text": token.text}, index=0)
        return frames

    def closing(self) -> bytes:
        message = self.whole()
        delta = {"stop_reason": message["stop_reason"], "stop_sequence": None}
        return (
            _event("content_block_stop", index=0)
            + _event("message_delta", delta=delta, usage=message["usage"])
            + _event("message_stop")
        )

    def failure(self, error: ApiError) -> bytes:
        return _event("error", error={"type": "internal_error", "message": str(error)})

    def whole(self) -> Json:
        choice = self.job.choices[0]
        stop_reason = "end_turn" if choice.stops else "max_tokens"
        return self._message([{"type": "text", "text": choice.text}], stop_reason, self.job.answer_tokens)

    def _message(self, content: list[Json], stop_reason: str | None, tokens: int) -> Json:
        return {
            "id": self.id,
            "type": "message",
            "role": "assistant",
            "content": content,
            "model": self.model,
            "stop_reason": stop_reason,
            "usage": {"input_tokens": self.job.prompt_tokens, "output_tokens": tokens},
        }


@dataclass
class ResponsesReply(Reply):
    turns: list[Json] = field(default_factory=list)
    """The conversation before this answer, for a later request to continue."""
    _events: int = 0

    def opening(self) -> bytes:
        response = self._response("in_progress")
        return self._event("created", response=response) + self._event("in_progress", response=response)

    def frames(self, token: Token) -> bytes:
        frames = b""
        if token.position == 0:
            frames = self._event("output_item.added", item=self._item("in_progress", []), output_index=0)
            frames += self._part_event("content_part.added", part=self._part(""))
        if token.text:
            frames += self._part_event("output_text.delta", delta=token.text, logprobs=[])
        return frames

    def closing(self) -> bytes:
        response, text = self.whole(), self.job.choices[0].text
        return (
            self._part_event("output_text.done", text=text, logprobs=[])
            + self._part_event("content_part.done", part=self._part(text))
            + self._event("output_item.done", item=response["output"][0], output_index=0)
            + self._event(response["status"], response=response)
        )

    def failure(self, error: ApiError) -> bytes:
        return b""  # The stream just breaks off.

    def whole(self) -> Json:
        job, choice = self.job, self.job.choices[0]
        if not job.finished:
            return self._response("queued")
        if job.answer_tokens < choice.sequence.answer_tokens:
            return self._response("cancelled")
        status = "completed" if choice.stops else "incomplete"
        return self._response(status) | {
            "incomplete_details": None if choice.stops else {"reason": "max_output_tokens"},
            "output": [self._item(status, [self._part(choice.text)])],
            "usage": {
                "input_tokens": job.prompt_tokens,
                "input_tokens_details": {"cached_tokens": job.cached_tokens},
                "output_tokens": job.answer_tokens,
                "output_tokens_details": {"reasoning_tokens": 0},
                "total_tokens": job.prompt_tokens + job.answer_tokens,
            },
        }

    def _response(self, status: str) -> Json:
        return {
            "id": self.id,
            "created_at": self.created,
            "incomplete_details": None,
            "model": self.model,
            "object": "response",
            "output": [],
            "parallel_tool_calls": True,
            "tool_choice": "none",
            "tools": [],
            "status": status,
            "usage": None,
        }

    def _item(self, status: str, content: list[Json]) -> Json:
        return {
            "id": f"msg_{self.id}",
            "content": content,
            "role": "assistant",
            "status": status,
            "type": "message",
        }

    @staticmethod
    def _part(text: str) -> Json:
        return {"annotations": [], "text": text, "type": "output_text"}

    def _part_event(self, kind: str, **fields: object) -> bytes:
        return self._event(kind, content_index=0, item_id=f"msg_{self.id}", output_index=0, **fields)

    def _event(self, kind: str, **fields: object) -> bytes:
        self._events += 1
        return _event(f"response.{kind}", **fields, sequence_number=self._events - 1)


def token_usage(prompt_tokens: int, answer_tokens: int) -> Json:
    total = prompt_tokens + answer_tokens
    return {"prompt_tokens": prompt_tokens, "total_tokens": total, "completion_tokens": answer_tokens}
