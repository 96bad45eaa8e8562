"""A model's chat template, rendered as vLLM renders it, in Jinja's sandbox.

Nothing here is trusted to be right: the counter compares each kind of request with the backend.
"""

import json
import re
from collections.abc import Iterator, Mapping
from datetime import datetime
from operator import itemgetter
from typing import Any, NoReturn

from jinja2 import TemplateError
from jinja2.ext import loopcontrols

from kvgate.routes.anthropic import BILLING_HEADER
from kvgate.routes.chat import MAX_REPEATED_BYTES, TEXT_FIELD_BY_TYPE, Message
from kvgate.routes.loose import encode, parse_json
from kvgate.routes.parsed import Query
from kvgate.tokenize.sandbox import Sandbox

_CUT_MARK = "KVGATE_CUT_HERE"
_MOST_WALKS = 16
_SPARE_VISITS = 200_000
_dumps = json.JSONEncoder(ensure_ascii=False).encode
# Transformers adds this tag to mark the assistant's words for training. It renders its body as is.
_TRAINING_TAG = re.compile(r"(\{%-?\s*)(end)?generation\b(?=\s*-?%\})")


class _Meter:
    """Some templates walk the messages again for each message, which takes hours on a long enough chat."""

    def __init__(self, messages: int) -> None:
        self._visits_left = _MOST_WALKS * messages + _SPARE_VISITS

    def spend(self, visits: int) -> None:
        self._visits_left -= visits
        if self._visits_left < 0:
            raise TemplateError("the template takes too long, so the backend must count")


class _Metered(list[Message]):
    def __init__(self, messages: list[Message], meter: _Meter) -> None:
        super().__init__(messages)
        self._meter = meter

    def __iter__(self) -> Iterator[Message]:
        self._meter.spend(len(self))
        return super().__iter__()

    def __getitem__(self, index: Any) -> Any:
        found = super().__getitem__(index)
        self._meter.spend(1)
        return _Metered(found, self._meter) if isinstance(index, slice) else found


class ChatTemplate:
    def __init__(self, text: str, special_tokens: Mapping[str, str]) -> None:
        environment = Sandbox(trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols])
        environment.filters["tojson"] = _to_json
        environment.globals |= {"raise_exception": _raise, "strftime_now": _now, **special_tokens}
        self._template = environment.from_string(_TRAINING_TAG.sub(_as_condition, text))
        # Jinja copies the globals for each render, which is slow while they are a chain of maps.
        self._template.globals = dict(self._template.globals)
        self._knows_developer = "'developer'" in text or '"developer"' in text
        self._takes_parts = self._renders_parts()

    def render(self, query: Query) -> str:
        """May raise anything, as neither the template nor the query has been checked."""
        messages = list(map(self._as_template_sees, query["messages"]))
        if not self._knows_developer and "developer" in map(itemgetter("role"), messages):
            messages = _developer_as_system(messages)
        variables = dict(query.get("chat_template_kwargs", ()))
        # A client can even set `eos_token`, which a template writes after each message.
        if variables and len(encode(variables)) * len(messages) > MAX_REPEATED_BYTES:
            raise TemplateError("the text could be too long to hold, so the backend must count")
        if effort := query.get("reasoning_effort"):
            variables = {"enable_thinking": effort != "none", **variables, "reasoning_effort": effort}
        variables["messages"] = _Metered(messages, _Meter(len(messages)))
        variables["add_generation_prompt"] = query.get("add_generation_prompt", True)
        variables["documents"] = query.get("documents", variables.get("documents"))
        tools = [_tool(tool) for tool in query.get("tools", ())]
        variables.setdefault("tools", tools or None)
        if not query.get("continue_final_message"):
            return self._template.render(variables)
        holder, name = (
            (messages[-1]["content"][-1], "text") if self._takes_parts else (messages[-1], "content")
        )
        holder[name] += _CUT_MARK + " "
        before, _, after = self._template.render(variables).rpartition(_CUT_MARK)
        # A template that trims the mark's space would have trimmed the message's too.
        return before if after.startswith(" ") else before.rstrip()

    def _renders_parts(self) -> bool:
        """Whether it walks a message's list of parts, or needs them joined into a string."""
        content = [{"type": "text", "text": _CUT_MARK}]
        try:
            text = self._template.render(messages=[{"role": "user", "content": content}])
        except Exception:
            return False
        return _CUT_MARK in text and "'text'" not in text and '"text"' not in text

    def _as_template_sees(self, given: Message) -> Message:
        role, content = given["role"], given.get("content")
        if self._takes_parts and role != "tool":
            content = [{"type": "text", "text": text} for text in _texts_of(given)]
        elif not (content and isinstance(content, str)) or role == "system":
            content = "\n".join(_texts_of(given) if self._takes_parts else filter(None, _texts_of(given)))
        message: Message = {"role": role, "content": content}
        if role == "assistant":
            if calls := given.get("tool_calls"):
                message["tool_calls"] = list(map(_with_parsed_arguments, calls))
            if (reasoning := given.get("reasoning")) is not None:
                message["reasoning"] = message["reasoning_content"] = reasoning
        elif role == "tool" and "tool_call_id" in given:
            message["tool_call_id"] = given["tool_call_id"]
        if (name := given.get("name")) is not None:
            message["name"] = name
        return message


