"""Who counts: the local tokenizer, the backend, or nobody."""

import asyncio
import json
import subprocess
import sysconfig
from pathlib import Path

import pytest

from kvgate.tokenize.counter import AGREEMENTS_NEEDED, CHECK_EVERY
from tests.tokenize.bytewise import MODEL, TEMPLATE, Backend, read, write_tokenizer
from tests.tokenize.shapes import chat, completion, message, say

HELLO = chat(say("user", "Hello"))


@pytest.fixture
def backend():
    return Backend()


@pytest.fixture
def load(make_estimator, tmp_path):
    async def load(template=TEMPLATE):
        estimator = make_estimator(tokenizer=write_tokenizer(tmp_path, template))
        await asyncio.to_thread(estimator.prepare(MODEL).finished.wait)
        return estimator

    return load


async def cost(estimator, shape, backend, times=1):
    """As the gate does when it has no room to spare."""
    for _ in range(times):
        request = await read(estimator, shape)
        got = estimator.estimate(request, MODEL)
        if not (got and got.exact):
            got = await estimator.count(request, MODEL, backend)
    return got.prompt_tokens, got.exact


async def estimate(estimator, shape):
    got = estimator.estimate(await read(estimator, shape), MODEL)
    return got.prompt_tokens if got.exact else None


async def test_each_kind_of_request_must_earn_its_own_trust(load, backend):
    estimator = await load()
    await cost(estimator, HELLO, backend, AGREEMENTS_NEEDED - 1)
    assert await estimate(estimator, HELLO) is None
    await cost(estimator, HELLO, backend)
    assert await estimate(estimator, chat(say("user", "Other wörds"))) == 14
    assert await estimate(estimator, completion("Hello")) is None
    assert await estimate(estimator, chat(say("user", "Hello"), tools=[{"function": {"name": "f"}}])) is None
    assert await estimate(estimator, chat(say("user", "Hello"), chat_template_kwargs={"a": 1})) is None


async def test_a_template_may_mark_text_for_training(load, backend):
    estimator = await load("{%- generation %}" + TEMPLATE + "{% endgeneration -%}")
    await cost(estimator, HELLO, backend, AGREEMENTS_NEEDED)
    assert await estimate(estimator, HELLO) == 7


async def test_a_backend_that_changes_its_template_is_noticed(load, backend):
    estimator = await load()
    await cost(estimator, HELLO, backend, AGREEMENTS_NEEDED)
    backend.bodies.clear()
    backend.opening = "Be kind."
    await cost(estimator, HELLO, backend, CHECK_EVERY)
    assert not backend.bodies
    assert await cost(estimator, HELLO, backend, 20) == (15, True)
    assert len(backend.bodies) == 20


async def test_others_stay_trusted_while_one_request_makes_the_check(load, backend):
    estimator, asked, answered = await load(), asyncio.Event(), asyncio.Event()

    async def slow(body):
        asked.set()
        await answered.wait()
        return await backend(body)

    await cost(estimator, HELLO, backend, AGREEMENTS_NEEDED + CHECK_EVERY)
    checking = asyncio.create_task(cost(estimator, HELLO, slow))
    await asked.wait()
    assert await estimate(estimator, HELLO) == 7
    answered.set()
    assert await checking == (7, True)


async def test_long_prompts_and_lists_are_counted_locally_too(load, backend):
    estimator = await load()
    await cost(estimator, completion("a"), backend, AGREEMENTS_NEEDED)
    backend.bodies.clear()
    assert await cost(estimator, completion(["é" * 4000, "b" * 9000] * 20), backend) == (340_000, True)
    assert not backend.bodies


async def test_only_the_backend_may_say_that_a_prompt_is_over_the_context(load, backend):
    estimator = await load()
    await cost(estimator, completion("a"), backend, AGREEMENTS_NEEDED)
    backend.reply = 200, b'{"tokens":[1,2,3]}'
    assert await cost(estimator, completion("a" * 10_001), backend) == (3, True)


