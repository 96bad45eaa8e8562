"""Plain PyTorch for the C++ kernels that vLLM's CPU runner calls and its PyPI wheel lacks.

One token a step (no speculation), full attention only. `slots` maps a batch row to its request's state.
"""

import torch
from torch.nn.functional import scaled_dot_product_attention


def rows(slots, starts):
    """Each request of the batch: its row, its state slot, and its span of the flat token arrays."""
    bounds = starts.tolist()
    return [(row, slot, bounds[row], bounds[row + 1]) for row, slot in enumerate(slots.tolist())]


def gather_block_table_cpu(table, out, slots, *_):
    out[: len(slots)] = table[slots]


def compute_slot_mapping_cpu(table, out, slots, starts, positions, block, enabled, pad):
    out.fill_(pad)
    for _, slot, a, b in rows(slots, starts) if enabled else ():
        out[a:b] = table[slot, positions[a:b] // block] * block + positions[a:b] % block


def compute_slot_mapping_kernel_impl(starts, positions, table, out, block):
    compute_slot_mapping_cpu(table, out, torch.arange(len(table)), starts, positions, block, True, -1)


def prepare_prefill_inputs_cpu(ids, _lookahead, slots, starts, tokens, prefill_len, done):
    for _, slot, a, b in rows(slots, starts):
        if done[slot] < prefill_len[slot]:
            ids[a:b] = tokens[slot, done[slot] :][: b - a]


def get_prompt_logprobs_token_ids_cpu(count, starts, slots, done, tokens):
    out = torch.zeros(count, dtype=torch.int64)
    for _, slot, a, b in rows(slots, starts):
        following = tokens[slot, done[slot] + 1 :][: b - a]
        out[a : a + len(following)] = following
    return out


def prepare_pos_seq_lens_cpu(slots, starts, done, positions, lengths):
    lengths.zero_()
    for row, slot, a, b in rows(slots, starts):
        positions[a:b] = done[slot] + torch.arange(b - a)
        lengths[row] = done[slot] + b - a


def combine_sampled_and_draft_tokens_cpu(ids, slots, last, starts, lengths, prefill_len, *_):
    ends = starts[1 : len(slots) + 1].long() - 1
    decoding = lengths[: len(slots)] > prefill_len[slots]
    ids[ends[decoding]] = last.view(-1)[slots[decoding]].to(ids.dtype)
    return ends


def post_update_cpu(slots, done, last, counts, sampled, kept, _rejected, starts, tokens, total):
    for row, slot, a, b in rows(slots, starts):
        done[slot] += b - a
        if kept[row]:
            token = int(sampled[row, 0])
            last[slot] = tokens[slot, total[slot]] = token
            total[slot] += 1
            if counts is not None:
                counts[slot, token] += 1


def gumbel_sample_cpu(logits, slots, temperature, seeds, positions, scale, *_):
    out = logits.argmax(-1)
    for row, slot in enumerate(slots.tolist()):
        if temperature[slot] > 0:
            dice = torch.Generator().manual_seed(hash((int(seeds[slot]), int(positions[row]))))
            odds = (logits[row] / temperature[slot] if scale else logits[row]).float().softmax(-1)
            out[row] = torch.multinomial(odds, 1, generator=dice)
    return out


def apply_logit_bias_cpu(
    logits, slots, positions, n_allowed, allowed, n_bias, bias_ids, bias, min_len, n_stop, _, stop, *__
):
    for row, slot in enumerate(slots.tolist()):
        if n_allowed[slot]:
            banned = torch.ones_like(logits[row], dtype=torch.bool)
            banned[allowed[slot, : n_allowed[slot]]] = False
            logits[row, banned] = -torch.inf
        logits[row, bias_ids[slot, : n_bias[slot]]] += bias[slot, : n_bias[slot]]
        if positions[row] + 1 < min_len[slot]:
            logits[row, stop[slot, : n_stop[slot]]] = -torch.inf


def write_cache(key, value, key_cache, value_cache, places, *_, **__):
    live = (places[: len(key)] >= 0).nonzero().squeeze(1)
    block, offset = places[live] // key_cache.shape[2], places[live] % key_cache.shape[2]
    key_cache[block, :, offset] = key[live]
    value_cache[block, :, offset] = value[live]


def attend(
    *, query, key_cache, value_cache, output, query_start_loc, seq_lens, scale, causal, block_table, **_
):
    for row, _, a, b in rows(torch.arange(len(seq_lens)), query_start_loc):
        length = int(seq_lens[row])
        blocks = block_table[row, : -(-length // key_cache.shape[2])]
        k, v = (
            c.index_select(0, blocks).transpose(0, 1).flatten(1, 2)[None, :, :length]
            for c in (key_cache, value_cache)
        )
        mask = (
            torch.ones(b - a, length, dtype=torch.bool).tril(length - (b - a))
            if causal and b - a > 1
            else None
        )
        result = scaled_dot_product_attention(
            query[a:b].transpose(0, 1)[None], k, v, mask, scale=scale, enable_gqa=True
        )
        output[a:b] = result[0].transpose(0, 1)


def install() -> None:
    from vllm import _cpu_ops

    for name, kernel in globals().items():
        if name.endswith(("_cpu", "_kernel_impl")):
            setattr(torch.ops._C, name, kernel)
    torch.ops._C.init_cpu_memory_env = lambda nodes: None
    _cpu_ops.cpu_attn_get_scheduler_metadata = lambda **_: None
    _cpu_ops.cpu_attn_reshape_and_cache = write_cache
    _cpu_ops.cpu_attention_with_kv_cache = attend
