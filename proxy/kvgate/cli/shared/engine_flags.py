"""The flags of `plan` and `check`: the hardware, and what a running engine does not reveal."""

from collections.abc import Mapping
from typing import Any

import click

from kvgate.cli.shared import values


def _method(ctx: click.Context, param: click.Parameter, value: str | None) -> str | None:
    return None if value is None or value.lower() in ("none", "auto", "") else value.lower()


class _Dtype(click.Choice):  # type: ignore[type-arg]
    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> str:
        """vLLM's log spells a dtype as PyTorch does."""
        return str(super().convert(str(value).removeprefix("torch."), param, ctx))


engine_options = values.together(
    click.option("--gpu", metavar="CARD", help="A card's name, such as H100-80GB."),
    click.option(
        "--gpu-memory", type=values.MEMORY, help="Memory of one card, with its unit: 80GB, 79.2GiB."
    ),
    click.option("--tp", "--tensor-parallel-size", "tp", type=values.GPUS, help="Tensor-parallel size."),
    click.option("--pp", "--pipeline-parallel-size", "pp", type=values.GPUS, help="Pipeline stages."),
    click.option(
        "--dtype",
        type=_Dtype(("auto", "bfloat16", "float16", "half", "float32", "float")),
        metavar="DTYPE",
        help="Of unquantized weights and activations: auto, bfloat16, float16 or float32.",
    ),
    click.option(
        "--quantization",
        "-q",
        metavar="METHOD",
        callback=_method,
        help="fp8, awq, gptq, ... By default the checkpoint's own.",
    ),
    click.option(
        "--max-num-batched-tokens", type=values.TOKENS, help="Tokens in one step: the prefill chunk."
    ),
    click.option("--max-num-seqs", type=values.COUNT, help="Sequences in one step."),
)


def given(options: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in options.items() if value is not None}
