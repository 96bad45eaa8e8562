"""`kvgate plan`."""

from typing import Any

import click

from kvgate.capacity import flags, terminal
from kvgate.capacity.launch import ENGINES
from kvgate.capacity.plan_report import report_on
from kvgate.capacity.question import Question, deployment_for
from kvgate_policies.memory.errors import PlanError
from kvgate_policies.memory.plan import Plan

_KV_DTYPES = ("auto", "bfloat16", "float16", "fp8", "fp8_e4m3", "fp8_e5m2", "fp8_ds_mla")


@click.command()
@click.argument("model", required=False)
@flags.engine_options
@click.option("--max-model-len", type=flags.TOKENS, help="Context of one sequence. By default the model's.")
@click.option(
    "--concurrency", type=flags.COUNT, help="Sequences of that length to hold at once.  [default: 1]"
)
@click.option(
    "--prompt-logprobs-tokens", type=flags.TOKENS, help="Longest prompt that asks for its logprobs."
)
@click.option("--gpu-memory-utilization", type=flags.Number(1), help="The share that the engine reserves.")
@click.option("--kv-cache-dtype", type=click.Choice(_KV_DTYPES), help="Of the cache.")
@click.option("--block-size", type=flags.COUNT, help="Tokens in a cache block.")
@click.option("--engine-version", metavar="X.Y", help=f"Of vLLM.  [default: {Question().engine_version}]")
@click.option(
    "--engine", type=click.Choice(list(ENGINES)), default="vllm", help="Whose launch command to print."
)
@click.option("--weight-bits", type=flags.Number(32), help="Bits for each quantized weight, scales included.")
@click.option("--overhead", type=flags.SPARE_MEMORY, help="Measured on one GPU, activations included.")
@click.option("--kv-bytes-per-token", type=flags.BYTES, help="Measured, for the whole model at TP 1.")
@click.option(
    "--params", type=flags.PARAMS, help="Parameters, such as 70B. With a MODEL, corrects its count."
)
@click.option("--layers", type=click.IntRange(1, 1024), help="Of a bare shape.")
@click.option("--kv-heads", type=flags.COUNT, help="Of a bare shape.")
@click.option("--head-dim", type=flags.COUNT, help="Of a bare shape.")
@click.option("--heads", type=flags.COUNT, help="Of a bare shape; optional.")
@click.option("--hidden-size", type=flags.COUNT, help="Of a bare shape; optional.")
@click.option("--vocab-size", type=flags.COUNT, help="Of a bare shape; optional.")
@click.option("--json", "as_json", is_flag=True, help="Print JSON, with sizes in bytes.")
@click.option("--list-gpus", is_flag=True, help="List the known cards and exit.")
def plan(engine: str, as_json: bool, list_gpus: bool, **options: Any) -> None:
    """Work out whether a model will serve on given GPUs.

    MODEL is a Hub id, a folder or a config.json; no weights are downloaded. Without one,
    --params and the other shape flags describe the model.

    \b
      kvgate plan Qwen/Qwen3-32B --gpu H100-80GB --tp 2 --max-model-len 32K --concurrency 8
    """
    console = terminal.new_console()
    if list_gpus:
        terminal.print_cards(console)
        return
    question = Question(**flags.given(options))
    try:
        report = report_on(Plan(deployment_for(question)), question.model, engine)
    except PlanError as error:
        raise click.ClickException(terminal.printable(str(error))) from None
    if as_json:
        terminal.print_json(report)
    else:
        terminal.print_plan(console, report)
