"""What a client can make the gate and the engines do for a request that never runs."""

import asyncio
import base64

import pytest
from jinja2 import TemplateError

from kvgate.routes import audio, media
from kvgate.routes.parsed import ParsedRequest
from kvgate.routes.rationed import RationedFile
from kvgate.tokenize.template import ChatTemplate
from tests.server.client import begin, completion, queued, send
from tests.support.gate import eventually


def counts(*engines):
    return [seen for engine in engines for seen in engine.requests if seen.path == "/tokenize"]


async def test_a_request_over_its_tenants_rate_is_not_counted(start_gate, engine):
    gate = await start_gate(engine, tenants={"default": {"requests_per_minute": 1}})
    engine.requests.clear()
    answers = await asyncio.gather(*(send(gate, body=completion(prompt=" word" * 5000)) for _ in range(10)))
    assert sorted(answer.status for answer in answers) == [200] + [429] * 9
    assert len(counts(engine)) <= 1


async def test_a_misspelt_model_is_put_to_one_replica_once(start_gate, start_engine):
    engines = [await start_engine() for _ in range(3)]
    gate = await start_gate(*engines)
    for _ in range(5):
        assert (await send(gate, body=completion(model="simulatde"))).code == "model_not_found"
    assert len([seen for seen in counts(*engines) if b"simulatde" in seen.body]) == 1


async def test_a_prompt_that_was_bounded_in_an_outage_is_counted_once_the_engine_is_back(gate, engine):
    await engine.stop()
    await eventually(lambda: not gate.fleet.ready)
    waiting = begin(gate, body=completion(prompt=" word" * 3000))
    await eventually(lambda: queued(gate))
    (request,) = gate.driver.senders
    assert request.cost.prompt_tokens >= 15_000
    await engine.start()
    engine.pause()
    await eventually(lambda: request.cost.exact)
    engine.resume()
    assert request.cost.prompt_tokens == (await waiting).json["usage"]["prompt_tokens"]


@pytest.fixture
def reads(monkeypatch):
    """The reads that the parsers of media have been granted."""
    granted = []

    class Counted(RationedFile):
        def read(self, size=-1):
            granted.append(data := super().read(size))
            return data

    for module in audio, media:
        monkeypatch.setattr(module, "RationedFile", Counted)
    return granted


def test_a_broken_recording_is_not_searched_to_its_end(reads):
    recording = b"\xff\xfb" + b"\xff" * 3_900_000
    assert audio._duration_s(recording) == pytest.approx(1300, abs=1)
    assert 0 < len(reads) <= 30_000


@pytest.mark.parametrize(("images", "size"), [(20, 150_000), (4000, 700)])
def test_nor_are_broken_images(reads, images, size):
    image = base64.b64encode(b"\xff\xd8\xff\xe0\x00\x02" + bytes(size)).decode()
    (guess,) = media.guess_media(ParsedRequest(), [("image", image)] * images)
    assert (guess.units, guess.pixels) == (images, None)
    assert 0 < len(reads) <= min(images, 256) * 512


@pytest.mark.parametrize("inner", ["messages", "messages[loop.index:]"])
def test_a_template_that_is_quadratic_in_the_messages_is_left_to_the_backend(inner):
    text = "{% for m in messages %}{% for n in " + inner + " %}{% endfor %}{{ m.content }}{% endfor %}"
    template, message = ChatTemplate(text, {}), {"role": "user", "content": "a"}
    assert template.render({"messages": [message] * 300}) == "a" * 300
    with pytest.raises(TemplateError):
        template.render({"messages": [message] * 50_000})


def test_so_is_a_long_variable_that_a_template_might_repeat_for_each_message():
    template = ChatTemplate("{% for m in messages %}{{ eos_token }}{% endfor %}", {"eos_token": "."})
    query = {"messages": [{"role": "user", "content": "a"}] * 500}
    assert template.render(query | {"chat_template_kwargs": {"eos_token": "!"}}) == "!" * 500
    with pytest.raises(TemplateError):
        template.render(query | {"chat_template_kwargs": {"eos_token": "!" * 100_000}})
