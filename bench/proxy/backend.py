"""A backend that costs next to nothing, and looks enough like vLLM for the gate to do all its work.

The first token goes at once. After that each step gives every answer one token, and a stream's
event carries the time at which it was sent.
"""

import asyncio
import json
import re
import sys
from collections import Counter
from pathlib import Path
from time import monotonic_ns
from typing import Any, cast

import uvloop
from httptools import HttpRequestParser
from huggingface_hub import hf_hub_download, try_to_load_from_cache
from jinja2 import Template
from tokenizers import Tokenizer

MODEL = "bench"
TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
CONTEXT_TOKENS = 2_000_000

_BLOCKS, _BLOCK_TOKENS = 1_000_000, 64
_MAX_READ_BYTES = 5 << 20
_STREAMED = re.compile(rb'"stream": ?true')
_MAX_TOKENS = re.compile(rb'"max_tokens": ?(\d+)')
_STREAM_HEAD = b"HTTP/1.1 200 OK\r\ncontent-type: text/event-stream\r\ntransfer-encoding: chunked\r\n\r\n"
_EVENT = (
    b'data: {"id":"chatcmpl-0123456789abcdef","object":"chat.completion.chunk","created":%d,"model":"bench",'
    b'"choices":[{"index":0,"delta":{"content":" word"},"logprobs":null,"finish_reason":null}]}\n\n'
)
_END = b"e\r\ndata: [DONE]\n\n\r\n0\r\n\r\n"
_ANSWER = (
    b'{"id":"chatcmpl-0123456789abcdef","object":"chat.completion","created":0,"model":"bench","choices":'
    b'[{"index":0,"message":{"role":"assistant","content":"word"},"finish_reason":"length"}],'
    b'"usage":{"prompt_tokens":%d,"completion_tokens":%d}}'
)
_TOO_LONG = b'{"error":{"message":"This model\'s maximum context length is %d tokens."}}' % CONTEXT_TOKENS
# vLLM's page is about 80 KB, nearly all of it histograms, and the gate reads it several times a second.
_HISTOGRAMS = "".join(
    f'vllm:request_time_{at // 20}_seconds_bucket{{engine="0",le="{at % 20}.0",model_name="{MODEL}"}} 0.0\n'
    for at in range(1000)
)


class Engine:
    def __init__(self) -> None:
        self.answers: set[Exchange] = set()
        self.generated_tokens = 0
        self._calls: Counter[str] = Counter()
        self._tokenizer: Any = Tokenizer.from_file(_fetched("tokenizer.json"))
        if hasattr(self._tokenizer, "compile"):
            self._tokenizer = self._tokenizer.compile()
        config = json.loads(Path(_fetched("tokenizer_config.json")).read_bytes())
        self._template = Template(config["chat_template"])

    async def run(self, step_s: float) -> None:
        while True:
            await asyncio.sleep(step_s)
            event = _chunk(_EVENT % monotonic_ns())
            for answer in list(self.answers):
                answer.add_token(event)

    def control(self, path: bytes, body: bytes) -> bytes:
        self._calls[path.decode()] += 1
        card = {"id": MODEL, "owned_by": "vllm", "root": TOKENIZER, "max_model_len": CONTEXT_TOKENS}
        if path == b"/metrics":
            return self._metrics().encode()
        if path == b"/tokenize":
            query = json.loads(body)
            text = query.get("prompt") or self._template.render(query, add_generation_prompt=True)
            ids = self._tokenizer.encode(text, add_special_tokens=False).ids
            return json.dumps({"count": len(ids), "tokens": ids, "max_model_len": CONTEXT_TOKENS}).encode()
        if path == b"/v1/models":
            return json.dumps({"object": "list", "data": [card]}).encode()
        return json.dumps({"version": "0.35.0", "calls": self._calls}).encode()

    def _metrics(self) -> str:
        held_blocks = sum(answer.held_tokens // _BLOCK_TOKENS + 1 for answer in self.answers)
        labels = f'{{engine="0",model_name="{MODEL}"}}'
        return (
            f'vllm:cache_config_info{{block_size="{_BLOCK_TOKENS}",enable_prefix_caching="True",'
            f'engine="0",num_gpu_blocks="{_BLOCKS}"}} 1.0\n'
            f"vllm:kv_cache_usage_perc{labels} {held_blocks / _BLOCKS}\n"
            f"vllm:num_requests_running{labels} {len(self.answers)}\n"
            f"vllm:num_requests_waiting{labels} 0\n"
            f"vllm:generation_tokens_total{labels} {self.generated_tokens}\n{_HISTOGRAMS}"
        )


class Exchange(asyncio.Protocol):
    def __init__(self, engine: Engine) -> None:
        self.held_tokens = 0
        self._engine = engine
        self._parser = HttpRequestParser(self)
        self._path, self._body = b"", bytearray()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)

    def connection_lost(self, exc: Exception | None) -> None:
        self._engine.answers.discard(self)

    def data_received(self, data: bytes) -> None:
        self._parser.feed_data(data)

    def on_url(self, url: bytes) -> None:
        self._path += url

    def on_body(self, piece: bytes) -> None:
        if len(self._body) <= _MAX_READ_BYTES:
            self._body += piece

    def on_message_complete(self) -> None:
        path, body = self._path, bytes(self._body)
        self._path, self._body = b"", bytearray()
        if len(body) > _MAX_READ_BYTES:
            self._reply(_TOO_LONG, b"400 Bad Request")
        elif path.endswith(b"/completions") and (limit := _MAX_TOKENS.search(body)):
            self._streamed = bool(_STREAMED.search(body))
            self._prompt_tokens = self.held_tokens = len(body) // 4
            self._answer_tokens = int(limit[1])
            self._engine.answers.add(self)
            self.add_token(_STREAM_HEAD + _chunk(_EVENT % monotonic_ns()))
        else:
            self._reply(self._engine.control(path, body))

    def add_token(self, event: bytes) -> None:
        self._engine.generated_tokens += 1
        self.held_tokens += 1
        is_last = self.held_tokens == self._prompt_tokens + self._answer_tokens
        if is_last:
            self._engine.answers.discard(self)
        if self._streamed:
            self._transport.write(event + _END if is_last else event)
        elif is_last:
            self._reply(_ANSWER % (self._prompt_tokens, self._answer_tokens))

    def _reply(self, body: bytes, status: bytes = b"200 OK") -> None:
        head = b"HTTP/1.1 %b\r\ncontent-type: application/json\r\ncontent-length: %d\r\n\r\n"
        self._transport.write(head % (status, len(body)) + body)


def _fetched(name: str) -> str:
    cached = try_to_load_from_cache(TOKENIZER, name)
    return cached if isinstance(cached, str) else str(hf_hub_download(TOKENIZER, name))


def _chunk(data: bytes) -> bytes:
    return b"%x\r\n%b\r\n" % (len(data), data)


async def _serve(port: int, step_s: float) -> None:
    engine = Engine()
    await asyncio.get_running_loop().create_server(lambda: Exchange(engine), "127.0.0.1", port, backlog=4096)
    await engine.run(step_s)


if __name__ == "__main__":
    uvloop.run(_serve(int(sys.argv[1]), float(sys.argv[2])))
