"""SageMaker's one route, on which the engine tells the API by the body's fields."""

from kvgate.routes.chat import parse_chat
from kvgate.routes.completions import parse_completion
from kvgate.routes.parsed import Source
from kvgate.routes.pooling import PAIR_FIELDS, parse_embeddings, parse_score
from kvgate.routes.reader import Reader

# Generation goes last, so that its limit on the answer is the one that stands.
_PARSERS = (
    ({"input"}, parse_embeddings),
    ({left for left, _ in PAIR_FIELDS}, parse_score),
    ({"prompt", "prompt_embeds"}, parse_completion),
    ({"messages"}, parse_chat),
)


def parse_invocation(reader: Reader) -> None:
    """A body that could be of several APIs is priced as all of them."""
    request = reader.request
    sources: list[Source] = []
    for names, parse in _PARSERS:
        if not names.isdisjoint(reader.fields):
            request.sources = []
            parse(reader)
            sources += request.sources
    request.sources, request.omits_usage = sources, False
    # Its reply has no one shape to merge, and a header may name an adapter that a chunk would lack.
    request.listing, request.chunkable, request.options_digest = None, False, None
