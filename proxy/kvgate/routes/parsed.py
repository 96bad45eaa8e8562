"""What a request's body says about its cost, before anything is counted."""

from array import array
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

import msgspec

if TYPE_CHECKING:
    TokenIds: TypeAlias = array[int]
else:
    TokenIds = array
"""Four bytes a token, where a list would take forty."""

Query: TypeAlias = dict[str, Any]
"""A body for `/tokenize`, without the model, and with a digest in place of each media item."""


class Guess(NamedTuple):
    """Part of a prompt that cannot be counted, such as three images."""

    kind: str
    units: float
    pixels: tuple[int, int] | None = None
    """The width and height of one image whose bytes are in the request."""


class Listing(NamedTuple):
    """Where a request keeps its prompts, if it can be split."""

    fields: tuple[str, ...]
    """The lists that have one item for each prompt."""
    n: int = 1
    top_n: int = 0
    """How many of the best results a rerank keeps; 0 is all."""


@dataclass(slots=True)
class Source:
    """One prompt, in the best form that the body gives it."""

    most_tokens: int
    """Bounds the part that is not guessed, but for what a template adds once."""
    ids: TokenIds | None = None
    query: Query | bytes | None = None
    """Packed if it came from a heavy body."""
    second_query: Query | bytes | None = None
    """What the engine renders instead if its template rejects `query`."""
    templated: bool = False
    guesses: tuple[Guess, ...] = ()
    faithful: bool = True
    """The engine will run exactly the ids that `query` gives, and not just about as many."""
    hashable: bool = True
    """Prompts whose ids begin alike also begin alike in the engine, whatever is guessed."""

    @property
    def is_counted(self) -> bool:
        """It came as ids or rows, so `most_tokens` is their number."""
        return self.query is None and not self.templated


@dataclass(slots=True)
class ParsedRequest:
    model: str | None = None
    """None asks for the backend's default."""
    is_plain_json: bool = True
    """It is no form, and takes none of Python's liberties with JSON, so a field can be added to it."""
    streamed: bool = False
    omits_usage: bool = False
    """A stream that has no usage as it stands, and would have one under `include_usage`."""
    priority: int | None = None
    """The engine's own field, if the client set it."""
    session_ids: tuple[str, ...] = ()
    """The names that the body gives its conversation."""
    has_answers: bool = False
    has_tool_results: bool = False
    transfers_kv: bool = False
    """It is one half of a disaggregated request, so its cache is sent to another node or comes from one."""
    has_remote_prefill: bool = False
    """It is the second half, for which the prefill node keeps its blocks only so long."""
    previous_response_id: str | None = None
    response_id: str | None = None
    """The id that the client has chosen for its response."""
    background: bool = False
    """The engine answers at once, and generates after the reply has ended."""
    listing: Listing | None = None
    """Set if its prompts may be sent in parts."""
    options_digest: int | None = None
    """Set if it can have a dry run. Equal for requests that differ only in what they say."""

    sources: list[Source] = field(default_factory=list)
    """Counting drops their text, so that a queued request holds little beside its body."""
    hidden_ids: TokenIds | None = None
    """Ids that some engines run in place of the one prompt."""
    max_tokens: int | None = None
    unstated_limit: str | None = None
    """`absent` or `null` if `max_tokens` is a completion's default, on which engines differ."""
    min_tokens: int = 0
    ignores_eos: bool = False
    n: int = 1
    truncate_tokens: int | None = None
    """-1 is vLLM's for as many as fit."""
    pads_to_context: bool = False
    prompt_logprobs: int | None = None
    answer_logprobs: int | None = None
    cache_salt: str | None = None
    adapter: str | None = None
    """Where it is not named by `model`."""
    named_adapters: tuple[str, ...] = ()
    """All that it names outside `model`, for a tenant that may use only some."""
    chunkable: bool = True
    """Nothing in the request would make it miss the blocks that a chunk of its ids has cached."""
    media_items: int = 0
    media_bytes: int = 0

    is_quick: bool = False
    """Set by the estimator: the body has so few values that a hop to a thread is not worth its cost."""
    token_ids: TokenIds | None = None
    """Set by the estimator when the cost is `sliceable`."""
    will_be_rejected: bool = False
    """Set by the estimator: a prompt is sure to be over the context, so none will run."""
    counted_tokens: int | None = None
    """Set by the estimator: the prompts' tokens but for the guesses, if those are all that is unsure."""
    excess_tokens: int = 0
    """Set by the estimator: how far the bounds of uncounted prompts are likely to be above their counts."""

    def chunk_body(self, tokens: int) -> bytes:
        """A `/v1/completions` request that puts the prompt's first tokens in the prefix cache."""
        return self._body_of(prompt=self._first_ids(tokens), max_tokens=1)

    def probe_body(self, tokens: int) -> bytes:
        """The same for vLLM's `/v1/responses`, which runs these ids in place of its input."""
        ids = {"prompt_token_ids": self._first_ids(tokens)}
        return self._body_of(input="Hi", kv_transfer_params=ids, max_output_tokens=1, store=False)

    def _first_ids(self, tokens: int) -> list[int]:
        assert self.token_ids is not None, "only a sliceable request is sent in chunks"
        return self.token_ids[:tokens].tolist()

    def _body_of(self, **fields: object) -> bytes:
        fields |= {"model": self.model, "cache_salt": self.cache_salt, "temperature": 0}
        return msgspec.json.encode({name: value for name, value in fields.items() if value is not None})
