"""Token ids and block hashes that are resumed from an earlier prompt with the same beginning.

An agent's turn repeats its last but for the end. So a prompt is cut into segments, at places that only
the text before them decides, and what was made of a segment is kept under a hash of it and of all that
came before. No text is kept. The result always equals that of working from scratch.
"""

from array import array
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from kvgate.routes.loose import encode
from kvgate.routes.parsed import TokenIds
from kvgate.tokenize import memo

SEGMENT_CHARS = 8192
SEGMENT_BLOCKS = 128


def seed_of(*names: str | int | None) -> int:
    """The first link of a chain of hashes.

    Python keys its hash of bytes at random, so a client cannot aim for a collision. Its hash of None is
    an address, which would differ between workers.
    """
    return hash(encode(names))


def separator_in(text: str, added_tokens: Sequence[Mapping[str, Any]]) -> str | None:
    """The added token that occurs most in a text, of those before which it is safe to cut.

    A tokenizer finds its added tokens first, and encodes the text between them apart. So a cut changes
    nothing if the token is always found there, and takes in nothing from its left.
    """
    present = [token for token in added_tokens if token["content"] and token["content"] in text]
    for token in sorted(present, key=lambda token: -text.count(token["content"])):
        is_plain = not (token["lstrip"] or token["single_word"] or token["normalized"])
        if is_plain and not any(_may_hide(other, token["content"]) for other in added_tokens):
            return str(token["content"])
    return None


def _may_hide(other: Mapping[str, Any], token: str) -> bool:
    """Whether a match of the other token could take in the start of this one, or hinge on it."""
    content: str = other["content"]
    if other["rstrip"] and token[0].isspace():
        return True
    if other["single_word"] and (token[0].isalnum() or token[0] == "_"):
        return True
    tails = (content[start:] for start in range(content == token, len(content)))
    return any(tail.startswith(token) or token.startswith(tail) for tail in tails)


class ResumedText:
    """A text whose known beginning has been looked up, so that what the rest will cost is plain."""

    def __init__(self, text: str, separator: str | None, link: int) -> None:
        """`link` must differ between tokenizers, and between clients whose caches are kept apart."""
        self._text, self._separator, self._link = text, separator, link
        self._start = 0
        self._segment_ids: list[bytes] = []  # Joined once, as an array that grows is copied many times.
        self._advance(lambda key, segment: memo.current().get(key))

    @property
    def new_chars(self) -> int:
        return len(self._text) - self._start

    def finish(self, encode: Callable[[str], TokenIds]) -> TokenIds:
        self._advance(lambda key, segment: _recall(key, encode, segment))
        rest = encode(self._text[self._start :])
        return array("I", b"".join((*self._segment_ids, rest))) if self._start else rest

    def _advance(self, ids_of: Callable[[int, str], bytes | None]) -> None:
        text, separator = self._text, self._separator
        while separator and (end := text.find(separator, self._start + SEGMENT_CHARS)) >= 0:
            segment = text[self._start : end]
            # With its length, as Python hashes a string's bytes and not how wide its characters are.
            key = hash((self._link, len(segment), segment))
            if (ids := ids_of(key, segment)) is None:
                return
            self._segment_ids.append(ids)
            self._link, self._start = key, end


def chain_hashes(ids: TokenIds, hash_block_tokens: int, link: int) -> "array[int]":
    """One hash for each whole block, which covers `link` and all the ids up to its end."""
    hashes, start = array("q"), 0
    width, segment_tokens = hash_block_tokens * ids.itemsize, hash_block_tokens * SEGMENT_BLOCKS
    for end in range(segment_tokens, len(ids) + 1, segment_tokens):
        segment, start = ids[start:end].tobytes(), end
        hashes.frombytes(_recall(hash((segment, link)), _hash_blocks, segment, width, link))
        link = hashes[-1]
    return hashes + _hash_blocks(ids[start:].tobytes(), width, link)


def _hash_blocks(data: bytes, width: int, link: int) -> "array[int]":
    ends = range(width, len(data) + 1, width)
    return array("q", [link := hash((link, data[end - width : end])) for end in ends])


def _recall(key: int, make: Callable[..., "array[int]"], *args: object) -> bytes:
    if (value := memo.current().get(key)) is None:
        memo.current().put(key, value := make(*args).tobytes())
    return value
