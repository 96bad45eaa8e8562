"""Images and recordings are priced by the sizes in their headers."""

import asyncio
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kvgate.protocol.errors import GateError
from kvgate.routes.media import guess_media
from kvgate.routes.parsed import ParsedRequest
from kvgate.routes.reader import read_request
from kvgate.routes.table import find_route
from kvgate.tokenize.images import image_tokens_for, load_image_tokens
from kvgate_policies.request import Usage
from tests.support.media import form, image_base64, image_part, recording
from tests.tokenize.bytewise import MODEL, Backend, read, write_tokenizer
from tests.tokenize.shapes import chat, message, response, say, text

AUDIO = "/v1/audio/transcriptions"
QWEN = {
    "image_processor_type": "Qwen2VLImageProcessor",
    "patch_size": 14,
    "merge_size": 2,
    "min_pixels": 3136,
    "max_pixels": 1_003_520,
}
SQUARES = 10 * 20 + 2
"""Of an image of 280 by 560 pixels."""


@pytest.fixture
async def vision(make_estimator, tmp_path):
    """An estimator, and a model with Qwen's image processor."""
    (tmp_path / "preprocessor_config.json").write_text(json.dumps(QWEN))
    estimator, model = make_estimator(), MODEL._replace(root=write_tokenizer(tmp_path))
    await asyncio.to_thread(estimator.prepare(model).finished.wait)
    return estimator, model


async def media_tokens(vision, shape):
    estimator, model = vision
    request = await read(estimator, shape)
    return (await estimator.count(request, model, Backend())).prompt_tokens - request.counted_tokens


@pytest.mark.parametrize(
    "part",
    [
        *(image_part(280, 560, kind) for kind in ("png", "jpeg", "gif", "webp")),
        image_part(280, 560, "webp", lossless=True),
        image_part(280, 560, "jpeg", progressive=True, comment=b"c" * 60_000),
    ],
    ids=range(6),
)
async def test_each_format_tells_its_size(vision, part):
    assert await media_tokens(vision, chat(say("user", [part, text("What is this?")]))) == SQUARES


async def test_each_api_has_its_own_spelling(vision):
    data = image_base64(280, 560)
    shapes = [
        message(say("user", [{"type": "image", "source": {"type": "base64", "data": data}}])),
        response([say("user", [{"type": "input_image", "image_url": f"data:image/png;base64,{data}"}])]),
        ("/generate", {"text": "a", "image_data": data}),
        ("/v2/embed", {"images": [f"data:image/png;base64,{data}"]}),
    ]
    assert [await media_tokens(vision, shape) for shape in shapes] == [SQUARES] * 4


@pytest.mark.parametrize(
    "url", ["http://127.0.0.1:1/a.png", "/a.png", "data:image/png;base64,iVBORw0KGgé", 7]
)
async def test_an_image_whose_size_is_not_in_the_request_is_guessed(vision, url):
    parts = [{"type": "image_url", "image_url": {"url": url}}, image_part(280, 560)]
    assert await media_tokens(vision, chat(say("user", parts))) == 2048 + SQUARES


async def test_a_servers_own_settings_are_learned_from_usage(vision):
    estimator, model = vision
    request = await read(estimator, chat(say("user", [image_part(280, 560)])))
    await estimator.count(request, model, Backend())
    estimator.learn(request, model, Usage(request.counted_tokens + 2 * SQUARES, 1))
    assert await media_tokens(vision, chat(say("user", [image_part(280, 280)]))) == 2 * 102


async def test_a_conversation_with_an_image_extends_its_earlier_turn(vision):
    estimator, model = vision
    opening = say("user", [image_part(280, 560), text("word " * 40)])
    first, second = [
        (await estimator.count(await read(estimator, chat(*turns)), model, Backend())).prompts[0].block_hashes
        for turns in ([opening], [opening, say("assistant", "A square."), say("user", "And now?")])
    ]
    assert len(first) > 50
    assert second[: len(first)] == first


@pytest.mark.parametrize(
    "content", [b"", b"[]", b"{}", b"\xff", json.dumps(QWEN | {"patch_size": 0}).encode(), b"[" * 100_000]
)
def test_settings_that_make_no_sense_are_not_used(tmp_path, content):
    (tmp_path / "preprocessor_config.json").write_bytes(content)
    assert load_image_tokens(str(tmp_path)) is None


def test_an_image_counts_for_no_more_than_the_processor_keeps():
    assert image_tokens_for(QWEN)(2**31, 2**31) <= 1280 + 2


@settings(max_examples=200, deadline=None)
@given(st.sampled_from(["png", "jpeg", "gif", "webp"]), st.integers(10, 200), st.text("AB/=é", max_size=9))
def test_a_damaged_image_is_still_one_image(kind, at, damage):
    data = image_base64(8, 8, kind)
    (guess,) = guess_media(ParsedRequest(), [("image", data[:at] + damage + data[at + 4 :])])
    assert guess.units == 1
    assert guess.pixels is None or image_tokens_for(QWEN)(*guess.pixels) > 0


@pytest.mark.parametrize(
    ("file", "tokens"),
    [
        (recording(2), [104]),
        (recording(70, rate=8000), [1171] * 3),
        (b"\x1aE\xdf\xa3" + bytes(29_996), [504]),
        (recording(2)[:44], [7]),
    ],
    ids=["short", "in clips", "of unknown length", "a header alone"],
)
async def test_a_recording_is_priced_by_its_duration(make_estimator, file, tokens):
    estimator = make_estimator()
    request = await read(estimator, (AUDIO, form(file=file, model="ears", stream="true")))
    cost = await estimator.count(request, MODEL, None)
    assert (request.model, request.streamed, cost.media_bytes) == ("ears", True, len(file))
    assert [prompt.tokens for prompt in cost.prompts] == tokens


async def test_a_form_that_is_cut_short_is_refused(make_estimator):
    with pytest.raises(GateError, match="multipart form"):
        await read(make_estimator(), (AUDIO, form(file=recording(1))[:-30]))


@settings(max_examples=200, deadline=None)
@given(st.integers(0, 250), st.binary(max_size=8))
def test_a_damaged_form_is_read_or_refused(at, damage):
    body = form(file=recording(0.01), model="ears")
    try:
        request = read_request(find_route("POST", AUDIO).parse, body[:at] + damage + body[at + 4 :], 100)
    except GateError as error:
        request = error
    assert request.status == 400 if isinstance(request, GateError) else request.sources