def _as_condition(tag: re.Match[str]) -> str:
    return tag[1] + ("endif" if tag[2] else "if true")


def _texts_of(message: Message) -> list[str]:
    role, content = message["role"], message.get("content")
    if role == "assistant" and not content and message.get("refusal"):
        return [message["refusal"]]
    texts = [content] if isinstance(content, str) else list(map(_text_of, content or ()))
    return [text for text in texts if not text.startswith(BILLING_HEADER)] if role == "system" else texts


def _text_of(part: Any) -> Any:
    if isinstance(part, str):
        return part
    if part["type"] == "tool_reference":
        raise ValueError("each template words a tool reference in its own way")
    return part[TEXT_FIELD_BY_TYPE[part["type"]]]


def _developer_as_system(messages: list[Message]) -> list[Message]:
    """All instructions become one system message, at the front."""
    instructions = [message for message in messages if message["role"] in ("system", "developer")]
    others = [message for message in messages if message["role"] not in ("system", "developer")]
    if len(instructions) == 1 and instructions[0] is messages[0]:
        return [messages[0] | {"role": "system"}, *others]
    contents = [message["content"] for message in instructions]
    texts = [each if isinstance(each, str) else "\n".join(map(_text_of, each)) for each in contents]
    return [{"role": "system", "content": "\n\n".join(filter(None, texts))}, *others]


def _with_parsed_arguments(call: dict[str, Any]) -> dict[str, Any]:
    function = call["function"]
    arguments = function.get("arguments")
    if isinstance(arguments, str):
        try:
            arguments = parse_json(arguments)[0]
        except ValueError:
            arguments = None
    return {**call, "function": {**function, "arguments": arguments if isinstance(arguments, dict) else {}}}


def _tool(given: dict[str, Any]) -> dict[str, Any]:
    """Templates print a tool as JSON, so its keys must be vLLM's, in vLLM's order."""
    deferred = {"defer_loading": given["defer_loading"]} if given.get("defer_loading") is not None else {}
    fields = deferred | {name: value for name, value in given["function"].items() if value is not None}
    function = {name: fields.get(name) for name in ("name", "description", "parameters")}
    function |= {name: fields[name] for name in ("strict", "defer_loading") if name in fields}
    return {"type": "function", "function": function, **deferred}


def _to_json(value: object, ensure_ascii: bool = False, **options: Any) -> str:
    # Jinja's own filter escapes for HTML and sorts keys, which changes the tokens.
    return (
        json.dumps(value, ensure_ascii=ensure_ascii, **options) if ensure_ascii or options else _dumps(value)
    )


def _raise(message: str) -> NoReturn:
    raise TemplateError(message)


def _now(pattern: str) -> str:
    return datetime.now().strftime(pattern)
