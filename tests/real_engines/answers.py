"""What the tests on real engines share: what one said, and what it has counted."""

import os

import pytest

from kvgate.backends.exposition import Exposition
from tests.server.client import get

LONG = pytest.mark.skipif(
    not os.environ.get("KVGATE_TEST_ENGINES_LONG"), reason="too long for CI; set KVGATE_TEST_ENGINES_LONG=1"
)


def said(answer):
    assert answer.status == 200, answer.body
    if not answer.body.startswith(b"data:"):
        return [each.get("text") or each["message"]["content"] for each in answer.json["choices"]]
    texts = {}
    for choice in (each for event in answer.events[:-1] for each in event["choices"]):
        piece = choice["text"] if "text" in choice else choice["delta"].get("content")
        texts[choice["index"]] = texts.get(choice["index"], "") + (piece or "")
    return [texts[index] for index in sorted(texts)]


async def total(url, *names):
    return sum(sample.value for sample in Exposition((await get(url, "/metrics")).body).samples(*names))
