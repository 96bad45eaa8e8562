"""The APIs that generate nothing: embeddings, classify, score and rerank."""

from collections.abc import Sequence
from typing import TypeGuard

import msgspec

from kvgate.routes.chat import add_conversations, chat_source, template_options
from kvgate.routes.generate import parse_encode
from kvgate.routes.loose import as_object, as_text, utf8_bytes
from kvgate.routes.media import guess_media
from kvgate.routes.parsed import Guess, Listing, Source
from kvgate.routes.reader import SPECIAL_TOKENS, Reader
from kvgate.routes.split import RawFields, join_replies, reindexed

_BYTES_PER_ID = 4
PAIR_FIELDS = (
    ("queries", "documents"),
    ("queries", "items"),
    ("query", "documents"),
    ("query", "items"),
    ("data_1", "data_2"),
    ("text_1", "text_2"),
)


def parse_embeddings(reader: Reader) -> None:
    fields, request = reader.fields, reader.request
    _read_pooling(reader)
    options = template_options(fields, generates=False)
    # Given both, the engine picks one, and so both are counted.
    for given in (fields.get("input"), fields.get("messages")):
        first = given[0] if isinstance(given, list) and given else None
        if isinstance(first, dict):
            add_conversations(request, [given], options)
        elif isinstance(first, list) and first and isinstance(first[0], dict):
            add_conversations(request, reader.listed(given), options)
        else:
            request.sources += reader.prompts(given)
    # The other formats are raw tensors, with no JSON to merge.
    in_json = fields.get("encoding_format", "float") in ("float", "base64")
    if in_json and "messages" not in fields and not any(each.templated for each in request.sources):
        reader.allow_split("input")


def parse_classify(reader: Reader) -> None:
    """At this path vLLM takes the fields of embeddings, and SGLang those of its `/encode`."""
    parse_encode(reader)
    parse_embeddings(reader)


def parse_cohere_embed(reader: Reader) -> None:
    fields, request = reader.fields, reader.request
    _read_pooling(reader)
    request.sources = reader.prompts(fields.get("texts"))
    for image in reader.listed(fields.get("images")):
        request.sources.append(Source(0, guesses=guess_media(request, [("image", image)])))
    mixed = [[as_object(each) | {"role": "user"}] for each in reader.listed(fields.get("inputs"))]
    add_conversations(request, mixed, template_options({}, generates=False))


def parse_score(reader: Reader) -> None:
    pairs = [names for names in PAIR_FIELDS if all(name in reader.fields for name in names)]
    for left, right in pairs:
        _read_pairs(reader, left, right)
    # SGLang's, with `query`, gets a matrix of scores and no list to merge.
    if len(pairs) != 1 or "query" in reader.fields:
        reader.request.listing = None


def parse_rerank(reader: Reader) -> None:
    _read_pairs(reader, "query", "documents")
    if isinstance(reader.fields.get("query"), list):
        reader.request.listing = None


def merge_data(listing: Listing, replies: Sequence[bytes], offsets: Sequence[int]) -> bytes:
    return msgspec.json.encode(join_replies("data", replies, offsets))


def merge_rankings(listing: Listing, replies: Sequence[bytes], offsets: Sequence[int]) -> bytes:
    if replies[0].startswith(b"["):  # SGLang's is a bare list, with no usage.
        results = [result for part in zip(replies, offsets, strict=True) for result in reindexed(*part)]
        return msgspec.json.encode(_best(results, "score", listing.top_n))
    whole = join_replies("results", replies, offsets)
    return msgspec.json.encode(whole | {"results": _best(whole["results"], "relevance_score", listing.top_n)})


def _read_pooling(reader: Reader) -> None:
    reader.request.max_tokens = 0
    reader.request.chunkable = False
    reader.request.pads_to_context = reader.fields.get("padding") == "max_length"
    reader.read_truncation()


def _read_pairs(reader: Reader, left_field: str, right_field: str) -> None:
    """No route tells how a model joins a query and a document, so pairs go by their size."""
    _read_pooling(reader)
    lefts, rights = _sides(reader, left_field), _sides(reader, right_field)
    shared_bytes = sum(utf8_bytes(as_text(reader.fields.get(name))) for name in ("instruction", "instruct"))
    one_to_one = len(lefts) == len(rights)
    reader.request.sources += [
        Source(0, guesses=(Guess("pair", shared_bytes + left_bytes + right_bytes), *left_media, *right_media))
        for (left_bytes, left_media), (right_bytes, right_media) in zip(
            lefts if one_to_one else lefts[:1] * len(rights), rights, strict=False
        )
    ]
    if one_to_one or len(lefts) == 1:
        reader.allow_split(*([left_field, right_field] if one_to_one else [right_field]))


def _sides(reader: Reader, field: str) -> list[tuple[int, tuple[Guess, ...]]]:
    given = reader.fields.get(field)
    return [_side(reader, each) for each in ([given] if _is_ids(given) else reader.listed(given))]


def _is_ids(given: object) -> TypeGuard[list[int]]:
    return isinstance(given, list) and bool(given) and isinstance(given[0], int)


def _side(reader: Reader, given: object) -> tuple[int, tuple[Guess, ...]]:
    if _is_ids(given):
        return len(given) * _BYTES_PER_ID, ()
    if isinstance(given, str):
        return utf8_bytes(given) + SPECIAL_TOKENS, ()
    message = {"content": given} if isinstance(given, list) else as_object(given)
    source = chat_source(reader.request, [message], {})
    return source.most_tokens, source.guesses


def _best(results: list[RawFields], score_field: str, top_n: int) -> list[RawFields]:
    """Each part kept its own best `top_n`, and the best of all are among those."""
    return sorted(results, key=lambda result: -float(bytes(result[score_field])))[: top_n or None]
