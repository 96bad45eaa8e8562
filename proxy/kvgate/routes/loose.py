"""Read JSON as vLLM does: Python's `json`, then pydantic in its lax mode.

Whatever vLLM accepts is read to the same value here. What it rejects may be read as anything,
since that request will never run.
"""

import json
import re
from array import array
from typing import Any

import msgspec

from kvgate.protocol.errors import GateError
from kvgate.routes.parsed import Query, TokenIds

_INT_LIMIT = 1 << 62
_MAX_DIGITS = 4300
# Pydantic drops leading zeros before it looks for a sign, so "0-1" is -1.
_INT_TEXT = re.compile(r"\+?0*(-?\d+)(?:\.0*)?")
_BOOL_BY_TEXT = dict.fromkeys(("1", "on", "t", "true", "y", "yes"), True) | dict.fromkeys(
    ("0", "off", "f", "false", "n", "no"), False
)
_decode = msgspec.json.Decoder().decode


def parse_json(document: bytes | str) -> tuple[Any, bool]:
    """Its value, the last of any duplicate keys winning, and whether it is standard JSON."""
    try:
        return _decode(document), True
    except ValueError:
        # Python also takes NaN, 1e999, lone surrogates, a byte order mark and UTF-16.
        return json.loads(document), False


def parse_object(body: bytes) -> tuple[dict[str, Any], bool]:
    try:
        fields, standard = parse_json(body)
    except ValueError as error:
        raise GateError(400, "invalid_json", f"The request body is not valid JSON: {error}.") from None
    if not isinstance(fields, dict):
        raise GateError(400, "invalid_json", "The request body must be a JSON object.")
    return fields, standard


def encode(value: object) -> bytes:
    try:
        return msgspec.json.encode(value)
    except (UnicodeError, OverflowError):
        return json.dumps(value).encode()


def pack(query: Query) -> bytes:
    """Its JSON without the opening brace, so that the model can be put in front with one copy."""
    return encode(query)[1:]


def with_fields(body: bytes, fields: dict[str, Any]) -> bytes:
    """A JSON object with these fields set, unparsed: of two equal keys, the last wins."""
    return b",".join((memoryview(body)[: body.rindex(b"}")], pack(fields)))


def as_int(value: object) -> int | None:
    if value is None:
        return None
    if isinstance(value, str):
        match = _INT_TEXT.fullmatch(value.strip().replace("_", ""))
        if match is None or len(match[1]) > _MAX_DIGITS:
            return None
        value = int(match[1])
    elif isinstance(value, float) and value.is_integer():
        value = int(value)
    return max(-_INT_LIMIT, min(int(value), _INT_LIMIT)) if isinstance(value, int) else None


def as_bool(value: object, default: bool = False) -> bool:
    if value is None:
        return default
    if isinstance(value, str):
        return _BOOL_BY_TEXT.get(value.lower(), default)
    return bool(value) if isinstance(value, int | float) else default


def as_ids(values: list[Any]) -> TokenIds | None:
    try:
        try:
            return array("I", values)
        except TypeError:
            return array("I", map(as_int, values))  # type: ignore[arg-type]  # None is a TypeError
    except (TypeError, OverflowError):
        return None


def as_text(value: object) -> str:
    return value if isinstance(value, str) else ""


def as_object(value: object) -> dict[str, Any]:
    return value if isinstance(value, dict) else {}


def as_objects(value: object) -> list[dict[str, Any]]:
    return [item for item in value if isinstance(item, dict)] if isinstance(value, list) else []


def utf8_bytes(text: str) -> int:
    return len(text) if text.isascii() else len(text.encode(errors="surrogatepass"))
