"""The Completions API: one prompt or a list, as text, token ids or embeddings."""

from collections.abc import Sequence

import msgspec

from kvgate.routes.loose import as_int, as_text, utf8_bytes
from kvgate.routes.media import guess_media
from kvgate.routes.parsed import Guess, Listing, Source
from kvgate.routes.reader import Reader
from kvgate.routes.split import join_replies


def parse_completion(reader: Reader) -> None:
    fields, request = reader.fields, reader.request
    reader.read_sampling(default_max_tokens=16)
    if fields.get("max_tokens") is None:
        request.unstated_limit = "null" if "max_tokens" in fields else "absent"
    logprobs = as_int(fields.get("logprobs"))
    reader.read_logprobs(logprobs, if_echoed=logprobs)
    reader.read_truncation()
    request.sources = reader.prompts(fields.get("prompt"))
    if suffix := as_text(fields.get("suffix")):
        guesses = (Guess("items", utf8_bytes(suffix)),)
        for source in request.sources:
            source.guesses, source.hashable = guesses, False
    if embeds := fields.get("prompt_embeds"):
        request.sources += [
            Source(0, guesses=guess_media(request, [("embeds", tensor)])) for tensor in reader.listed(embeds)
        ]
    else:
        reader.allow_split("prompt")
    reader.allow_dry_run()


def merge_choices(listing: Listing, replies: Sequence[bytes], offsets: Sequence[int]) -> bytes:
    return msgspec.json.encode(join_replies("choices", replies, offsets))
