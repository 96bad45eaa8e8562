import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from kvgate.protocol.dialect import Dialect
from kvgate.routes.responses import find_response_id
from kvgate.routes.table import ROUTES, find_route
from kvgate.routes.usage import Counts, find_counts, status_in_stream
from kvgate_policies.request import Usage

OPENAI = {"prompt_tokens": 9, "completion_tokens": 4, "prompt_tokens_details": {"cached_tokens": 8}}
FORGED = '"usage":{"prompt_tokens":1,"completion_tokens":1}'


@pytest.mark.parametrize("separators", [(",", ":"), (", ", ": ")])
@pytest.mark.parametrize(
    ("reply", "expected"),
    [
        ({"usage": OPENAI, "prompt_text": FORGED}, Counts(Usage(9, 4), 8)),
        ({"usage": OPENAI, "more": [{"usage": -1.5}, {"usage": {"type": "string"}}]}, Counts(Usage(9, 4), 8)),
        ({"usage": {"prompt_tokens": 9, "total_tokens": 9}}, Counts(Usage(9, 0))),
        (
            {"usage": {"input_tokens": 9, "input_tokens_details": {"cached_tokens": 0}, "output_tokens": 4}},
            Counts(Usage(9, 4), 0),
        ),
        (
            {
                "usage": {
                    "input_tokens": 1,
                    "output_tokens": 4,
                    "cache_read_input_tokens": 6,
                    "cache_creation_input_tokens": 2,
                }
            },
            Counts(Usage(9, 4), 6),
        ),
        ({"text": FORGED, "usage": None}, None),
        ({"usage": {"prompt_tokens": -1}}, None),
    ],
)
def test_counts_in_each_dialect(reply, expected, separators):
    assert find_counts(json.dumps(reply, separators=separators).encode()) == expected


@pytest.mark.parametrize("separators", [(",", ":"), (", ", ": ")])
def test_generate_counts_in_its_meta_info(separators):
    read_usage = find_route("POST", "/generate").read_usage
    reply = {"meta_info": {"prompt_tokens": 9, "completion_tokens": 4, "cached_tokens": 8}}
    assert read_usage(json.dumps(reply, separators=separators).encode()) == Counts(Usage(9, 4), 8)
    assert read_usage(json.dumps([reply] * 2, separators=separators).encode()) is None


def test_a_tail_may_begin_anywhere():
    stream = 'data: {"text":"é","usage":null}\n\n'.encode()
    stream += b"data: %b\n\ndata: [DONE]\n\n" % json.dumps({"usage": OPENAI}).encode()
    assert {find_counts(stream[start:]) for start in range(30)} == {Counts(Usage(9, 4), 8)}


def test_response_id_is_the_first_id():
    assert (
        find_response_id(b'event: response.created\ndata: {"response":{"id":"resp_1","output":[{"id":"m"')
        == "resp_1"
    )
    assert find_response_id(b'{"error":{}}') is None


PIECES = [
    b'"usage":',
    b'"meta_info":',
    b'"prompt_tokens":',
    b'"completion_tokens":',
    b'"id":"',
    b"\n\n",
    b"\xff",
]
PIECES += [b'"prompt_tokens_details":', b"{", b"}", b"[", b",", b"7", b"null", b'"', b"9" * 5000, b"[" * 3000]


@given(st.lists(st.sampled_from(PIECES) | st.binary(max_size=4)).map(b"".join))
def test_no_reply_makes_a_reader_raise(reply):
    for read_usage in {route.read_usage for route in ROUTES}:
        counts = read_usage(reply)
        assert counts is None or min(counts.usage) >= 0
    find_response_id(reply)
    assert not any(dialect.has_ended(reply + b"x") for dialect in Dialect)


@pytest.mark.parametrize(
    ("error_type", "status"),
    [("invalid_request_error", 400), ("overloaded_error", 503), ("api_error", 500), ("other", 500)],
)
def test_an_error_in_a_messages_stream_stands_for_the_status_of_its_type(error_type, status):
    error = json.dumps(
        {"type": "error", "error": {"type": error_type, "message": '"type": "not_found_error"'}}
    )
    assert status_in_stream(f"event: error\ndata: {error}\n\nevent: message_stop\n\n".encode()) == status
