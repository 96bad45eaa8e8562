"""Cases that can be checked by hand, in decimal GB, with the whole card usable."""

import pytest

from tests.capacity.samples import LLAMA_2_7B, lever, planned, saved

SEVENTY_B = "--params 70B --layers 80 --kv-heads 8 --head-dim 128"
TWO_CARDS = f"{SEVENTY_B} --gpu-memory 80GB --tp 2 --overhead 2GB --max-model-len 32768"


def test_a_token_of_80_layers_and_8_heads():
    report = planned(f"{TWO_CARDS} --dtype float16")
    assert report["kv_bytes_per_token"] == 327_680
    assert round(report["needed_bytes"]["kv_cache"] / 1e9, 1) == 10.7


def test_70b_on_two_cards_loads_but_does_not_serve_four_long_conversations():
    report = planned(f"{TWO_CARDS} --concurrency 4")
    assert round(sum(report["needed_bytes"].values()) / 1e9, 1) == 186.9
    assert "of the 160.0 GB" in report["reasons"][0]
    assert 2 * report["per_gpu"]["kv_cache_bytes"] == 16e9
    assert report["sequences_by_context"]["32768"] == 1
    assert report["sequences_by_context"]["4096"] == 11
    assert (report["verdict"], report["dominant_term"]) == ("does_not_serve", "weights")
    remedies = {row["flags"] for row in report["levers"] if row["verdict"] == "serves"}
    assert {"--tp 4", "--quantization fp8"} <= remedies
    assert "--kv-cache-dtype fp8" not in remedies


def test_70b_at_four_and_a_quarter_bits_on_one_card():
    report = planned(
        "--params 70B --weight-bits 4.25 --gpu-memory 80GB --overhead 4GB --kv-bytes-per-token 100kB"
    )
    assert round(report["per_gpu"]["weights_bytes"] / 1e9, 1) == 37.2
    assert round(report["kv_cache_tokens"], -3) == 388_000


@pytest.mark.parametrize(("flags", "verdict"), [("", "does_not_serve"), ("--weight-bits 8", "serves")])
def test_llama_2_7b_on_16_gb(tmp_path, flags, verdict):
    report = planned(f"--gpu-memory 16GB --overhead 2GB {flags}", saved(LLAMA_2_7B, tmp_path))
    assert (report["max_model_len"], report["verdict"]) == (4096, verdict)


@pytest.mark.parametrize("tp", [4, 8])
def test_more_gpus_do_not_make_room_for_logits(tp):
    flags = (
        f"{SEVENTY_B} --vocab-size 152064 --gpu-memory 80GB --overhead 2GB --tp {tp} "
        "--engine-version 0.19 --prompt-logprobs-tokens 1250"
    )
    report = planned(f"{flags} --gpu-memory-utilization 0.97875")
    assert report["per_gpu"]["headroom_bytes"] == 1.7e9
    assert report["verdict"] == "does_not_serve"
    assert "take 1.9 GB" in report["reasons"][-1]
    assert not lever(report, "more GPUs")["helps"]
    advice = report["levers"][0]
    assert advice["flags"] == "--gpu-memory-utilization 0.97"
    assert planned(f"{flags} {advice['flags']}")["verdict"] == "serves"
