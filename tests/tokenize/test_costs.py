import json

import pytest

from kvgate.protocol.errors import GateError
from kvgate.routes.media import DIGEST_CHARS
from kvgate_policies.request import Usage
from tests.tokenize.bytewise import MODEL, Backend, read
from tests.tokenize.shapes import CHAT, COMPLETIONS, IMAGE, chat, completion, message, response, say, text

HELLO = say("user", "Hello there")
EMBEDDINGS = "/v1/embeddings"


@pytest.fixture
def estimator(make_estimator):
    return make_estimator()


@pytest.fixture
def backend():
    return Backend()


@pytest.fixture
def cost(estimator, backend):
    async def cost(shape, model=MODEL):
        return await estimator.count(await read(estimator, shape), model, backend)

    return cost


def generate(**fields):
    return "/generate", {"text": "abc"} | fields


@pytest.mark.parametrize(
    ("shape", "limit", "floor", "n"),
    [
        (chat(max_tokens=None), None, 0, 1),
        (chat(max_tokens=9, max_completion_tokens=" 7 ", n="1_0", min_tokens=2.0), 7, 2, 10),
        (chat(max_tokens=10**30, ignore_eos="On"), 10_000, 10_000, 1),
        (chat(n=None, best_of=9), 3, 0, 9),
        (completion(max_tokens=None), 16, 0, 1),
        (completion(max_tokens=0, echo=True), 1, 0, 1),
        ((COMPLETIONS, b'{"prompt":"a","n":1,"max_tokens":1,"\\u006e":5,"max_tokens":70}'), 70, 0, 5),
        ((COMPLETIONS, '{"prompt":"a","n":5,"top_p":NaN}'.encode("utf-16")), 16, 0, 5),
        ((COMPLETIONS, b'\xef\xbb\xbf{"prompt":"\\ud800","n":5}'), 16, 0, 5),
        (response(max_output_tokens=None, max_tokens=1, n=5), None, 0, 1),
        (message(max_tokens="50", max_completion_tokens=1, min_tokens=4), 50, 4, 1),
        ((EMBEDDINGS, {"input": "a", "n": 5}), 0, 0, 1),
        (generate(), 128, 0, 1),
        (generate(sampling_params={"beam_width": 64}), 128, 0, 64),
        (("/generate", {"inputs": "a", "parameters": {"max_new_tokens": 4000, "best_of": 2}}), 4000, 0, 2),
        (("/generate_stream", {"inputs": "a"}), None, 0, 1),
        (("/encode", {"text": "a", "sampling_params": {"max_new_tokens": 9}}), 0, 0, 1),
        (("/invocations", {"prompt": "a", "max_tokens": 9, "n": 2}), 9, 0, 2),
        (("/invocations", {"input": "a"}), 0, 0, 1),
        (("/invocations", {"input": "a", "messages": [HELLO], "max_tokens": 9}), 9, 0, 1),
        (generate(sampling_params={"max_new_tokens": 9, "n": 2, "ignore_eos": True}), 9, 9, 2),
        (generate(sampling_params=[{"max_new_tokens": 9}, {"max_new_tokens": None}]), None, 0, 1),
    ],
)
async def test_answers(cost, shape, limit, floor, n):
    got = await cost(shape)
    assert (got.max_tokens, got.min_tokens, got.n) == (limit, floor, n)


