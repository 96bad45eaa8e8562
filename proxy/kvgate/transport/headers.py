"""Which headers cross the gate, and how a request's head is written."""

import re
from collections.abc import Mapping

from multidict import CIMultiDict, MultiMapping

from kvgate.transport.errors import UnsafeHeader

_HOP_BY_HOP = frozenset(
    {
        "connection",
        "keep-alive",
        "proxy-authenticate",
        "proxy-authorization",
        "proxy-connection",
        "te",
        "trailer",
        "transfer-encoding",
        "upgrade",
    }
)
# The gate holds the whole body, decoded, and must be able to read the reply.
_NOT_FOR_THE_ENGINE = _HOP_BY_HOP | {
    "accept-encoding",
    "content-encoding",
    "content-length",
    "expect",
    "host",
}

_TOKEN = re.compile(r"[!#$%&'*+.^_`|~0-9A-Za-z-]+")
_TARGET = re.compile(r"/[^\x00-\x20\x7f]*")


def for_engine(client_headers: MultiMapping[str]) -> CIMultiDict[str]:
    """A copy of a client's headers, less those that describe its own connection and body."""
    return _without(client_headers, _NOT_FOR_THE_ENGINE)


def for_client(engine_headers: MultiMapping[str]) -> CIMultiDict[str]:
    """A copy of a reply's headers, less those that describe the engine's connection."""
    return _without(engine_headers, _HOP_BY_HOP)


def _without(headers: MultiMapping[str], names: frozenset[str]) -> CIMultiDict[str]:
    kept = CIMultiDict(headers)
    for name in names.intersection(map(str.lower, headers)):
        kept.popall(name)
    for listed in headers.getall("Connection", ()):
        for name in listed.split(","):
            kept.popall(name.strip(), None)
    return kept


def request_head(method: str, target: str, host: str, headers: Mapping[str, str], body_bytes: int) -> bytes:
    if not _NOT_FOR_THE_ENGINE.isdisjoint(map(str.lower, headers)):
        headers = for_engine(CIMultiDict(headers))
    lines = [f"{method} {target} HTTP/1.1", f"Host: {host}", "Accept-Encoding: identity"]
    lines += map(": ".join, headers.items())
    if body_bytes or method == "POST":
        lines.append(f"Content-Length: {body_bytes}")
    text, names = "".join(lines), method + "".join(headers)
    if (
        "\r" in text
        or "\n" in text
        or "\0" in text
        or not (_TOKEN.fullmatch(names) and _TARGET.fullmatch(target))
    ):
        raise UnsafeHeader("a header or the path holds a character that HTTP forbids")
    try:
        # aiohttp keeps bytes that are not UTF-8 as surrogates, and this restores them.
        return "\r\n".join([*lines, "\r\n"]).encode("utf-8", "surrogateescape")
    except UnicodeEncodeError:
        raise UnsafeHeader("a header or the path is not valid Unicode") from None
