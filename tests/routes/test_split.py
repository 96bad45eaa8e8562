import contextlib
import json

import aiohttp
import pytest
from hypothesis import given
from hypothesis import strategies as st

from kvgate.protocol.errors import GateError
from kvgate.routes.reader import read_request
from kvgate.routes.split import Split, StreamMerger
from kvgate.routes.table import find_route
from tests.support.vllm import MODEL

COMPLETIONS, EMBEDDINGS, SCORE, RERANK = (
    find_route("POST", f"/v1/{name}") for name in ("completions", "embeddings", "score", "rerank")
)
RUNS = [range(2), range(2, 3), range(3, 5)]
TEXTS = ["ccc", "a", "eeeee", "bb", "dddd"]


async def split_of(route, fields, runs=RUNS):
    body = json.dumps(fields).encode()
    return await Split.make(read_request(route.parse, body, 100).listing, route.merge, body, runs)


def usage_of(texts):
    return {"prompt_tokens": sum(map(len, texts)), "prompt_tokens_details": None}


def embed(fields):
    data = [{"index": at, "embedding": [len(text) / 3]} for at, text in enumerate(fields["input"])]
    return {"id": fields["input"][0], "data": data, "usage": usage_of(fields["input"])}


def score(fields):
    rights = fields["text_2"]
    lefts = fields["text_1"] if isinstance(fields["text_1"], list) else [fields["text_1"]] * len(rights)
    data = [{"index": at, "score": len(a + b)} for at, (a, b) in enumerate(zip(lefts, rights, strict=True))]
    return {"id": rights[0], "data": data, "usage": usage_of(lefts + rights)}