@pytest.mark.parametrize(
    ("shape", "tokens"),
    [
        (completion(["ab", "é"]), [2, 2]),
        (completion(["11", "222"]), [2, 3]),
        (completion(["11", 222.0]), [2]),
        (completion([[1, 2, 3], [4]]), [3, 1]),
        (completion("a" * 99, truncate_prompt_tokens="7"), [7]),
        (completion("a" * 20_000, truncate_prompt_tokens=-1), [9_999]),
        (response("a" * 20_000, truncation=None), [9_999]),
        (chat(HELLO, kv_transfer_params={"prompt_token_ids": [1] * 500}, truncate_prompt_tokens=1), [500]),
        (chat(HELLO, kv_transfer_params={"prompt_token_ids": [1]}), [13]),
        (message(HELLO, kv_transfer_params={"prompt_token_ids": [1] * 500}), [500]),
        (response(kv_transfer_params={"prompt_token_ids": [1] * 500}), [500]),
        (chat(HELLO, input_ids=[1] * 500), [500]),
        (completion("ab", prompt_embeds=["A" * 27_300]), [2, 10]),
        ((CHAT + "/batch", {"messages": [[HELLO], [HELLO, HELLO]]}), [13, 26]),
        ((EMBEDDINGS, {"input": ["a", "bb"]}), [1, 2]),
        ((EMBEDDINGS, {"messages": [HELLO, HELLO]}), [26]),
        ((EMBEDDINGS, {"input": "a", "messages": [HELLO]}), [1, 13]),
        ((EMBEDDINGS, {"input": [[HELLO], [HELLO]]}), [13, 13]),
        (("/v1/rerank", {"query": "qq", "documents": ["a", "bbb"]}), [11, 13]),
        (("/v1/score", {"data_1": ["a", "bb"], "data_2": ["c", "dd"]}), [10, 12]),
        (generate(text=["a", "bb"]), [1, 2]),
        (generate(text=None, input_ids=[[1, 2], [3]]), [2, 1]),
        (generate(text=None, input_embeds=[[0.5, 0.5]] * 7), [7]),
        (generate(image_data=["a.png", "b.png"]), [3 + 2 * 2048]),
        (("/generate", b'{"unknown":"abc"}'), [17 + 512]),
        (("/generate", {"inputs": "abc"}), [3]),
        (("/encode", {"input_ids": [[1, 2], [3]]}), [2, 1]),
        (("/classify", {"text": ["a", "bb"]}), [1, 2]),
        (("/v1/classify", {"input": ["a", "bb"]}), [1, 2]),
        (("/pooling", {"input": ["a", "bb"], "padding": "max_length"}), [10_000, 10_000]),
        (("/v2/embed", {"texts": ["a", "b" * 20_000]}), [1, 10_000]),
        (("/v2/embed", {"images": ["data:,"]}), [2048]),
        (("/v2/embed", {"inputs": [{"content": [text("abc")]}]}), [5]),
        (("/v1/score", {"query": "q" * 100, "items": ["a", "bb"]}), [109, 110]),
        (("/v1/score", {"query": [1, 2, 3], "items": [[4], [5, 6]]}), [16, 20]),
        (("/v1/rerank", {"query": "q", "documents": ["a", "bb"], "instruction": "i" * 100}), [110, 111]),
        (("/invocations", {"query": "qq", "documents": ["a", "bbb"]}), [11, 13]),
        (("/invocations", {"prompt": "ab", "messages": [HELLO]}), [2, 13]),
    ],
)
async def test_prompts(cost, shape, tokens):
    assert [prompt.tokens for prompt in (await cost(shape)).prompts] == tokens


@pytest.mark.parametrize(
    ("open_ended", "limits"),
    [((), [16, 16, 5]), (("null",), [16, None, 5]), (("absent", "null"), [None, None, 5])],
)
async def test_engines_differ_on_a_completion_with_no_limit(cost, open_ended, limits):
    model = MODEL._replace(open_ended=frozenset(open_ended))
    shapes = [
        (COMPLETIONS, {"prompt": "a"} | limit) for limit in ({}, {"max_tokens": None}, {"max_tokens": 5})
    ]
    assert [(await cost(shape, model)).max_tokens for shape in shapes] == limits


@pytest.mark.parametrize(
    ("shape", "of_prompt", "of_answer"),
    [
        (completion(prompt_logprobs=0), 0, None),
        (completion(prompt_logprobs=-1.0), -1, None),
        (completion(echo="TRUE", logprobs=0), 0, 0),
        (completion([[1, 2]], echo=1.0, logprobs=5, prompt_logprobs=None), 5, 5),
        (completion(echo=True), None, None),
        (completion(echo="off", logprobs=5), None, 5),
        (completion(use_beam_search=True, n=4), None, 8),
        (chat(echo="y"), 0, None),
        (chat(echo=True, logprobs=True, top_logprobs=3), 3, 3),
        (chat(prompt_logprobs=2, echo=True), 2, None),
        ((CHAT + "/batch", {"messages": [[HELLO]], "echo": True}), 0, None),
        ((CHAT + "/batch", {"messages": [[HELLO]], "prompt_logprobs": 1}), 1, None),
        (response(include=["message.output_text.logprobs"], top_logprobs=4, echo=True), None, 4),
        (generate(return_logprob=True, top_logprobs_num=2), None, 2),
        (generate(return_logprob=[False, True], logprob_start_len=[-1, 0]), 0, 0),
    ],
)
async def test_every_spelling_of_logprobs(cost, shape, of_prompt, of_answer):
    got = await cost(shape)
    assert (got.prompt_logprobs, got.answer_logprobs) == (of_prompt, of_answer)
    assert got.reads_cache is (of_prompt is None)


