"""The Messages API, read as the chat that vLLM would make of it."""

import json
from typing import Any

from kvgate.routes.chat import Message, chat_source, template_options
from kvgate.routes.loose import as_bool, as_int, as_object, as_objects, as_text
from kvgate.routes.parsed import ParsedRequest, Source
from kvgate.routes.reader import Reader, as_max_tokens

BILLING_HEADER = "x-anthropic-billing-header"
"""Opens a system block that differs in every request, and that vLLM drops."""


def parse_messages(reader: Reader) -> None:
    fields, request = reader.fields, reader.request
    request.streamed = as_bool(fields.get("stream"))
    request.max_tokens = as_max_tokens(fields.get("max_tokens"), default=1)
    request.min_tokens = max(0, as_int(fields.get("min_tokens")) or 0)
    reader.set_conversation(_source(request, fields))
    reader.allow_dry_run()


def _source(request: ParsedRequest, fields: dict[str, Any]) -> Source:
    turns = as_objects(fields.get("messages"))
    system = fields.get("system")
    opening = system if isinstance(system, str) else _system_text(system)
    system_turns = [turn for turn in turns if turn.get("role") == "system"]
    messages = _system_message(opening)
    for turn in turns:
        messages += _translate_turn(turn)

    thinks = as_object(fields.get("thinking")).get("type") not in ("disabled", "between_tools")
    options = template_options(
        {
            "tools": [_translate_tool(tool) for tool in _tools_in_force(fields, system_turns)],
            "chat_template_kwargs": fields.get("chat_template_kwargs"),
            "reasoning_effort": as_object(fields.get("output_config")).get("effort") if thinks else "none",
        }
    )
    source = chat_source(request, messages, options)
    # The server chooses the effort that stands for no thinking, and whether unusable tools are shown.
    source.faithful = thinks and as_object(fields.get("tool_choice")).get("type") != "none"
    if system_turns:
        assert isinstance(source.query, dict)
        source.second_query = source.query | {"messages": _system_first(source.query["messages"])}
    return source


def _system_first(messages: list[Message]) -> list[Message]:
    system = "".join(message["content"] for message in messages if message["role"] == "system")
    return _system_message(system) + [message for message in messages if message["role"] != "system"]


def _system_message(text: str) -> list[Message]:
    return [{"role": "system", "content": text}] if text else []


def _system_text(content: object) -> str:
    texts = [content] if isinstance(content, str) else texts_of(as_objects(content))
    return "".join(text for text in texts if not text.startswith(BILLING_HEADER))


def texts_of(blocks: list[dict[str, Any]]) -> list[str]:
    return [as_text(block.get("text")) for block in blocks if block.get("type") == "text"]


def _translate_turn(turn: dict[str, Any]) -> list[Message]:
    role, content = turn.get("role"), turn.get("content")
    if role == "system":
        return _system_message(_system_text(content))
    if isinstance(content, str):
        return [{"role": role, "content": content}]

    results: list[Message] = []
    parts: list[dict[str, Any]] = []
    thoughts: list[str] = []
    calls: list[dict[str, Any]] = []
    for block in as_objects(content):
        match block.get("type"):
            case "text" if block.get("text"):
                parts.append({"type": "text", "text": block["text"]})
            case "image":
                parts.append(block)
            case "thinking" if block.get("thinking") is not None:
                thoughts.append(as_text(block["thinking"]))
            case "tool_use":
                function = {
                    "name": block.get("name") or "",
                    "arguments": json.dumps(block.get("input") or {}),
                }
                calls.append({"id": block.get("id") or "call", "type": "function", "function": function})
            case "tool_result" if role == "user":
                results += _translate_result(block)
            case "tool_result":
                parts.append({"type": "text", "text": f"Tool result: {block.get('content') or ''}"})

    message: Message = {"role": role}
    if thoughts:
        message["reasoning"] = "".join(thoughts)
    if calls:
        message["tool_calls"] = calls
    if parts:
        message["content"] = parts[0]["text"] if len(parts) == 1 and parts[0]["type"] == "text" else parts
    return [*results, message] if parts or role != "user" else results


def _translate_result(block: dict[str, Any]) -> list[Message]:
    given, call_id = block.get("content"), block.get("tool_use_id") or ""
    if isinstance(given, str):
        return [{"role": "tool", "tool_call_id": call_id, "content": given}]
    items = as_objects(given)
    text = "\n".join(texts_of(items))
    references = [
        {"type": "tool_reference", "name": item.get("tool_name") or item.get("name")}
        for item in items
        if item.get("type") == "tool_reference"
    ]
    content = [*references, {"type": "text", "text": text}] if references and text else references or text
    messages: list[Message] = [{"role": "tool", "tool_call_id": call_id, "content": content}]
    if images := [item for item in items if item.get("type") == "image"]:
        messages.append({"role": "user", "content": images})
    return messages


def _tools_in_force(fields: dict[str, Any], system_turns: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """The declared tools, after the additions and removals that system turns make."""
    declared = as_objects(fields.get("tools"))
    changes = [
        block
        for turn in system_turns
        for block in as_objects(turn.get("content"))
        if block.get("type") in ("tool_addition", "tool_removal")
    ]
    if not changes:
        return declared
    tools = {as_text(tool.get("name")): tool for tool in declared}
    removed = set()
    for change in changes:
        named = as_object(change.get("tool"))
        definition = as_object(named.get("definition"))
        name = as_text((definition or named).get("name"))
        if change["type"] == "tool_removal":
            removed.add(name)
        else:
            removed.discard(name)
            tools[name] = definition or tools.get(name, {}) | {"defer_loading": None}
    return [tool for name, tool in tools.items() if name not in removed]


def _translate_tool(tool: dict[str, Any]) -> dict[str, Any]:
    schema = as_object(tool.get("input_schema"))
    function = {name: tool.get(name) for name in ("name", "description", "strict", "defer_loading")}
    function["parameters"] = schema if "type" in schema else schema | {"type": "object"}
    return {"type": "function", "function": function}
