"""Everything that `kvgate check` says, as plain data."""

import asyncio
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from msgspec import structs

from kvgate.backends.control import BackendError
from kvgate.backends.guard import Widths
from kvgate.backends.settings import BackendSettings, EngineSettings
from kvgate.check import config_checks, gpu_checks, host_tier, pool_checks, prefix_cache, request_checks
from kvgate.check.finding import Finding, Level
from kvgate.check.inspection import observe
from kvgate.config.schema import Config
from kvgate.planner.checkpoint import Checkpoint, read_checkpoint
from kvgate.planner.errors import PlanError
from kvgate.planner.fields import vocab_and_hidden_size
from kvgate.planner.question import Question
from kvgate.tokenize.settings import PricingSettings


@dataclass(frozen=True, slots=True, kw_only=True)
class CheckReport:
    version: int = 1
    backend: str
    engine: str | None = None
    """None if the backend could not be inspected at all."""
    engine_version: str | None = None
    model: str | None = None
    served_models: Sequence[str] = ()
    findings: list[Finding]

    def exit_status(self, *, strict: bool) -> int:
        if self.engine is None:
            return 3
        return _exit_status(self.findings, strict=strict)


@dataclass(frozen=True, slots=True, kw_only=True)
class ConfigReport:
    version: int = 1
    findings: list[Finding]
    backends: list[CheckReport]

    def exit_status(self, *, strict: bool) -> int:
        of_backends = (report.exit_status(strict=strict) for report in self.backends)
        return max(_exit_status(self.findings, strict=strict), *of_backends)


def _exit_status(findings: Sequence[Finding], *, strict: bool) -> int:
    bad = {Level.FAILED, Level.WARNING} if strict else {Level.FAILED}
    return int(any(finding.level in bad for finding in findings))


async def check_config(config: Config, reports: list[CheckReport]) -> ConfigReport:
    served = {model for report in reports for model in report.served_models}
    findings = [config_checks.tenant_keys(config), config_checks.model_names(config, served)]
    if config.limits.store is not None:
        findings.append(await config_checks.limit_store(config.limits))
    return ConfigReport(findings=findings, backends=reports)


async def check_backends(
    backends: Sequence[BackendSettings],
    config: Config,
    flags: Mapping[str, Any],
    stated: Question,
    watch_s: float,
) -> list[CheckReport]:
    """`flags` override the `engine` of each. A `dns+` name is checked at one of its addresses."""
    engines = (structs.replace(config.engine.overridden_by(each.engine), **flags) for each in backends)
    return await asyncio.gather(
        *(
            check_backend(*each, config.pricing, stated, watch_s)
            for each in zip(backends, engines, strict=True)
        )
    )


async def check_backend(
    backend: BackendSettings,
    engine: EngineSettings,
    pricing: PricingSettings,
    stated: Question,
    watch_s: float,
) -> CheckReport:
    """`stated` holds what the operator knows and the engine does not tell."""
    try:
        seen = await observe(backend, engine, pricing, watch_s)
    except BackendError as error:
        otherwise = "Check that this is the engine's address, not a gate's, and that it has finished loading."
        change = request_checks.GIVE_KEY if error.is_key_refusal else otherwise
        failure = Finding("backend", Level.FAILED, f"It cannot be inspected: {error}.", change)
        return CheckReport(backend=backend.base_url, findings=[failure])
    stated = replace(stated, model=stated.model or engine.model_config or seen.facts.model_location)
    has_use = seen.gpus or stated.gpu or stated.gpu_memory or engine.scratch_bytes is not None
    checkpoint, widths = await asyncio.to_thread(_read_model, stated.model if has_use else None)
    return CheckReport(
        backend=backend.base_url,
        engine=seen.facts.kind,
        engine_version=seen.facts.version,
        model=seen.facts.model_location,
        served_models=sorted(seen.facts.models),
        findings=[
            pool_checks.pool_size(seen),
            pool_checks.context_limit(seen),
            pool_checks.against_plan(seen, stated, checkpoint),
            host_tier.size_and_hits(seen),
            prefix_cache.thrashing(seen.facts, seen.cache_watch, seen.host_tokens, has_tier=seen.has_tier),
            gpu_checks.free_memory(seen),
            gpu_checks.other_processes(seen),
            gpu_checks.reserved_fraction(seen),
            gpu_checks.prompt_logprobs(seen, widths),
            request_checks.token_counts(seen),
            request_checks.trial_request(seen),
        ],
    )


def _read_model(model: str | None) -> tuple[Checkpoint | PlanError, Widths | None]:
    """A config that cannot be read spoils only the findings that need it."""
    if model is None:
        return PlanError("the model is unknown"), None
    try:
        checkpoint = read_checkpoint(model)
        return checkpoint, Widths(*vocab_and_hidden_size(checkpoint.config))
    except PlanError as error:
        return error, None