@pytest.mark.parametrize(
    "template",
    ["{% broken", "{{ raise_exception('no') }}", "{{ messages.clear() }}", "{{ ''.__class__.__mro__[1] }}"],
)
async def test_a_broken_or_unsafe_template_leaves_chat_to_the_backend(load, backend, template):
    estimator = await load(template)
    assert await cost(estimator, HELLO, backend, 9) == (7, True)
    assert len(backend.bodies) == 9


@pytest.mark.parametrize(
    "reply", [ConnectionError(), TimeoutError(), (404, b""), (200, b"<html>"), (200, b'{"tokens":[-1]}')]
)
async def test_when_the_backend_cannot_count(load, make_estimator, backend, reply):
    backend.reply = reply
    assert await cost(await load(), HELLO, backend) == (7, False)
    assert await cost(make_estimator(), completion("Hello"), backend) == (9, False)


async def test_a_dead_backend_is_not_asked_for_each_prompt_of_a_list(make_estimator, backend):
    backend.reply = TimeoutError()
    assert await cost(make_estimator(), completion(["a"] * 500), backend) == (2500, False)
    assert len(backend.bodies) <= 8


async def test_a_tokenizer_that_cannot_be_loaded_is_no_error(make_estimator, backend, tmp_path):
    estimator = make_estimator(tokenizer=str(tmp_path))
    await asyncio.to_thread(estimator.prepare(MODEL).finished.wait)
    assert await cost(estimator, HELLO, backend) == (7, True)


async def test_the_bound_grows_to_cover_a_long_template(make_estimator, backend):
    estimator, backend.opening = make_estimator(), "x" * 3000
    await cost(estimator, HELLO, backend)
    assert estimator.estimate(await read(estimator, HELLO), MODEL).prompt_tokens >= 3007


async def test_system_turns_move_to_the_front_if_the_template_insists(make_estimator, backend):
    async def strict(body):
        return (400, b"") if body.count(b'"system"') > 1 else await backend(body)

    shape = message(say("user", "u"), say("system", "B"), system="A")
    assert await cost(make_estimator(), shape, strict) == (len("<AB><u>"), True)


@pytest.mark.vllm
def test_the_tokenizers_release_that_vllm_pins(tmp_path):
    root = Path(__file__).parents[2]
    venv = subprocess.check_output([root / "tests/weightless_vllm/install"], text=True).strip()
    script = (
        "import sys, tokenizers; sys.path += sys.argv[2:];"  # Our own packages fill in what vLLM lacks.
        "from kvgate.tokenize.tokenizer import load_tokenizers;"
        "query = {'messages': [{'role': 'user', 'content': 'Hello é'}], 'add_special_tokens': False};"
        "print(tokenizers.__version__[:3], ascii(bytes(load_tokenizers(sys.argv[1])[0].ids(query).tolist())))"
    )
    said = subprocess.check_output(
        [f"{venv}/bin/python", "-B", "-c", script, write_tokenizer(tmp_path), sysconfig.get_path("purelib")],
        env={"PYTHONPATH": f"{root}/proxy:{root}/policies"},
        text=True,
    )
    assert said.strip() == f"0.2 {'<Hello é>'.encode()!r}"


async def test_a_reminder_moves_to_the_top_if_only_the_backends_template_wants_it_there(load, backend):
    async def system_first(body):
        roles = [each["role"] for each in json.loads(body).get("messages", ())]
        return (400, b"{}") if "system" in roles[1:] else await backend(body)

    estimator, openings = await load(), set()
    for reminder in "one", "two":
        request = await read(estimator, message(say("user", "x" * 200), say("system", reminder)))
        got = await estimator.count(request, MODEL, system_first)
        assert got.exact
        openings.add(got.prompts[0].block_hashes[0])
    assert len(openings) == 2
