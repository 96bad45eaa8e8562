"""`kvgate simulate`: play a workload in virtual time, bare and behind the real policy code."""

from dataclasses import replace
from typing import Any

import click

from kvgate.cli.experiment import COUNT, EPILOG, POSITIVE, Options, shared_options, user_errors
from kvgate_loadtest.engine.card import PRESETS, Card
from kvgate_loadtest.errors import LoadError
from kvgate_loadtest.live.client import AnswerLength
from kvgate_loadtest.what_if import BASELINES, capacity_of, contender
from kvgate_policies.settings import Policy

_RAMP_STEP_S = 300.0


@click.command(epilog=EPILOG)
@click.option(
    "--policy",
    "policies",
    multiple=True,
    type=click.Choice([*BASELINES, *(policy.value for policy in Policy)]),
    help="What to compare; repeat it. [default: bare, limits, cap and the gate]",
)
@click.option("--cap", type=COUNT, help="Requests in flight under `cap` and `limits`. [default: by the pool]")
@click.option("--preset", type=click.Choice(list(PRESETS)), help="A ready-made card. [default: default]")
@click.option("--model", help="With --gpu: plan the card for this hub id, folder or config.json.")
@click.option("--gpu", help="A GPU that `kvgate plan` knows.")
@click.option("--tp", type=COUNT, default=1, help="Tensor-parallel size, with --model.")
@click.option("--vocab-size", type=COUNT, help="The vocabulary, which sizes prompt logprobs' scratch memory.")
@click.option("--scratch-bytes", type=POSITIVE, help="Free memory outside the pool. [default: 1.7e9]")
@shared_options
def simulate(
    policies: tuple[str, ...],
    cap: int | None,
    preset: str | None,
    model: str | None,
    gpu: str | None,
    tp: int,
    vocab_size: int | None,
    scratch_bytes: float | None,
    **shared: Any,
) -> None:
    """Play a workload against the simulated engine, with no server and faster than real time."""
    options = Options(**shared)
    if bool(model) != bool(gpu) or (model and preset):
        raise click.UsageError("Give --model and --gpu together, and then no --preset.")
    with user_errors():
        source, settings = options.source(), options.settings()
        if model and gpu:
            card, name = _planned(model, gpu, tp, options.context_tokens), f"{tp} x {gpu}"
        else:
            card, name = PRESETS[preset or "default"], f"{preset or 'default'} card"
        card = replace(
            _overridden(card, options),
            vocab_size=vocab_size or card.vocab_size,
            scratch_bytes=scratch_bytes or card.scratch_bytes,
        )
        measured_on = f"the simulated engine ({name}), in virtual time"
        experiment = options.experiment(source, capacity_of(card), measured_on, _RAMP_STEP_S)
        experiment.answer_length = AnswerLength.STOP_AFTER
        names = dict.fromkeys(policies or (*BASELINES, settings.policy.value))
        contenders = [contender(name, card, settings, cap, options.seed) for name in names]
        options.conduct(experiment, contenders, judged=contenders[-1].label)


def _planned(model: str, gpu: str, tp: int, context_tokens: int | None) -> Card:
    from kvgate.capacity.estimate import estimate_engine

    try:
        engine = estimate_engine(model, gpu, tp, context_tokens)
        return Card(
            step_s=engine.step_s,
            prefill_token_s=engine.prefill_token_s,
            attention_pair_s=engine.attention_pair_s,
            context_token_s=engine.context_token_s,
            pool_tokens=engine.pool_tokens,
            context_tokens=engine.context_tokens,
            vocab_size=engine.vocab_size,
            step_tokens=engine.step_tokens,
            max_sequences=engine.max_sequences,
        )
    except ValueError as error:
        raise LoadError(str(error)) from error


def _overridden(card: Card, options: Options) -> Card:
    pool_tokens = options.pool_tokens or card.pool_tokens
    try:
        return replace(
            card,
            pool_tokens=pool_tokens,
            context_tokens=options.context_tokens
            or min(card.context_tokens, pool_tokens - 2 * card.block_tokens),
            prefill_token_s=1 / options.prefill_rate if options.prefill_rate else card.prefill_token_s,
            step_s=options.step_ms / 1e3 if options.step_ms else card.step_s,
        )
    except ValueError as error:
        raise LoadError(str(error)) from error
