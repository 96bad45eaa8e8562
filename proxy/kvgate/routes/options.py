"""What is known of the fields beside a request's prompts: which allow a split, and which make a new kind."""

import zlib
from collections.abc import Collection
from typing import Any

from kvgate.routes.loose import encode

# Each means the same for a part of a list as for the whole.
_SAME_FOR_EACH_PART = frozenset(
    """
    model user priority session_id prompt_cache_key stream stream_options stream_interval
    add_special_tokens truncate_prompt_tokens truncation_side padding suffix
    max_tokens min_tokens ignore_eos n seed temperature top_p top_k min_p
    frequency_penalty presence_penalty repetition_penalty length_penalty logit_bias
    stop stop_token_ids stop_regex include_stop_str_in_output no_stop_trim bad_words allowed_token_ids
    skip_special_tokens spaces_between_special_tokens vllm_xargs
    response_format structured_outputs json_schema regex ebnf
    guided_json guided_regex guided_choice guided_grammar
    echo logprobs prompt_logprobs logprob_token_ids return_token_ids return_tokens_as_token_ids
    encoding_format embed_dtype endianness dimensions normalize use_activation task
    query queries text_1 data_1 top_n return_documents instruction instruct
    max_tokens_per_query max_tokens_per_doc chat_template_kwargs
    """.split()  # noqa: SIM905
)
# SGLang also takes a list of these, with one for each prompt.
_SAME_IF_TEXT = frozenset(("lora_path", "extra_key", "cache_salt"))
# These differ from one request to the next, and hardly bear on whether the engine takes it.
_VARYING = frozenset(
    """
    prompt messages input system instructions tools documents previous_response_id
    max_tokens max_completion_tokens max_output_tokens seed vllm_xargs
    user metadata session_id prompt_cache_key cache_salt request_id rid
    """.split()  # noqa: SIM905
)


def are_safe_to_split(fields: dict[str, Any], listed: Collection[str]) -> bool:
    """Any field that is not known might hold a value for each prompt, or name the request as a whole."""
    return all(
        value is None
        or name in listed
        or name in _SAME_FOR_EACH_PART
        or (name in _SAME_IF_TEXT and isinstance(value, str))
        for name, value in fields.items()
    )


def options_digest(fields: dict[str, Any]) -> int:
    options = {name: _outline(value) if name in _VARYING else value for name, value in fields.items()}
    return zlib.crc32(encode(options))


def _outline(value: object) -> tuple[str, bool]:
    return type(value).__name__, value > 0 if isinstance(value, int) else bool(value)
