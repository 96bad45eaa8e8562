"""The Chat Completions API, and a conversation as a source of tokens: text to count, media to guess.

`/tokenize` would download any media that it is shown, so only parts known to be text are kept.
"""

from typing import Any

from kvgate.routes.loose import as_bool, as_int, as_objects, as_text, encode
from kvgate.routes.media import digest, guess_media, modality
from kvgate.routes.parsed import Guess, ParsedRequest, Query, Source
from kvgate.routes.reader import Reader, as_max_tokens

Message = dict[str, Any]

TEXT_FIELD_BY_TYPE = {
    "text": "text",
    "input_text": "text",
    "output_text": "text",
    "refusal": "refusal",
    "thinking": "thinking",
    "tool_reference": "name",
}
_TEMPLATE_FIELDS = (
    "tools",
    "documents",
    "chat_template",
    "chat_template_kwargs",
    "reasoning_effort",
    "response_format",
)
# A role's markers can take more tokens than its JSON takes bytes.
_TOKENS_PER_MESSAGE = 16
MAX_REPEATED_BYTES = 8 << 20


def parse_chat(reader: Reader) -> None:
    fields = reader.fields
    _read_sampling(reader)
    source = chat_source(reader.request, as_objects(fields.get("messages")), template_options(fields))
    # A server flag decides whether tools that may not be called are shown.
    source.faithful = not (fields.get("tools") and fields.get("tool_choice") == "none")
    reader.set_conversation(source)
    reader.allow_dry_run()


def parse_chat_batch(reader: Reader) -> None:
    fields, request = reader.fields, reader.request
    _read_sampling(reader)
    request.streamed = request.omits_usage = False
    add_conversations(request, reader.listed(fields.get("messages")), template_options(fields))


def template_options(fields: dict[str, Any], *, generates: bool = True) -> Query:
    """The fields of a chat request, beside its messages, that change its prompt."""
    options: Query = {name: fields[name] for name in _TEMPLATE_FIELDS if fields.get(name)}
    if as_bool(fields.get("continue_final_message")):
        options["continue_final_message"] = True
    # Every `/tokenize` adds one by default, and SGLang's refuses to be told so unless its template is Jinja.
    if not as_bool(fields.get("add_generation_prompt"), generates):
        options["add_generation_prompt"] = False
    options["add_special_tokens"] = as_bool(fields.get("add_special_tokens"))
    return options


def chat_source(request: ParsedRequest, messages: list[Message], options: Query) -> Source:
    """Also tells the request of the conversation's media and its tools' results."""
    media: list[Any] = []
    query = options | {"messages": [_without_media(message, media) for message in messages]}
    most_tokens = len(encode(query)) + _TOKENS_PER_MESSAGE * len(messages)
    source = Source(most_tokens, query=query, templated=True)
    request.has_answers |= any(message.get("role") == "assistant" for message in messages)
    request.has_tool_results |= any(message.get("role") == "tool" for message in messages)
    if media:
        source.guesses = guess_media(request, [(modality(part), part) for part in media])
    return source


def add_conversations(request: ParsedRequest, conversations: list[Any], options: Query) -> None:
    """Several under one set of options. Big options go by size, lest they be copied for each."""
    options_bytes = len(encode(options))
    copied = options_bytes * len(conversations) <= MAX_REPEATED_BYTES
    for messages in conversations:
        source = chat_source(request, as_objects(messages), options if copied else {})
        source.faithful = False
        if not copied:
            source.guesses += (Guess("items", options_bytes),)
            source.hashable = False
        request.sources.append(source)


def _read_sampling(reader: Reader) -> None:
    fields, request = reader.fields, reader.request
    reader.read_sampling(default_max_tokens=None)
    request.max_tokens = as_max_tokens(fields.get("max_completion_tokens"), request.max_tokens)
    alternatives = as_int(fields.get("top_logprobs")) or 0
    reader.read_logprobs(alternatives if as_bool(fields.get("logprobs")) else None, if_echoed=alternatives)
    reader.read_truncation()


def _without_media(message: Message, media: list[Any]) -> Message:
    """Moves each item to `media`, and leaves its digest in its place."""
    if "reasoning_content" in message:
        # The chat route renames this field, and `/tokenize` does not.
        message = message.copy()
        older_spelling = message.pop("reasoning_content")
        if message.get("reasoning") is None and older_spelling is not None:
            message["reasoning"] = older_spelling
    if isinstance(message.get("reasoning"), dict):
        media.append(message["reasoning"])
        message = message | {"reasoning": digest(message["reasoning"])}
    content = message.get("content")
    if content is None or isinstance(content, str):
        return message
    parts: list[str | dict[str, Any]] = []
    # vLLM iterates over whatever it is given, so an object stands for its keys.
    for part in content if isinstance(content, list | dict) else ():
        if isinstance(part, str):
            parts.append(part)
        elif text_part := _text_part(part):
            parts.append(text_part)
        else:
            media.append(part)
            parts.append({"type": "text", "text": digest(part)})
    return message | {"content": parts}


def _text_part(part: object) -> dict[str, Any] | None:
    if not isinstance(part, dict):
        return None
    field = TEXT_FIELD_BY_TYPE.get(as_text(part.get("type")))
    # With a `uuid`, vLLM goes by the part's keys and not by its type.
    if field is None or part.get("uuid") is not None:
        return None
    # `/tokenize` does not know the Responses API's names for text.
    return {"type": "text" if field == "text" else part["type"], field: part.get(field)}
