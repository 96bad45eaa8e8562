"""A model's tokenizer and chat template in this process, from a folder or the Hugging Face Hub.

Importing this is slow, so it is done by the thread that loads one.
"""

import contextlib
import json
from array import array
from codecs import BOM_UTF8
from collections.abc import Callable
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import tokenizers
from jinja2 import TemplateError

from kvgate.routes.parsed import Query, TokenIds
from kvgate.tokenize.resume import ResumedText, seed_of, separator_in
from kvgate.tokenize.template import ChatTemplate

Encode = Callable[[str, bool], TokenIds]

_SAMPLE_TEXT = "Hello there"
_SAMPLE_CHAT = [{"role": role, "content": "Hi"} for role in ("user", "assistant") * 2 + ("user",)]


def load_tokenizers(location: str) -> list["LocalTokenizer"]:
    """Each way that an engine might build the model's tokenizer. Blocks, and may raise anything."""
    folder = Path(location).expanduser()
    if not folder.is_dir():
        folder = _download(location)
    config_path = folder / "tokenizer_config.json"
    config = json.loads(config_path.read_bytes()) if config_path.is_file() else {}
    templates = _read_templates(folder, config)
    builds = [(folder / "tokenizer.json").read_bytes()]
    if str(config.get("tokenizer_class")).startswith("GPT2Tokenizer"):
        # For this class, Transformers 5 takes the file's vocabulary and ignores how it splits text.
        spaced = bool(config.get("add_prefix_space"))
        splitter = {"type": "ByteLevel", "add_prefix_space": spaced, "trim_offsets": True, "use_regex": True}
        fields = msgspec.json.decode(builds[0], type=dict[str, msgspec.Raw])
        builds.append(msgspec.json.encode(fields | {"normalizer": None, "pre_tokenizer": splitter}))
    separator = _separator(templates, builds[0])
    return [LocalTokenizer(build, templates, separator) for build in builds]


class LocalTokenizer:
    """A template or a tokenizer can raise anything at a request that it dislikes. That gives None here."""

    def __init__(self, build: bytes, templates: dict[str, ChatTemplate], separator: str | None) -> None:
        tokenizer = tokenizers.Tokenizer.from_str(build.decode("utf-8-sig"))
        compiles = hasattr(tokenizer, "compile")
        self._encode = _compiled(tokenizer) if compiles else _classic(tokenizer)
        self._before, self._after = _special_ids(self._encode)
        self._templates = templates
        self._separator = separator
        self._digest = hash(build)
        self.inline_bytes = 16 << 10 if compiles else 1 << 10
        """The most text that is quicker to count than to hand to a thread."""

    def ids(self, query: Query, cache_salt: str | None = None) -> TokenIds | None:
        """What `/tokenize` should answer."""
        return self.finish(query, self.resume(query, cache_salt))

    def resume(self, query: Query, cache_salt: str | None) -> ResumedText | None:
        """The first half of `ids`, which encodes nothing."""
        if "chat_template" in query:
            return None
        try:
            text = query["prompt"] if "prompt" in query else self._template_for(query).render(query)
        except Exception:
            return None
        return ResumedText(text, self._separator, seed_of(self._digest, cache_salt))

    def finish(self, query: Query, text: ResumedText | None) -> TokenIds | None:
        if text is None:
            return None
        try:
            ids = text.finish(self._encode_plain)
        except Exception:
            return None
        if query["add_special_tokens"]:
            ids[:0] = self._before
            ids += self._after
        return ids

    def _template_for(self, query: Query) -> ChatTemplate:
        return ("tools" in query and self._templates.get("tool_use")) or self._templates["default"]

    def _encode_plain(self, text: str) -> TokenIds:
        return self._encode(text, False)


def _special_ids(encode: Encode) -> tuple[TokenIds, TokenIds]:
    """Those that `add_special_tokens` puts before and after a text. Raises if it does anything else."""
    plain, framed = encode(_SAMPLE_TEXT, False), encode(_SAMPLE_TEXT, True)
    (start,) = (at for at in range(len(framed)) if framed[at : at + len(plain)] == plain)
    return framed[:start], framed[start + len(plain) :]


class _AddedTokens(msgspec.Struct):
    added_tokens: list[dict[str, Any]] = []


def _separator(templates: dict[str, ChatTemplate], tokenizer_json: bytes) -> str | None:
    """A token that the template puts between messages, at which a long conversation can be cut."""
    try:
        added = msgspec.json.decode(tokenizer_json.removeprefix(BOM_UTF8), type=_AddedTokens).added_tokens
        return separator_in(templates["default"].render({"messages": _SAMPLE_CHAT}), added)
    except Exception:
        return None  # There is no template, or it dislikes the sample. Every prompt is then encoded whole.


def _compiled(tokenizer: Any) -> Encode:
    """`tokenizers` 1.0 and later."""
    # Its worker pool would take cores from the event loop, for a gain that only huge prompts see.
    tokenizers.set_max_threads(1)
    compiled = tokenizer.compile()

    def encode(text: str, special: bool) -> TokenIds:
        encoding = compiled.encode(text, add_special_tokens=special, padding=None, truncation=None)
        return array("I", np.from_dlpack(encoding.ids_dlpack).astype(np.uintc).tobytes())

    return encode


def _classic(tokenizer: Any) -> Encode:
    """`tokenizers` 0.2x, which vLLM pins. Only its batch calls let go of the GIL."""
    tokenizer.no_padding()
    tokenizer.no_truncation()
    return lambda text, special: array(
        "I", tokenizer.encode_batch_fast([text], add_special_tokens=special)[0].ids
    )


def _download(repository: str) -> Path:
    from huggingface_hub import hf_hub_download, try_to_load_from_cache
    from huggingface_hub.errors import EntryNotFoundError
    from huggingface_hub.utils import disable_progress_bars  # type: ignore[attr-defined]

    # An engine on this machine has filled the cache already, and then no network is needed.
    cached = try_to_load_from_cache(repository, "tokenizer.json")
    if isinstance(cached, str) and Path(cached).with_name("tokenizer_config.json").is_file():
        return Path(cached).parent
    disable_progress_bars()
    folder = Path(hf_hub_download(repository, "tokenizer.json")).parent
    for name in ("chat_template.jinja", "tokenizer_config.json"):
        with contextlib.suppress(EntryNotFoundError):
            hf_hub_download(repository, name)
    return folder


def _read_templates(folder: Path, config: dict[str, Any]) -> dict[str, ChatTemplate]:
    """By name. Text prompts can be counted without any, so a template that fails is left out."""
    path = folder / "chat_template.jinja"
    given = path.read_text("utf-8-sig") if path.is_file() else config.get("chat_template") or []
    named = [{"name": "default", "template": given}] if isinstance(given, str) else given
    special_tokens = {
        name: token["content"] if isinstance(token, dict) else token
        for name, token in config.items()
        if name.endswith("_token") and isinstance(token, str | dict)
    }
    templates = {}
    for each in named:
        with contextlib.suppress(TemplateError):
            templates[each["name"]] = ChatTemplate(each["template"], special_tokens)
    return templates