async def test_prefixes_are_shared_only_where_the_engine_shares_them(cost):
    async def prefix(prompt="aaaabbbbccccd", model=MODEL, **fields):
        return (await cost(completion(prompt, **fields), model)).prompts[0].block_hashes

    plain = await prefix()
    assert len(set(plain)) == 3
    assert await prefix(list(b"aaaabbbbcccc")) == plain
    assert [a == b for a, b in zip(plain, await prefix("aaaaXbbbcccc"), strict=True)] == [True, False, False]
    for other in (prefix(cache_salt="s"), prefix(lora_path="l"), prefix(model=MODEL._replace(name="lora"))):
        assert set(await other).isdisjoint(plain)
    assert not await prefix(truncate_prompt_tokens=8)


async def test_a_chunk_is_a_prefix_under_the_same_model_and_salt(estimator, backend):
    request = await read(estimator, chat(HELLO, model="lora", cache_salt="s", n=4))
    assert (await estimator.count(request, MODEL, backend)).sliceable
    expected = {"model": "lora", "cache_salt": "s", "prompt": list(b"<Hell"), "max_tokens": 1}
    assert json.loads(request.chunk_body(5)).items() >= expected.items()


@pytest.mark.parametrize(
    "shape",
    [
        chat(echo=True),
        chat(truncate_prompt_tokens=8),
        chat(say("user", [text("Hello there"), IMAGE])),
        chat(kv_transfer_params={"do_remote_prefill": True}),
        response(previous_response_id="resp_1"),
        completion(["Hello there"] * 2),
        completion(suffix="end"),
        (EMBEDDINGS, {"input": "Hello there"}),
        generate(text="Hello there", lora_path="l"),
    ],
)
async def test_no_chunks_where_they_would_miss(cost, shape):
    assert not (await cost(shape)).sliceable


@pytest.mark.parametrize(
    "shape",
    [
        chat(say("user", [text("See"), {"type": "image_url", "image_url": {"url": "media.png"}}])),
        chat(say("user", [{"video_url": "media.png"}])),
        chat(say("user", [text("See") | {"uuid": "u", "image_url": "media.png"}])),
        chat(say("user", [{"type": "a type of the future", "link": "media.png"}])),
        chat(say("assistant", "", reasoning_content={"type": "prompt_embeds", "data": "media.png"})),
        response([say("user", [{"type": "input_image", "image_url": "media.png"}])]),
        response(
            [{"type": "function_call_output", "output": [{"type": "input_image", "image_url": "media.png"}]}]
        ),
        message(say("user", [{"type": "image", "source": {"type": "url", "url": "media.png"}}])),
        message(
            say(
                "user",
                [{"type": "tool_result", "content": [{"type": "image", "source": {"url": "media.png"}}]}],
            )
        ),
        (EMBEDDINGS, {"messages": [say("user", [{"type": "audio_url", "audio_url": {"url": "media.png"}}])]}),
    ],
)
async def test_media_is_guessed_and_never_shown_to_the_tokenizer(estimator, backend, shape):
    request = await read(estimator, shape)
    assert estimator.estimate(request, MODEL) is None
    got = await estimator.count(request, MODEL, backend)
    assert (got.exact, got.sliceable, got.media_items) == (False, False, 1)
    assert got.media_bytes >= len("media.png")
    assert backend.bodies
    assert not any(b"media.png" in body for body in backend.bodies)


