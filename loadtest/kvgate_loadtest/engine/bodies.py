"""The request fields that the simulated engine acts on. Like vLLM, it coerces loosely and skips the rest."""

from typing import Annotated, Any, TypeVar

import msgspec
from msgspec import Meta, Struct

_MOST_COPIES = 16_384
_ANTHROPIC_KINDS = {400: "invalid_request_error", 404: "not_found_error"}

Texts = str | list[Any]
Turns = list[dict[str, Any]]


class ApiError(Exception):
    def __init__(self, status: int, kind: str, message: str, param: str | None = None) -> None:
        super().__init__(message)
        self.status, self.kind = status, kind
        self.envelope = {"error": {"message": message, "type": kind, "param": param, "code": status}}
        anthropic_kind = _ANTHROPIC_KINDS.get(status, "api_error")
        self.anthropic_envelope = {"type": "error", "error": {"type": anthropic_kind, "message": message}}


def bad_request(message: str, param: str | None = None) -> ApiError:
    return ApiError(400, "BadRequestError", message, param)


def engine_died() -> ApiError:
    return ApiError(500, "InternalServerError", "The engine has died.")


class Body(Struct, kw_only=True):
    model: str | None = None
    priority: int = 0
    cache_salt: str | None = None
    truncate_prompt_tokens: Annotated[int, Meta(ge=-1)] | None = None


class StreamOptions(Struct):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None


class Extras(Struct):
    stop_after: int | None = None
    """Stands for the model's own decision to stop."""


class Sampling(Body, kw_only=True):
    n: Annotated[int, Meta(ge=1, le=_MOST_COPIES)] | None = None
    max_tokens: int | None = None
    min_tokens: int = 0
    ignore_eos: bool = False
    prompt_logprobs: int | None = None
    stream: bool | None = None
    stream_options: StreamOptions | None = None
    vllm_xargs: Extras | None = None


class ChatBody(Sampling, kw_only=True):
    messages: Turns
    tools: list[Any] | None = None
    add_generation_prompt: bool = True
    max_completion_tokens: int | None = None
    echo: bool = False
    top_logprobs: int | None = 0


class CompletionBody(Sampling, kw_only=True):
    prompt: Texts
    echo: bool | None = None
    logprobs: int | None = None


class Transfer(Struct):
    prompt_token_ids: list[int] | None = None
    """Run in place of the input."""


class ResponsesBody(Sampling, kw_only=True):
    input: str | Turns
    instructions: str | None = None
    tools: list[Any] | None = None
    max_output_tokens: int | None = None
    previous_response_id: str | None = None
    request_id: str | None = None
    store: bool | None = True
    background: bool | None = None
    kv_transfer_params: Transfer | None = None


class MessagesBody(Sampling, kw_only=True):
    messages: Turns
    system: Texts | None = None
    tools: list[Any] | None = None


class EmbeddingBody(Body, kw_only=True):
    input: Texts | None = None
    messages: Turns | None = None
    encoding_format: str = "float"


class PairsBody(Body, kw_only=True):
    """Score and rerank, in each of their spellings."""

    text_1: str | list[str] | None = None
    text_2: str | list[str] | None = None
    query: str | None = None
    queries: str | list[str] | None = None
    documents: str | list[str] | None = None
    top_n: int | None = None


class TokenizeBody(Body, kw_only=True):
    prompt: str | None = None
    messages: Turns | None = None
    tools: list[Any] | None = None
    add_generation_prompt: bool = True


class DetokenizeBody(Body, kw_only=True):
    tokens: list[int]


B = TypeVar("B", bound=Body)


def parse(data: bytes, shape: type[B]) -> B:
    try:
        return msgspec.json.decode(data, type=shape, strict=False)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise ApiError(400, "Bad Request", f"1 validation error:\n  {error}", "body") from error
