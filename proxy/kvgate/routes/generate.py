"""The native routes of SGLang and TGI. Most of SGLang's fields take a value, or one for each prompt."""

import re
from collections import defaultdict

from kvgate.routes.loose import as_bool, as_int, as_object, as_text
from kvgate.routes.media import guess_media
from kvgate.routes.parsed import Guess, Source
from kvgate.routes.reader import Reader, as_logprobs, as_max_tokens, as_name
from kvgate.routes.usage import Counts
from kvgate_policies.request import Usage

_SGLANG_PROMPTS = frozenset(("text", "input_ids", "input_embeds"))
_COUNT = re.compile(rb"\s?(\d{1,12})[,}]")


def parse_generate(reader: Reader) -> None:
    fields = reader.fields
    if "inputs" in fields and _SGLANG_PROMPTS.isdisjoint(fields):
        _read_tgi(reader)
    else:
        _read_sampling(reader)
        _read_prompts(reader)


def parse_generate_stream(reader: Reader) -> None:
    _read_tgi(reader)
    reader.request.streamed = True


def parse_encode(reader: Reader) -> None:
    """SGLang's embeddings, with the prompts of its `/generate`."""
    reader.request.max_tokens, reader.request.chunkable = 0, False
    _read_prompts(reader)


def _read_tgi(reader: Reader) -> None:
    fields, request = reader.fields, reader.request
    parameters = as_object(fields.get("parameters"))
    request.streamed = as_bool(fields.get("stream"))
    request.sources = reader.prompts(as_text(fields.get("inputs")))
    request.max_tokens = as_max_tokens(parameters.get("max_new_tokens"))
    if adapter := as_name(parameters.get("adapter_id")):
        request.adapter, request.named_adapters = adapter, (*request.named_adapters, adapter)
    reader.set_n(as_int(parameters.get("best_of")) or 1)
    if as_bool(parameters.get("decoder_input_details")):
        request.prompt_logprobs = 0


def _read_prompts(reader: Reader) -> None:
    fields, request = reader.fields, reader.request
    request.sources = reader.prompts(fields.get("text")) + reader.prompts(fields.get("input_ids"))
    embeds = reader.listed(fields.get("input_embeds"))
    batched = any(isinstance(rows, list) and rows and isinstance(rows[0], list) for rows in embeds[:1])
    request.sources += [
        Source(len(reader.listed(rows))) for rows in (embeds if batched else [embeds]) if rows
    ]
    media = [
        (kind, item)
        for kind in ("image", "audio", "video")
        for items in reader.listed(fields.get(f"{kind}_data"))
        for item in reader.listed(items)
    ]
    if media:
        guesses = guess_media(request, media)
        request.sources = request.sources or [Source(0)]
        if (prompts := len(request.sources)) > 1:  # Which prompt has which is not read, so they share alike.
            totals: defaultdict[str, float] = defaultdict(float)
            for guess in guesses:
                totals[guess.kind] += guess.units
            guesses = tuple(Guess(kind, units / prompts) for kind, units in totals.items())
        for source in request.sources:
            source.guesses, source.hashable = guesses, False


def find_meta_counts(reply: bytes) -> Counts | None:
    """The counts are in `meta_info`. A list holds one for each sequence, and no total."""
    start = reply.rfind(b'"meta_info":')
    if start < 0 or reply.endswith(b"]"):
        return None

    def count(key: bytes) -> int | None:
        at = reply.find(key, start)
        match = _COUNT.match(reply, at + len(key)) if at >= 0 else None
        return int(match[1]) if match else None

    prompt, answer = count(b'"prompt_tokens":'), count(b'"completion_tokens":')
    if prompt is None or answer is None:
        return None
    return Counts(Usage(prompt, answer), count(b'"cached_tokens":'))


def _read_sampling(reader: Reader) -> None:
    fields, request = reader.fields, reader.request
    samplings = [as_object(each) for each in reader.listed(fields.get("sampling_params"))]
    request.streamed = as_bool(fields.get("stream"))
    widths = (as_int(each.get(name)) or 1 for each in samplings for name in ("n", "beam_width"))
    reader.set_n(max(widths, default=1))
    limits = [as_max_tokens(each.get("max_new_tokens", 128)) for each in samplings or [{}]]
    request.max_tokens = None if None in limits else max(filter(None, limits))
    if len(samplings) == 1:
        request.min_tokens = max(0, as_int(samplings[0].get("min_new_tokens")) or 0)
        request.ignores_eos = as_bool(samplings[0].get("ignore_eos"))
    if any(map(as_bool, reader.listed(fields.get("return_logprob")))):
        request.answer_logprobs = as_logprobs(max(_ints(reader, "top_logprobs_num"), default=0))
        if max(_ints(reader, "logprob_start_len"), default=-1) >= 0:
            request.prompt_logprobs = request.answer_logprobs


def _ints(reader: Reader, name: str) -> list[int]:
    return [number for number in map(as_int, reader.listed(reader.fields.get(name))) if number is not None]