async def test_a_media_guess_falls_slowly_and_rises_at_once(estimator, backend):
    first_guess = 2048 + len("\n") + DIGEST_CHARS

    async def guess_then_learn(image_tokens):
        request = await read(estimator, chat(say("user", [text("See"), IMAGE, IMAGE])))
        guessed = (await estimator.count(request, MODEL, backend)).prompt_tokens
        estimator.learn(request, MODEL, Usage(5 + 2 * image_tokens, 1))
        return round((guessed - 5) / 2)

    guesses = [await guess_then_learn(tokens) for tokens in [300] * 12 + [3000, 300]]
    assert (guesses[0], guesses[5], guesses[12], guesses[13]) == (first_guess, first_guess, 300, 3000)


async def test_stored_history_is_remembered_or_else_guessed(estimator, cost):
    estimator.note_history("resp_1", 750)
    assert (await cost(response("a", previous_response_id="resp_1"))).prompt_tokens == 753
    assert (await cost(response("a", previous_response_id="resp_2"))).prompt_tokens == 4099


def too_long(limit):
    return 400, b'{"error":{"message":"This model\'s maximum context length is %d tokens. However' % limit


async def test_only_vllm_is_trusted_to_truncate(cost):
    shape = completion("a" * 5000, truncate_prompt_tokens=10)
    assert (await cost(shape)).prompt_tokens == 10
    assert (await cost(shape, MODEL._replace(is_vllm=False))).prompt_tokens == 5000


async def test_only_a_prompt_that_is_sure_to_be_rejected_goes_free(estimator, backend):
    async def tokens(shape, model=MODEL):
        request = await read(estimator, shape)
        cost = await estimator.count(request, model, backend)
        return ("free", cost.prompt_tokens, cost.exact) if request.will_be_rejected else cost.prompt_tokens

    assert await tokens(completion("a" * 12_000)) == ("free", 12_000, True)
    assert await tokens(completion("a" * 10_000)) == 9_999
    assert await tokens(completion("a" * 10_001), MODEL._replace(is_vllm=False)) == 9_999
    assert await tokens((EMBEDDINGS, {"input": "a" * 10_001})) == 10_000
    assert (
        await tokens(chat(HELLO, echo=True, kv_transfer_params={"prompt_token_ids": [1] * 10_001})) == 9_999
    )
    assert await tokens(chat(say("user", [text("a" * 9_990), IMAGE]))) == 9_999
    assert (await tokens(chat(say("user", [text("a" * 12_000), IMAGE]))))[0] == "free"
    backend.reply = too_long(20_000)
    assert await tokens(completion("a" * 30_000)) == ("free", 10_001, False)
    assert await tokens(completion("a" * 30_000, truncate_prompt_tokens=4000)) == 4000
    backend.reply = too_long(5000)
    assert await tokens(completion("a" * 6000)) == 6004
    backend.reply = 400, b'{"error":{"message":"Bad value: ' + too_long(20_000)[1]
    assert await tokens(completion("a" * 6000)) == 6004


@pytest.mark.parametrize(
    ("body", "code", "cause"),
    [
        (b"", "invalid_json", "not valid JSON"),
        (b'{"prompt": "a",}', "invalid_json", "column 1[56]"),
        (b'{"prompt": "\xff"}', "invalid_json", "utf-8"),
        (b"[]", "invalid_json", "must be a JSON object"),
        (b'{"a":' + b"[" * 50_000, "invalid_json", "nested too deeply"),
        (b'{"prompt":"a","n":"1000000"}', "fan_out_too_large", "n is 1,000,000"),
        (b'{"prompt":[%b""]}' % (b'"",' * 200_000), "fan_out_too_large", "200,001"),
        (b'{"prompt":[%b""],"n":16000}' % (b'"",' * 99), "fan_out_too_large", "1,600,000"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
async def test_bad_input_is_refused_with_its_cause(estimator, body, code, cause):
    with pytest.raises(GateError, match=cause) as caught:
        await read(estimator, (COMPLETIONS, body))
    assert (caught.value.status, caught.value.code) == (400, code)


async def test_a_heavy_body_gets_the_cost_of_a_light_one(estimator, cost):
    heavy = chat(HELLO, model="m", padding=[0] * 200_000)
    assert await cost(heavy) == await cost(chat(HELLO))
    assert await estimator.read_model(json.dumps(heavy[1]).encode()) == "m"
    assert await estimator.read_model(b"{") is None
