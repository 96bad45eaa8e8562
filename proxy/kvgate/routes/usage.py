"""The engine's own counts and verdict, found in a reply without parsing the rest of it.

A quotation mark inside a JSON string is escaped, so no generated text can pass for one of these keys.
"""

import json
import re
from typing import Any, NamedTuple

from kvgate_policies.request import Usage

TAIL_BYTES = 4096
"""How much of a stream's end to keep for `find_counts` and `Dialect.has_ended`."""

_MAX_OBJECT_BYTES = 2048
_MAX_CANDIDATES = 8
_OBJECT_START = re.compile(rb"\s?\{")
_ERROR_EVENT = re.compile(rb'^(?:data: ?\{"error"|event: ?error|event: ?response\.failed)', re.MULTILINE)
_ERROR_STATUS = re.compile(rb'"code": ?([45]\d\d)\b')
_ERROR_TYPE = re.compile(rb'"type": ?"(\w+)_error"')
_STATUS_BY_TYPE = {b"invalid_request": 400, b"not_found": 404, b"rate_limit": 429, b"overloaded": 503}
"""An error event of the Messages API has no code."""
_decode_prefix = json.JSONDecoder().raw_decode


class Counts(NamedTuple):
    usage: Usage
    cached_tokens: int | None = None
    """Prompt tokens that hit the prefix cache, if the engine is set to tell."""


def find_counts(reply: bytes) -> Counts | None:
    """The last usage in a whole reply or the tail of one, streamed or not, in any dialect."""
    end = len(reply)
    # A tool's schema or a table of logprobs can have a key of the same name.
    for _ in range(_MAX_CANDIDATES):
        end = reply.rfind(b'"usage":', 0, end)
        if end < 0:
            return None
        if counts := _read_usage(reply, end + len(b'"usage":')):
            return counts
    return None


def status_in_stream(tail: bytes) -> int:
    """The status that a stream's ending stands for: an engine can fail after its 200."""
    if b"error" not in tail or not (event := _ERROR_EVENT.search(tail)):
        return 200
    if code := _ERROR_STATUS.search(tail, event.end()):
        return int(code[1])
    error_type = _ERROR_TYPE.search(tail, event.end())
    return _STATUS_BY_TYPE.get(error_type[1], 500) if error_type else 500


def _read_usage(reply: bytes, start: int) -> Counts | None:
    if not (brace := _OBJECT_START.match(reply, start)):
        return None
    try:
        usage, _ = _decode_prefix(reply[brace.end() - 1 : start + _MAX_OBJECT_BYTES].decode("latin-1"))
    except (ValueError, RecursionError):
        return None
    prompt = _count(usage, "prompt_tokens", "input_tokens")
    if prompt is None:
        return None
    details = usage.get("prompt_tokens_details") or usage.get("input_tokens_details")
    # Messages leaves what was read from the cache or written to it out of `input_tokens`.
    cache_read = _count(usage, "cache_read_input_tokens")
    prompt += (cache_read or 0) + (_count(usage, "cache_creation_input_tokens") or 0)
    cached = _count(details, "cached_tokens") if isinstance(details, dict) else cache_read
    return Counts(Usage(prompt, _count(usage, "completion_tokens", "output_tokens") or 0), cached)


def _count(fields: dict[str, Any], *names: str) -> int | None:
    for name in names:
        value = fields.get(name)
        if type(value) is int and 0 <= value < 1 << 40:
            return value
    return None
