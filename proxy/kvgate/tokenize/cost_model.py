"""A request and its counts as a `Cost`: the context limit, truncation, guesses and block hashes."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from kvgate.routes.media import DIGEST_CHARS
from kvgate.routes.parsed import ParsedRequest, Source
from kvgate.tokenize.counter import Count
from kvgate.tokenize.guesses import Guesser
from kvgate.tokenize.images import ImageTokens
from kvgate.tokenize.resume import chain_hashes, seed_of
from kvgate_policies.cost import Cost, Prompt

# A default system prompt, and the preamble of a list of tools.
_FIRST_ALLOWANCE_TOKENS = 512
_USUAL_BYTES_PER_TOKEN = 4


class Model(NamedTuple):
    name: str
    root: str | None
    """The base model's folder or repository, as the backend names it."""
    max_model_len: int
    hash_block_tokens: int
    is_vllm: bool = True
    """Only vLLM is known to reject a prompt over its context, and to cut it only as asked."""
    open_ended: frozenset[str] = frozenset()
    """Which of an `absent` and a `null` limit let a completion run to the end of the context."""
    max_prompt_tokens: int | None = None
    """Where another engine says so, every backend rejects a longer prompt."""


class CostModel:
    """For one model."""

    def __init__(self, model: Model, image_tokens: Callable[[], ImageTokens | None] = lambda: None) -> None:
        self.guesser = Guesser(image_tokens)
        self._model = model
        self._allowance_tokens = _FIRST_ALLOWANCE_TOKENS
        """The most that the template was seen to add beyond a source's own bound."""

    def cost(
        self, request: ParsedRequest, counts: Sequence[Count | None], history: int | None = None
    ) -> Cost:
        """A source with no count takes its bound. `history` is the tokens of a stored conversation."""
        model = self._model
        counted = list(zip(request.sources, counts, strict=True))
        request.excess_tokens = 0
        if self._will_be_rejected(request, counted):
            request.will_be_rejected = True
            return self._cost_as_sent(request, counted)

        prompts, exact = [], True
        for source, count in counted:
            prompts.append(self._prompt(request, source, count, history))
            if count is None or not count.sure or source.guesses:
                exact = False
        first_ids = counts[0].ids if counts[0] else None
        if request.hidden_ids is not None and request.hidden_ids != first_ids:
            # Whether they are used depends on the engine and its version, so take the larger.
            hidden_tokens = min(len(request.hidden_ids), self._room(request))
            exact = exact and hidden_tokens >= prompts[0].tokens and request.prompt_logprobs is None
            prompts = [Prompt(max(hidden_tokens, prompts[0].tokens))]
        elif not exact and request.truncate_tokens is None:
            request.counted_tokens = _counted_tokens(counted)

        reads_cache = request.prompt_logprobs is None
        holds_ids = (
            exact and len(prompts) == 1 and bool(prompts[0].block_hashes) and request.sources[0].faithful
        )
        sliceable = holds_ids and reads_cache and request.chunkable
        request.token_ids = first_ids if sliceable else None
        limit = None if request.unstated_limit in model.open_ended else request.max_tokens
        longest = model.max_model_len if limit is None else min(limit, model.max_model_len)
        return Cost(
            prompts,
            max_tokens=None if limit is None else longest,
            min_tokens=longest if request.ignores_eos else min(request.min_tokens, longest),
            n=request.n,
            hash_block_tokens=model.hash_block_tokens,
            exact=exact,
            reads_cache=reads_cache,
            sliceable=sliceable,
            prompt_logprobs=request.prompt_logprobs,
            answer_logprobs=request.answer_logprobs,
            media_items=request.media_items,
            media_bytes=request.media_bytes,
        )

    def _will_be_rejected(self, request: ParsedRequest, counted: list[tuple[Source, Count | None]]) -> bool:
        """The engine checks a prompt before it runs it, and its error is the one that clients know."""
        most = self._model.max_model_len if self._model.is_vllm else self._model.max_prompt_tokens
        if not self._model.is_vllm and len(counted) > 1:
            return False  # Only vLLM is known to check a whole list before it runs any of it.
        # A pooling model may be set to take a long input in chunks.
        if most is None or request.truncate_tokens is not None or request.max_tokens == 0:
            return False
        # The engine never sees the digests, and the media that it does see could take fewer tokens.
        most += DIGEST_CHARS * request.media_items
        return any(
            count and count.sure and source.faithful and count.tokens > most for source, count in counted
        )

    def _cost_as_sent(self, request: ParsedRequest, counted: list[tuple[Source, Count | None]]) -> Cost:
        """For the log and the client. A backend that refused to count has told only the least size."""
        return Cost(
            [Prompt(count.tokens if count else source.most_tokens) for source, count in counted],
            max_tokens=request.max_tokens,
            n=request.n,
            hash_block_tokens=self._model.hash_block_tokens,
            exact=all(source.is_counted or (count and count.ids) for source, count in counted),
        )

    def _room(self, request: ParsedRequest) -> int:
        """The longest prompt that can run: an answer needs a token of the context."""
        return max(1, self._model.max_model_len - (request.max_tokens != 0))

    def _prompt(
        self, request: ParsedRequest, source: Source, count: Count | None, history: int | None
    ) -> Prompt:
        if count is None:
            tokens = source.most_tokens + (self._allowance_tokens if source.templated else 0)
        else:
            tokens = count.tokens
            if source.templated and count.ids:
                self._allowance_tokens = max(self._allowance_tokens, tokens - source.most_tokens)
        is_bound = count is None and not source.is_counted
        likely = -(-source.most_tokens // _USUAL_BYTES_PER_TOKEN) if is_bound else tokens
        if source.guesses:
            guesses = [guess for guess in source.guesses if history is None or guess.kind != "history"]
            guessed = math.ceil(self.guesser.tokens(guesses)) + (history or 0)
            tokens, likely = tokens + guessed, likely + guessed

        most = self._room(request)
        if self._model.is_vllm and request.truncate_tokens is not None and request.truncate_tokens > 0:
            most = min(most, request.truncate_tokens)
        # Which end is cut depends on the model. A guess that overshoots the context cuts nothing.
        may_be_cut = tokens > most and request.truncate_tokens is not None
        if request.pads_to_context:
            return Prompt(self._room(request))
        tokens = max(1, min(tokens, most))
        request.excess_tokens += max(tokens - likely, 0)
        if may_be_cut or not (source.hashable and count and count.ids) or count.tokens > most:
            return Prompt(tokens)
        # Other engines may be sent a name that they do not list, such as SGLang's `base:adapter`.
        name = self._model.name if self._model.is_vllm else request.model
        seed = seed_of(name, request.adapter, request.cache_salt)
        return Prompt(tokens, chain_hashes(count.ids, self._model.hash_block_tokens, seed))


def _counted_tokens(counted: list[tuple[Source, Count | None]]) -> int | None:
    if any(count is None for _, count in counted):
        return None
    return sum(count.tokens for _, count in counted if count)