def rerank(fields):
    texts = fields["documents"]
    results = [{"index": at, "relevance_score": len(text) // 2} for at, text in enumerate(texts)]
    results.sort(key=lambda result: -result["relevance_score"])
    return {"id": texts[0], "usage": usage_of(texts), "results": results[: fields.get("top_n")]}


def rerank_as_sglang(fields):
    return [{"index": each["index"], "score": each["relevance_score"]} for each in rerank(fields)["results"]]


@pytest.mark.parametrize(
    ("route", "engine", "fields"),
    [
        (EMBEDDINGS, embed, {"input": TEXTS}),
        (EMBEDDINGS, embed, {"input": TEXTS, "lora_path": "A", "rid": None}),
        (SCORE, score, {"text_1": "q", "text_2": TEXTS}),
        (SCORE, score, {"text_1": TEXTS[::-1], "text_2": TEXTS}),
        (RERANK, rerank, {"query": "q", "documents": TEXTS}),
        (RERANK, rerank, {"query": "q", "documents": TEXTS, "top_n": 3}),
        (RERANK, rerank_as_sglang, {"query": "q", "documents": TEXTS, "top_n": 1}),
    ],
)
async def test_merged_parts_equal_the_whole(route, engine, fields):
    split = await split_of(route, fields)
    replies = [json.dumps(engine(json.loads(body))).encode() for body in split.bodies]
    assert json.loads(await split.merge(replies)) == engine(fields)


async def test_parts_keep_other_fields_to_the_letter():
    body = b'{"prompt":["x"],"seed":1.50,"pr\\u006fmpt":["a","b"],"logit_bias":{"1":18446744073709551616}}'
    listing = read_request(COMPLETIONS.parse, body, 9).listing
    split = await Split.make(listing, COMPLETIONS.merge, body, [range(1), range(1, 2)])
    assert split.bodies[1] == b'{"prompt":["b"],"seed":1.50,"logit_bias":{"1":18446744073709551616}}'


async def test_huge_bodies_and_replies_are_split_and_merged_too():
    fields = {"input": [text * 400_000 for text in TEXTS]}
    split = await split_of(EMBEDDINGS, fields)
    replies = [json.dumps(embed(json.loads(body))).encode() for body in split.bodies]
    assert sum(map(len, replies)) > 3_000_000
    assert json.loads(await split.merge([reply + b" " * 1_000_000 for reply in replies])) == embed(fields)


@pytest.mark.parametrize(
    ("route", "fields"),
    [
        (COMPLETIONS, {"prompt": [1, 2, 3]}),
        (COMPLETIONS, {"prompt": TEXTS, "prompt_embeds": "AAAA"}),
        (COMPLETIONS, {"prompt": TEXTS, "temperature": float("nan")}),
        (COMPLETIONS, {"prompt": ["a"] * 1025}),
        (COMPLETIONS, {"prompt": TEXTS, "lora_path": list("AABBB")}),
        (COMPLETIONS, {"prompt": TEXTS, "cache_salt": list("abcde")}),
        (COMPLETIONS, {"prompt": TEXTS, "rid": "one"}),
        (COMPLETIONS, {"prompt": TEXTS, "best_of": 3}),
        (COMPLETIONS, {"prompt": TEXTS, "kv_transfer_params": {"do_remote_decode": True}}),
        (COMPLETIONS, {"prompt": TEXTS, "a_field_of_next_year": 1}),
        (EMBEDDINGS, {"input": TEXTS, "lora_path": list("AABBB")}),
        (SCORE, {"query": "q", "items": TEXTS}),
        (EMBEDDINGS, {"input": ["a"] * 1025}),
        (EMBEDDINGS, {"input": TEXTS, "encoding_format": "bytes"}),
        (SCORE, {"text_1": TEXTS[:2], "text_2": TEXTS}),
        (RERANK, {"query": TEXTS, "documents": TEXTS}),
    ],
)
def test_what_would_change_by_splitting_is_kept_whole(route, fields):
    assert read_request(route.parse, json.dumps(fields).encode(), 2000).listing is None


@pytest.mark.parametrize("reply", [b"", b"[]", b"{}", b'{"data":[{}]}', b'{"data":[{"index":"x"}]}'])
async def test_a_malformed_reply_is_a_bad_gateway(reply):
    split = await split_of(EMBEDDINGS, {"input": TEXTS})
    with pytest.raises(GateError) as caught:
        await split.merge([reply] * 3)
    assert caught.value.status == 502


def stream_of(*events):
    return (
        b"".join(b"data: %b\n\n" % json.dumps(each, separators=(",", ":")).encode() for each in events)
        + b"data: [DONE]\n\n"
    )


def chunk_of(name, index):
    return {"id": name, "choices": [{"index": index, "text": "\n\n"}]}


def closing_of(name, tokens):
    return {"id": name, "choices": [], "usage": {"prompt_tokens": tokens}}


@pytest.mark.parametrize("piece_bytes", [1, 7, 1000])
def test_streams_merge_however_they_are_cut(piece_bytes):
    merger, merged = StreamMerger([0, 4]), b""
    for part, name in enumerate("ab"):
        stream = stream_of(chunk_of(name, 1), closing_of(name, 5))
        for start in range(0, len(stream), piece_bytes):
            merged += merger.feed(part, stream[start : start + piece_bytes])
    assert merged + merger.finish() == stream_of(chunk_of("a", 1), chunk_of("a", 5), closing_of("a", 10))


def test_an_error_in_a_part_ends_the_stream_with_no_usage():
    merger, error = StreamMerger([0, 1]), {"error": {"code": 500}}
    merged = merger.feed(0, stream_of(closing_of("a", 5))) + merger.feed(1, stream_of(error))
    assert merger.failed
    assert merged + merger.finish() == stream_of(error)


PIECES = [
    b"data: ",
    b"\n\n",
    b'{"choices":',
    b'[{"index":',
    b"[]",
    b"0",
    b"}]",
    b"}",
    b',"usage":',
    b"[" * 3000,
]


@given(st.lists(st.sampled_from(PIECES) | st.binary(max_size=3)))
def test_no_stream_makes_the_merger_raise_another_error(pieces):
    merger = StreamMerger([3])
    with contextlib.suppress(GateError):
        merged = b"".join(merger.feed(0, piece) for piece in pieces) + merger.finish()
        assert merged.endswith(b"data: [DONE]\n\n")


def by_choice(stream):
    """A stream as what does not depend on timing: its ids, each choice's text, and its usage."""
    *lines, done = stream.split(b"\n\n")[:-1]
    events = [json.loads(line.removeprefix(b"data: ")) for line in lines]
    texts = {}
    for choice in (choice for event in events for choice in event["choices"]):
        texts[choice["index"]] = (
            texts.get(choice["index"], "") + choice["text"] + (choice.get("finish_reason") or "")
        )
    closings = [event["usage"] for event in events if not event["choices"]]
    return {event["id"] for event in events}, texts, closings, done


@pytest.mark.vllm
@pytest.mark.parametrize(
    "more",
    [
        {},
        {"n": 2, "seed": 1, "echo": True, "logprobs": 1},
        {"prompt": [[100 + at] * 9 for at in range(5)], "return_token_ids": True},
        {"stream": True},
        {"stream": True, "n": 3, "stream_options": {"include_usage": True, "continuous_usage_stats": True}},
    ],
)
async def test_a_split_list_equals_the_unsplit_on_vllm(more, vllm_url):
    fields = {"model": MODEL, "prompt": TEXTS, "max_tokens": 4} | more
    split = await split_of(COMPLETIONS, fields)
    headers = {"Content-Type": "application/json", "X-Request-Id": "same"}
    async with aiohttp.ClientSession(vllm_url, headers=headers) as session:
        replies = []
        for body in (json.dumps(fields), *split.bodies):
            async with session.post("/v1/completions", data=body, raise_for_status=True) as reply:
                replies.append(await reply.read())
    whole, *parts = replies
    if fields.get("stream"):
        merger = split.stream()
        merged = b"".join(merger.feed(*part) for part in enumerate(parts)) + merger.finish()
        assert by_choice(merged) == by_choice(whole)
    else:
        assert json.loads(await split.merge(parts)) | {"created": 0} == json.loads(whole) | {"created": 0}
