"""The Responses API, read as the chat that vLLM would make of it."""

import json
import re
from typing import Any

from kvgate.routes.chat import Message, chat_source, template_options
from kvgate.routes.loose import as_bool, as_int, as_object, as_objects, as_text, encode
from kvgate.routes.parsed import Guess, ParsedRequest, Source
from kvgate.routes.reader import Reader, as_logprobs, as_max_tokens, as_name

_CALL_TYPES = ("function_call", "custom_tool_call")
_OUTPUT_TYPES = ("function_call_output", "custom_tool_call_output")
_KNOWN_TYPES = ("message", "reasoning", *_CALL_TYPES, *_OUTPUT_TYPES)
_FUNCTION_FIELDS = ("name", "description", "parameters", "strict", "defer_loading")
_RESPONSE_ID = re.compile(rb'"id":\s?"([A-Za-z0-9_-]{1,256})"')


def parse_response(reader: Reader) -> None:
    fields, request = reader.fields, reader.request
    request.streamed = as_bool(fields.get("stream"))
    request.background = as_bool(fields.get("background"))
    request.previous_response_id = as_name(fields.get("previous_response_id"))
    request.response_id = as_name(fields.get("request_id"))
    request.max_tokens = as_max_tokens(fields.get("max_output_tokens"))
    request.ignores_eos = as_bool(fields.get("ignore_eos"))
    if isinstance(include := fields.get("include"), list) and "message.output_text.logprobs" in include:
        request.answer_logprobs = as_logprobs(as_int(fields.get("top_logprobs")) or 0)
    if fields.get("truncation", "disabled") != "disabled":
        request.truncate_tokens = -1
    reader.set_conversation(_source(request, fields))
    reader.allow_dry_run()


def find_response_id(opening: bytes) -> str | None:
    """The id of a reply, streamed or not, from its first bytes."""
    match = _RESPONSE_ID.search(opening, 0, 1024)
    return match[1].decode() if match else None


def _source(request: ParsedRequest, fields: dict[str, Any]) -> Source:
    given = fields.get("input")
    items = [{"role": "user", "content": given}] if isinstance(given, str) else as_objects(given)
    messages: list[Message] = []
    if instructions := as_text(fields.get("instructions")):
        messages.append({"role": "system", "content": instructions})
    # The server words these itself, so they go by their size.
    untranslated = []
    for item in items:
        if (kind := _type(item)) in _KNOWN_TYPES:
            _add_item(messages, item, kind)
        else:
            untranslated.append(item)

    last = items[-1] if items else {}
    unfinished = last.get("status") in ("in_progress", "incomplete") and _type(last) in (
        "message",
        "reasoning",
    )
    tools = as_objects(fields.get("tools"))
    options = template_options(
        {
            "tools": [{"type": "function", "function": each} for tool in tools for each in _functions(tool)],
            "chat_template_kwargs": fields.get("chat_template_kwargs"),
            "reasoning_effort": as_object(fields.get("reasoning")).get("effort"),
            "continue_final_message": unfinished,
            "add_generation_prompt": not unfinished,
            # Unlike the chat route, this one leaves the tokenizer's default on.
            "add_special_tokens": True,
        }
    )
    source = chat_source(request, messages, options)
    source.faithful = not (tools and fields.get("tool_choice") == "none")

    untranslated += [tool for tool in tools if tool.get("type") not in ("function", "namespace", "custom")]
    untranslated += as_objects(fields.get("previous_input_messages"))
    if untranslated:
        source.guesses += (Guess("items", len(encode(untranslated))),)
    if request.previous_response_id:
        source.guesses += (Guess("history", 1),)
    # Earlier turns that the engine puts first would shift every block.
    source.hashable = not (request.previous_response_id or fields.get("previous_input_messages"))
    return source


def _type(item: dict[str, Any]) -> object:
    return item.get("type") or "message"


def _add_item(messages: list[Message], item: dict[str, Any], kind: object) -> None:
    if kind in _CALL_TYPES:
        call = {"id": item.get("call_id"), "type": "function", "function": _called_function(item)}
        _assistant_turn(messages, lacking=None).setdefault("tool_calls", []).append(call)
    elif kind in _OUTPUT_TYPES:
        messages.append({"role": "tool", "content": item.get("output"), "tool_call_id": item.get("call_id")})
    elif kind == "reasoning":
        thought = _first_text(item.get("content") or item.get("summary"))
        _assistant_turn(messages, lacking="reasoning")["reasoning"] = thought
    elif item.get("role") == "assistant":
        _assistant_turn(messages, lacking="content")["content"] = _first_text(item.get("content"))
    else:
        messages.append({"role": item.get("role"), "content": item.get("content")})


def _assistant_turn(messages: list[Message], lacking: str | None) -> Message:
    """Consecutive items of the assistant's share a message, until one would overwrite another."""
    if not messages or messages[-1]["role"] != "assistant" or (lacking and lacking in messages[-1]):
        messages.append({"role": "assistant"})
    return messages[-1]


def _first_text(content: object) -> str:
    first = content[0] if isinstance(content, list) and content else content
    return as_text(first.get("text") if isinstance(first, dict) else first)


def _called_function(item: dict[str, Any]) -> dict[str, Any]:
    if item["type"] == "custom_tool_call":
        arguments = json.dumps({"input": item.get("input") or ""}, ensure_ascii=False)
        return {"name": item.get("name"), "arguments": arguments}
    return {"name": _qualified(item.get("namespace"), item), "arguments": item.get("arguments")}


def _qualified(namespace: object, named: dict[str, Any]) -> str:
    # Cut short, as one long namespace would be repeated for each of its tools.
    return (f"{as_text(namespace)[:256]}__" if namespace else "") + as_text(named.get("name"))


def _functions(tool: dict[str, Any]) -> list[dict[str, Any]]:
    match tool.get("type"):
        case "function":
            return [{name: tool.get(name) for name in _FUNCTION_FIELDS}]
        case "namespace":
            members = [each for each in as_objects(tool.get("tools")) if each.get("type") == "function"]
            return [_functions(each)[0] | {"name": _qualified(tool.get("name"), each)} for each in members]
        case "custom":
            # The schema that vLLM shows the model, which must match to the letter for the count to.
            text = {"type": "string", "description": "The freeform text payload for this tool."}
            schema = {
                "type": "object",
                "properties": {"input": text},
                "required": ["input"],
                "additionalProperties": False,
            }
            return [{"name": tool.get("name"), "description": tool.get("description"), "parameters": schema}]
    return []
