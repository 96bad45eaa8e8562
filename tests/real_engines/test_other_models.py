"""Real embedding, reranking, speech and vision models on vLLM, behind a gate with no config."""

import asyncio
import json
import subprocess
from pathlib import Path

import pytest

from kvgate.tokenize.images import image_tokens_for
from tests.server.client import CHAT, get, send, until_empty
from tests.support.media import FORM, form, image_part, recording

pytestmark = pytest.mark.engines

TEXTS = ["Paris is the capital of France.", "Cats sleep all day.", "Lyon is in France."]


async def both(gate, url, path, body, **options):
    through, direct = await send(gate, path, body, **options), await send(url, path, body, **options)
    assert through.status == direct.status == 200, through.body
    return through.json, direct.json


async def test_an_embedding_model(start_gate, serving):
    with serving("embedder") as url:
        gate = await start_gate(url)
        assert not gate.fleet.configured[0].facts.has_kv_cache
        for path, body, key in [
            ("/v1/embeddings", {"input": TEXTS[0]}, "data"),
            ("/pooling", {"input": TEXTS[0]}, "data"),
            ("/invocations", {"input": TEXTS[0]}, "data"),
            ("/v2/embed", {"texts": TEXTS[:1]}, "embeddings"),
        ]:
            through, direct = await both(gate, url, path, body)
            assert through[key] == direct[key]
        name = "sentence-transformers/all-MiniLM-L6-v2"
        assert (await get(gate, f"/v1/models/{name}")).json["max_model_len"] == 256

        too_many = {"input": ["word"] * 2100}
        through, direct = [await send(each, "/v1/embeddings", too_many) for each in (gate, url)]
        assert (through.status, through.body) == (400, direct.body)

        gate = await start_gate(url, engine={"pool_tokens": 1024})
        words = {"input": [f"word {number}" for number in range(100)]}
        through, direct = await both(gate, url, "/v1/embeddings", words)
        assert gate.records[-1].parts > 1
        assert gate.records[-1].cost.prompt_tokens == through["usage"]["prompt_tokens"]
        assert through["usage"] == direct["usage"]
        for ours, theirs in zip(through["data"], direct["data"], strict=True):
            assert ours["embedding"] == pytest.approx(theirs["embedding"], abs=1e-5)
        await until_empty(gate)


async def test_a_reranker(start_gate, serving):
    with serving("reranker") as url:
        gate, query = await start_gate(url), "What is the capital of France?"
        for path in ("/v1/rerank", "/invocations"):
            through, direct = await both(gate, url, path, {"query": query, "documents": TEXTS})
            assert [each["index"] for each in through["results"]] == [0, 2, 1]
            assert through["usage"] == direct["usage"]
            assert gate.records[-1].cost.prompt_tokens >= through["usage"]["prompt_tokens"]
        through, direct = await both(gate, url, "/score", {"queries": query, "documents": TEXTS[:1]})
        assert through["data"] == direct["data"]

        backend = gate.fleet.configured[0]
        assert await backend.monitor.adapter.try_one_token(min(backend.facts.models), 60) == 200


async def test_a_speech_model(start_gate, serving):
    with serving("whisper") as url:
        gate, options = await start_gate(url), {"language": "en", "max_completion_tokens": 5}
        for path, seconds, clips in [("/v1/audio/transcriptions", 40, 2), ("/v1/audio/translations", 2, 1)]:
            through, direct = await both(
                gate, url, path, form(file=recording(seconds), **options), headers=FORM
            )
            assert through == direct
            assert gate.records[-1].cost.sequences == clips
        body = form(file=recording(2), stream="true", **options)
        streamed = await send(gate, "/v1/audio/transcriptions", body, headers=FORM)
        assert (streamed.events[-1], gate.records[-1].ending) == ("[DONE]", "completed")
        await until_empty(gate)


async def test_a_vision_model(start_gate, serving):
    with serving("vision") as url:
        gate = await start_gate(url)
        loader = gate.workers[0]._estimator.prepare(await gate.workers[0]._fleet.find_model(None))
        await asyncio.to_thread(loader.finished.wait)
        content = [image_part(640, 100), {"type": "text", "text": "What colour is it?"}]
        body = {"messages": [{"role": "user", "content": content}], "max_tokens": 4, "temperature": 0}
        through, direct = await both(gate, url, CHAT, body)
        assert through["choices"] == direct["choices"]
        assert 0 <= gate.records[0].cost.prompt_tokens - through["usage"]["prompt_tokens"] <= 16


PROCESSORS = [
    {"image_processor_type": "Qwen2VLImageProcessor", "patch_size": 14, "merge_size": 2}
    | {"min_pixels": 3136, "max_pixels": 1_003_520},
    {"image_processor_type": "Qwen2VLImageProcessorFast", "patch_size": 16, "merge_size": 2}
    | {"size": {"shortest_edge": 65_536, "longest_edge": 16_777_216}},
    {"image_processor_type": "PixtralImageProcessor", "patch_size": 16, "size": {"longest_edge": 1024}},
    {"image_processor_type": "Idefics3ImageProcessor", "image_seq_len": 169}
    | {"size": {"longest_edge": 1456}, "max_image_size": {"longest_edge": 364}},
]
SIZES = [(20, 20), (640, 480), (333, 1000), (1920, 1080), (3000, 90)]


def test_images_take_the_tokens_that_transformers_makes_of_them():
    tests = Path(__file__).parent.parent
    venv = subprocess.check_output([tests / "weightless_vllm" / "install"], text=True).strip()
    command = [
        f"{venv}/bin/python",
        tests / "cpu_engines" / "count_image_tokens.py",
        json.dumps([PROCESSORS, SIZES]),
    ]
    for settings, counts in zip(PROCESSORS, json.loads(subprocess.check_output(command)), strict=True):
        for size, count in zip(SIZES, counts, strict=True):
            assert count <= image_tokens_for(settings)(*size) <= count * 1.07 + 2, (settings, size)
