"""vLLM's model routes, served by one simulated process."""

import base64
import struct
import time
import uuid
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import msgspec
from aiohttp import web

from kvgate_loadtest.engine import bodies
from kvgate_loadtest.engine.bodies import ApiError, B, Body, Texts, bad_request
from kvgate_loadtest.engine.job import Job
from kvgate_loadtest.engine.model import VOCABULARY, Tokenizer, embedding_of, render_chat
from kvgate_loadtest.engine.process import Process
from kvgate_loadtest.engine.replies import (
    VERSION,
    ChatReply,
    CompletionReply,
    Json,
    MessagesReply,
    Reply,
    ResponsesReply,
    token_usage,
)

_DEFAULT_COMPLETION_TOKENS = 16
_MOST_PROMPTS = 1024
_MOST_STORED = 1000


def json_response(payload: object, status: int = 200) -> web.Response:
    return web.Response(body=msgspec.json.encode(payload), status=status, content_type="application/json")


@dataclass
class Api:
    process: Process
    model: str
    adapters: Sequence[str]
    stores_responses: bool
    tells_cached_tokens: bool
    _tokenizer: Tokenizer = field(default_factory=Tokenizer)
    _stored: dict[str, ResponsesReply] = field(default_factory=dict)

    def routes(self) -> list[web.RouteDef]:
        return [
            web.post("/v1/chat/completions", self._chat),
            web.post("/v1/chat/completions/render", self._render),
            web.post("/v1/completions", self._completions),
            web.post("/v1/responses", self._responses),
            web.get("/v1/responses/{id}", self._stored_response),
            web.post("/v1/responses/{id}/cancel", self._stored_response),
            web.post("/v1/messages", self._messages),
            web.post("/v1/messages/count_tokens", self._count_tokens),
            web.post("/v1/embeddings", self._embeddings),
            *(web.post(path, self._score) for path in ("/score", "/v1/score")),
            *(web.post(path, self._rerank) for path in ("/rerank", "/v1/rerank", "/v2/rerank")),
            web.post("/tokenize", self._tokenize),
            web.post("/detokenize", self._detokenize),
            web.get("/v1/models", self._models),
            web.get("/version", self._version),
        ]

    async def _chat(self, request: web.Request) -> web.StreamResponse:
        body = await self._read(request, bodies.ChatBody)
        if body.max_completion_tokens is not None:
            body.max_tokens = body.max_completion_tokens
        if body.echo and body.prompt_logprobs is None:
            body.prompt_logprobs = body.top_logprobs
        job = self._job(body, [render_chat(body.messages, body.tools, reply=body.add_generation_prompt)])
        return await self._generate(request, ChatReply(job, body, *self._heading(request, body, "chatcmpl-")))

    async def _render(self, request: web.Request) -> web.Response:
        """As under `--enable-scale-out`, with only the field that routers read."""
        body = await self._read(request, bodies.ChatBody)
        text = render_chat(body.messages, body.tools, reply=body.add_generation_prompt)
        return json_response({"token_ids": self._tokenizer.encode(text)})

    async def _completions(self, request: web.Request) -> web.StreamResponse:
        body = await self._read(request, bodies.CompletionBody)
        if body.stream and body.prompt_logprobs:
            raise bad_request("A stream cannot have prompt_logprobs.", "prompt_logprobs")
        echo = bool(body.echo)
        only_echo = echo and body.max_tokens == 0
        if only_echo:
            body.max_tokens, body.ignore_eos = 1, True
        elif body.max_tokens is None:
            body.max_tokens = _DEFAULT_COMPLETION_TOKENS
        if echo and body.prompt_logprobs is None:
            body.prompt_logprobs = body.logprobs
        reply = CompletionReply(
            self._job(body, body.prompt),
            body,
            *self._heading(request, body, "cmpl-"),
            tokenizer=self._tokenizer,
            echo=echo,
            only_echo=only_echo,
            logprobs=body.logprobs is not None,
        )
        return await self._generate(request, reply)

    async def _responses(self, request: web.Request) -> web.StreamResponse:
        body = await self._read(request, bodies.ResponsesBody)
        body.max_tokens, body.n = body.max_output_tokens, 1
        stored = self.stores_responses and body.store
        if body.background and not stored:
            raise bad_request("A background response needs the store.", "background")
        turns: list[Json] = []
        if body.previous_response_id is not None:
            previous = self._recall(body.previous_response_id)
            turns = [*previous.turns, {"role": "assistant", "content": previous.job.choices[0].text}]
        turns += [{"role": "user", "content": body.input}] if isinstance(body.input, str) else body.input
        ids = body.kv_transfer_params and body.kv_transfer_params.prompt_token_ids
        job = self._job(body, ids or [render_chat(_system_turn(body.instructions) + turns, body.tools)])
        reply = ResponsesReply(job, body, *self._heading(request, body, "resp_"), turns=turns)
        reply.id = body.request_id or reply.id
        if stored:
            self._stored[reply.id] = reply
            if len(self._stored) > _MOST_STORED:
                del self._stored[next(iter(self._stored))]
        if body.background and not body.stream:
            self._start(request, job)
            self.process.detach(job)
            return json_response(reply.whole())
        return await self._generate(request, reply)

    async def _stored_response(self, request: web.Request) -> web.Response:
        reply = self._recall(request.match_info["id"])
        if request.method == "POST":
            reply.job.break_off()
            self.process.end(reply.job)
        return json_response(reply.whole())

    async def _messages(self, request: web.Request) -> web.StreamResponse:
        body = await self._read(request, bodies.MessagesBody)
        if body.max_tokens is None:
            raise ApiError(
                400, "Bad Request", "1 validation error:\n  max_tokens is required", "body.max_tokens"
            )
        body.n = 1
        job = self._job(body, [render_chat(_system_turn(body.system) + body.messages, body.tools)])
        return await self._generate(
            request, MessagesReply(job, body, *self._heading(request, body, "chatcmpl-"))
        )

    async def _count_tokens(self, request: web.Request) -> web.Response:
        body = await self._read(request, bodies.MessagesBody)
        count = len(
            self._tokenizer.encode(render_chat(_system_turn(body.system) + body.messages, body.tools))
        )
        return json_response({"input_tokens": count, "context_management": {"original_input_tokens": count}})

    async def _embeddings(self, request: web.Request) -> web.Response:
        body = await self._read(request, bodies.EmbeddingBody)
        job = self._job(body, render_chat(body.messages, reply=False) if body.messages else body.input or "")
        await self._complete(request, job)
        data = []
        for choice in job.choices:
            vector = embedding_of(choice.digest)
            packed = base64.b64encode(struct.pack(f"<{len(vector)}f", *vector)).decode()
            embedding = packed if body.encoding_format == "base64" else vector
            data.append({"index": choice.index, "object": "embedding", "embedding": embedding})
        return json_response(self._listing(request, body, job, data))

    async def _score(self, request: web.Request) -> web.Response:
        body = await self._read(request, bodies.PairsBody)
        job, scores = await self._score_pairs(request, body)
        data = [{"index": index, "object": "score", "score": score} for index, score in enumerate(scores)]
        return json_response(self._listing(request, body, job, data))

    async def _rerank(self, request: web.Request) -> web.Response:
        body = await self._read(request, bodies.PairsBody)
        documents = _listed(body.documents)
        if body.query is None or not documents:
            raise bad_request("Reranking needs a query and documents.")
        job, scores = await self._score_pairs(request, body)
        best = sorted(range(len(scores)), key=scores.__getitem__, reverse=True)[: body.top_n or None]
        results = [
            {"index": n, "document": {"text": documents[n]}, "relevance_score": scores[n]} for n in best
        ]
        reply_id, model, _ = self._heading(request, body, "rerank-")
        usage = {"prompt_tokens": job.prompt_tokens, "total_tokens": job.prompt_tokens}
        return json_response({"id": reply_id, "model": model, "usage": usage, "results": results})

    async def _tokenize(self, request: web.Request) -> web.Response:
        body = await self._read(request, bodies.TokenizeBody)
        text = body.prompt
        if body.messages is not None:
            text = render_chat(body.messages, body.tools, reply=body.add_generation_prompt)
        if text is None:
            raise bad_request("Give a prompt or messages.")
        ids, context_tokens = self._tokenizer.encode(text), self.process.card.context_tokens
        return json_response(
            {"count": len(ids), "max_model_len": context_tokens, "tokens": ids, "token_strs": None}
        )

    async def _detokenize(self, request: web.Request) -> web.Response:
        body = await self._read(request, bodies.DetokenizeBody)
        return json_response({"prompt": self._tokenizer.decode(body.tokens)})

    async def _models(self, request: web.Request) -> web.Response:
        common = {"object": "model", "created": int(self.process.started_at_s), "owned_by": "vllm"}
        data = [
            {
                "id": name,
                **common,
                "root": name,
                "parent": self.model,
                "max_model_len": None,
                "permission": [],
            }
            for name in (self.model, *self.adapters)
        ]
        data[0] |= {"parent": None, "max_model_len": self.process.card.context_tokens}
        return json_response({"object": "list", "data": data})

    async def _version(self, request: web.Request) -> web.Response:
        return json_response({"version": VERSION})

    async def _read(self, request: web.Request, shape: type[B]) -> B:
        if request.content_type != "application/json":
            raise ApiError(400, "Bad Request", "The content type must be application/json.")
        body = bodies.parse(await request.read(), shape)
        if body.model and body.model not in (self.model, *self.adapters):
            raise ApiError(404, "NotFoundError", f"The model `{body.model}` does not exist.", "model")
        if (priority := _integer_header(request, "x-vllm-priority")) is not None:
            body.priority = priority
        return body

    def _heading(self, request: web.Request, body: Body, id_prefix: str) -> tuple[str, str, bool]:
        request_id = request.headers.get("x-request-id") if id_prefix != "resp_" else None
        return (
            id_prefix + (request_id or uuid.uuid4().hex[:16]),
            body.model or self.model,
            self.tells_cached_tokens,
        )

    def _listing(self, request: web.Request, body: Body, job: Job, data: list[Json]) -> Json:
        reply_id, model, _ = self._heading(request, body, "embd-")
        head = {"id": reply_id, "object": "list", "created": int(time.time()), "model": model}
        return head | {"data": data, "usage": token_usage(job.prompt_tokens, 0)}

    def _recall(self, response_id: str) -> ResponsesReply:
        if response_id not in self._stored:
            raise ApiError(
                404, "invalid_request_error", f"No response has the id {response_id!r}.", "response_id"
            )
        return self._stored[response_id]

    def _job(self, body: Body, texts: Texts) -> Job:
        """Take a string, token ids, or a list of either."""
        listed = texts if texts and isinstance(texts, list) and not isinstance(texts[0], int) else [texts]
        if len(listed) > _MOST_PROMPTS:
            raise bad_request(f"A request may have {_MOST_PROMPTS} prompts at most.", "prompt")
        adapter = body.model if body.model and body.model != self.model else ""
        return Job(self.process.card, body, [self._ids(text) for text in listed], adapter=adapter)

    def _ids(self, text: Any) -> list[int]:
        if isinstance(text, str):
            return self._tokenizer.encode(text)
        most = max(VOCABULARY, self.process.card.vocab_size)
        if not isinstance(text, list) or not all(
            isinstance(token, int) and 0 <= token < most for token in text
        ):
            raise bad_request(f"A prompt must be text, or token ids below {most}.", "prompt")
        return text

    def _start(self, request: web.Request, job: Job) -> None:
        self.process.start(job, _integer_header(request, "x-data-parallel-rank"))

    async def _score_pairs(self, request: web.Request, body: bodies.PairsBody) -> tuple[Job, list[float]]:
        queries, documents = (
            _listed(body.query or body.queries or body.text_1),
            _listed(body.documents or body.text_2),
        )
        if not documents or len(queries) not in (1, len(documents)):
            raise bad_request("Give one query for all the documents, or one for each.")
        job = self._job(body, [f"{queries[n % len(queries)]}\n{text}" for n, text in enumerate(documents)])
        await self._complete(request, job)
        return job, [choice.digest % 1_000_003 / 1_000_003 for choice in job.choices]

    async def _complete(self, request: web.Request, job: Job) -> None:
        self._start(request, job)
        try:
            async for _ in job.tokens():
                pass
        finally:
            self.process.end(job)

    async def _generate(self, request: web.Request, reply: Reply) -> web.StreamResponse:
        if not reply.body.stream:
            await self._complete(request, reply.job)
            return json_response(reply.whole())
        response = web.StreamResponse(headers={"content-type": "text/event-stream; charset=utf-8"})
        self._start(request, reply.job)
        try:
            await response.prepare(request)
            await response.write(reply.opening())
            try:
                async for tokens in reply.job.tokens():
                    await response.write(b"".join(map(reply.frames, tokens)))
                await response.write_eof(reply.closing())
            except ApiError as error:
                await response.write_eof(reply.failure(error))
        except ConnectionError:
            pass  # The client has gone, and ending the job is all that there is to do.
        finally:
            self.process.end(reply.job)
        return response


def _system_turn(content: Texts | None) -> list[Json]:
    return [{"role": "system", "content": content}] if content else []


def _listed(texts: str | list[str] | None) -> list[str]:
    return [texts] if isinstance(texts, str) else texts or []


def _integer_header(request: web.Request, name: str) -> int | None:
    try:
        return int(request.headers[name])
    except (KeyError, ValueError):
        return None
