import json
import pickle

import pytest

from kvgate.protocol.dialect import Dialect
from kvgate.routes.reader import read_request
from kvgate.routes.table import ROUTES, Handling, find_route, stored_response_id


def test_only_scheduled_routes_have_a_name_and_a_parser():
    for route in ROUTES:
        assert bool(route.name) == bool(route.parse) == (route.handling is Handling.SCHEDULED)


def test_every_parser_and_merge_can_go_to_a_worker_process():
    functions = [(route.parse, route.merge) for route in ROUTES]
    assert pickle.loads(pickle.dumps(functions)) == functions


@pytest.mark.parametrize(
    "line",
    [
        "GET /server_info",
        "POST /v1/load_lora_adapter",
        "POST /inference/v1/generate",
        "POST /v1/models/org/model",
        "GET /health_generate",
        "GET /metrics",
        "GET /v1/completions",
        "POST /v1/completions/",
        "POST //v1/completions",
        "POST /V1/completions",
        "POST /v1/%63ompletions",
        "POST /v1/completions/derender",
        "POST /v1/responses/../cancel",
        "GET /v1/responses/%2e%2e%2fmetrics",
        "GET /v1/responses/{id}",
        "GET /v1/responses/resp_1\n",
        "GET /v1/responses/resp_1/cancel",
        "DELETE /v1/responses/resp_1",
    ],
)
def test_everything_else_is_closed(line):
    assert find_route(*line.split(" ")) is None


@pytest.mark.parametrize(("method", "end"), [("GET", ""), ("POST", "/cancel")])
def test_stored_responses_are_found_by_id(method, end):
    path = f"/v1/responses/resp_0a-1{end}"
    assert find_route(method, path).handling is Handling.STORED
    assert stored_response_id(path) == "resp_0a-1"


@pytest.mark.parametrize(
    ("dialect", "tail", "ended"),
    [
        (Dialect.OPENAI, b"data: {}\n\ndata: [DONE]\n\n", True),
        (Dialect.OPENAI, b"data: {}\r\n\r\ndata: [DONE]\r\n\r\n", True),
        (Dialect.OPENAI, b'data: {"text":"data: [DONE]"}\n\n', False),
        (Dialect.OPENAI, b"data: [DO", False),
        (Dialect.OPENAI, b"", False),
        (Dialect.RESPONSES, b'null},"type":"response.completed"}\n\n', True),
        (Dialect.RESPONSES, b'event: response.completed\ndata: {"type":"response.completed","re', False),
        (
            Dialect.RESPONSES,
            b'event: response.output_text.delta\ndata: {"delta":"response.completed"}\n\n',
            False,
        ),
        (Dialect.ANTHROPIC, b"event: message_stop\ndata: {}\n\n", True),
        (Dialect.ANTHROPIC, b"event: error\ndata: {}\n\n", True),
        (Dialect.ANTHROPIC, b'event: content_block_delta\ndata: {"text":"event: message_stop"}\n\n', False),
    ],
)
def test_a_finished_stream_is_told_from_a_cut_one(dialect, tail, ended):
    assert dialect.has_ended(tail) is ended


@pytest.mark.parametrize(
    ("path", "fields", "omits"),
    [
        ("/v1/completions", {"stream": True}, True),
        ("/v1/chat/completions", {"stream": True, "stream_options": {"include_usage": False}}, True),
        ("/v1/chat/completions", {"stream": True, "stream_options": {"include_usage": True}}, False),
        ("/v1/chat/completions", {"stream": True, "stream_options": {"continuous_usage_stats": True}}, False),
        ("/v1/completions", {"stream": True, "stream_options": "usage"}, False),
        ("/v1/completions", {}, False),
        ("/v1/messages", {"stream": True}, False),
    ],
)
def test_a_stream_that_would_have_no_usage_is_noted(path, fields, omits):
    body = json.dumps(fields).encode()
    assert read_request(find_route("POST", path).parse, body, 9).omits_usage is omits
