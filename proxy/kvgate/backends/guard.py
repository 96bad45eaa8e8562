"""Keeps one backend's `ScratchLimits` current, from its settings, its model's config and its GPUs."""

import asyncio
import threading
from concurrent.futures import Future
from dataclasses import replace
from typing import NamedTuple
from urllib.parse import urlsplit

import aiohttp

from kvgate.backends.adapter import ServerInfo
from kvgate.backends.control import is_loopback
from kvgate.backends.dcgm import DcgmSource
from kvgate.backends.health import BackendHealth
from kvgate.backends.settings import EngineSettings
from kvgate.backends.status import ScratchStatus
from kvgate.gpu.headroom import Headroom
from kvgate.gpu.memory import GpuError, GpuMemory, GpuSource
from kvgate.gpu.nvml import NvmlSource
from kvgate.planner.errors import PlanError
from kvgate.planner.fields import vocab_and_hidden_size
from kvgate.planner.model_config import load_model_config
from kvgate.planner.spike import largest_safe_prompt
from kvgate_policies.admission.scratch import (
    OLDER_VLLM_LOGITS,
    SGLANG_LOGITS,
    VLLM_LOGITS,
    Logits,
    ScratchLimits,
    ScratchUse,
)

_FIRST_LOOK_S = 1.5
_RETRY_S = 60.0
_FORGET_AFTER_FAILURES = 3
_ACTIVATION_BYTES_PER_HIDDEN = 28  # a gated MLP's three 16-bit tensors, each 4 wide, and two residuals
_LEAST_HEADROOM_BYTES = 10**9
_LEAST_LOGIT_ROWS = 512
"""Any engine that serves has this much room, or room for these rows: its own sampling takes as much."""
_LARGEST_USUAL_VOCAB = 262_144


class Widths(NamedTuple):
    vocab: int
    hidden: int


def limits_for(
    info: ServerInfo, engine: EngineSettings, headroom_bytes: int | None, widths: Widths | None = None
) -> ScratchLimits:
    logits = info.scratch.logits
    if engine.logit_rows is not None:
        # Only the runner that works in small chunks computes rows for other requests' tokens.
        same_runner = engine.logit_rows <= (logits.rows or 0)
        logits = logits._replace(rows=engine.logit_rows, whole_step=logits.whole_step and same_runner)
    if engine.logit_bytes is not None:
        logits = logits._replace(bytes_each=engine.logit_bytes)
    hidden = widths.hidden if widths and not _chunks_prefill(info, engine) else 0
    return replace(
        info.scratch,
        headroom_bytes=headroom_bytes if engine.scratch_bytes is None else engine.scratch_bytes,
        margin=engine.scratch_margin,
        vocab_size=engine.vocab_size or (widths.vocab if widths else None),
        logits=logits,
        step_tokens=engine.max_num_batched_tokens or info.scratch.step_tokens,
        activation_bytes_per_token=hidden * _ACTIVATION_BYTES_PER_HIDDEN,
        host_bytes=engine.host_scratch_bytes,
        media_items=engine.max_media_items,
        media_bytes=engine.max_media_bytes,
        max_prompt_tokens=engine.max_prompt_tokens,
        allow_prompt_logprobs=engine.allow_prompt_logprobs,
    )


def with_assumptions(limits: ScratchLimits) -> ScratchLimits:
    """Fill in what is unknown with figures that are safe on any engine."""
    vocab_size = limits.vocab_size or _LARGEST_USUAL_VOCAB
    if limits.headroom_bytes is not None:
        return replace(limits, vocab_size=vocab_size)
    rows = (_has_own_cap(limits.logits) and limits.logits.rows) or _LEAST_LOGIT_ROWS
    # A quarter more covers the margin and the logprobs themselves.
    headroom_bytes = max(_LEAST_HEADROOM_BYTES, limits.logits.peak_bytes(rows, vocab_size) * 5 // 4)
    # An engine that does not chunk has run a full-length prompt as it started.
    return replace(
        limits,
        headroom_bytes=headroom_bytes,
        is_assumed=True,
        vocab_size=vocab_size,
        activation_bytes_per_token=0,
    )


def _needs_no_figures(known: ScratchLimits) -> bool:
    return known.headroom_bytes is None and _has_own_cap(known.logits)


def _has_own_cap(logits: Logits) -> bool:
    """These releases work in chunks of rows, and leave room for one."""
    return logits in (VLLM_LOGITS, SGLANG_LOGITS)


def gpu_source(session: aiohttp.ClientSession, url: str, engine: EngineSettings) -> GpuSource | None:
    if engine.dcgm_url is not None:
        return DcgmSource(session, engine.dcgm_url, engine.gpu_uuids)
    if engine.gpus:
        return NvmlSource(engine.gpu_uuids)
    return NvmlSource(None) if is_loopback(urlsplit(url).hostname or "") else None


class ScratchGuard:
    """Good for one life of one engine: what its allocator has kept is lost when it restarts."""

    def __init__(
        self,
        info: ServerInfo,
        engine: EngineSettings,
        source: GpuSource | None,
        health: BackendHealth,
        *,
        has_served: bool,
    ) -> None:
        self.info = info
        self.engine = engine
        self._source = source
        self._health = health
        # What it kept of spikes before the gate looked is not free, and yet is there for the next.
        self._headroom = Headroom(source.lag_s if source else 0, _LEAST_HEADROOM_BYTES if has_served else 0)
        self._gpus: list[GpuMemory] = []
        self._failures = 0
        self._why_no_gpus = "the GPUs have not been read yet" if source else "the engine is on another host"
        self._widths: Widths | None = None
        self._why_no_widths = "the model's config has not been read yet"
        self._looked = asyncio.Event()
        self.limits = with_assumptions(self._known_limits())

    async def run(self) -> None:
        await self._read_gpus()
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self._keep_widths())
            while self._source is not None:
                await asyncio.sleep(self._source.interval_s if self._failures < 10 else _RETRY_S)
                await self._read_gpus()

    async def first_look(self) -> None:
        """Wait a moment for the figures, so that the first request is guarded too."""
        waiter = asyncio.ensure_future(self._looked.wait())
        try:
            await asyncio.wait([waiter], timeout=_FIRST_LOOK_S)
        finally:
            waiter.cancel()

    def note_spikes(self) -> None:
        """Tell the headroom what may be taking memory now."""
        if self._gpus:
            in_flight = self._health.flights.requests
            demand = ScratchUse.total([self.limits.demand(request.cost) for request in in_flight])
            self._headroom.spike(self.limits.gpu_bytes(demand), asyncio.get_running_loop().time())

    def suits(self, info: ServerInfo, engine: EngineSettings) -> bool:
        """Whether these name the same GPUs and model, so that what was learned still holds."""
        return _subject(info, engine) == _subject(self.info, self.engine)

    def reconfigure(self, info: ServerInfo, engine: EngineSettings) -> None:
        self.info, self.engine = info, engine
        self.refresh()

    def status(self) -> ScratchStatus:
        if self.engine.scratch_bytes is not None:
            source = "engine.scratch_bytes"
        else:
            source = self._source.name if self._source and self._gpus else self._why_no_gpus
        known = self._known_limits()
        return ScratchStatus(known.headroom_bytes, source, known.vocab_size, self._assumed(known), self._gpus)

    def refresh(self) -> None:
        if (limits := with_assumptions(self._known_limits())) != self.limits:
            self.limits = limits
            self._health.limit_scratch(limits)

    def _known_limits(self) -> ScratchLimits:
        measured = self._headroom.tightest_bytes if self._gpus else None
        limits = limits_for(self.info, self.engine, measured, self._widths)
        if _has_own_cap(limits.logits) and self._health.was_killed_by_logits(self.info.models):
            bytes_each = max(limits.logits.bytes_each, OLDER_VLLM_LOGITS.bytes_each)
            return replace(limits, logits=Logits(rows=None, bytes_each=bytes_each))
        return limits

    def _assumed(self, known: ScratchLimits) -> str | None:
        if not known.allow_prompt_logprobs or _needs_no_figures(known):
            return None
        if known.headroom_bytes is None:
            why = f"GPU headroom is unknown: {self._why_no_gpus}"
            remedy = "engine.scratch_bytes, engine.gpus or engine.dcgm_url"
        elif known.vocab_size is None:
            why = f"The model's vocabulary is unknown: {self._why_no_widths}"
            remedy = "engine.vocab_size or engine.model_config"
        else:
            return None
        context_tokens = max(pool.max_model_len for pool in self.info.pools.values())
        if (tokens := largest_safe_prompt(self.limits, context_tokens)) == context_tokens:
            return None
        return f"{why}. So prompt logprobs are served up to {tokens:,} tokens. To allow more, set {remedy}."

    async def _read_gpus(self) -> None:
        if self._source is None:
            return
        self.note_spikes()
        try:
            self._gpus = await self._source.read()
        except GpuError as error:
            self._failures += 1
            self._why_no_gpus = str(error)
            if self._failures >= _FORGET_AFTER_FAILURES:
                self._gpus = []
        else:
            self._failures = 0
            self._headroom.observe(self._gpus, asyncio.get_running_loop().time())
        self.refresh()

    async def _keep_widths(self) -> None:
        """The config may mean a download, so it is fetched only once there is a use for it."""
        while self._widths is None:
            model = self.engine.model_config or self.info.model_location
            needed = self.engine.vocab_size is None or not _chunks_prefill(self.info, self.engine)
            wait_s = 1.0
            if model is None:
                self._why_no_widths = "the engine does not say where its files are"
            elif needed and not _needs_no_figures(self._known_limits()):
                try:
                    self._widths = await _load_widths(model)
                except PlanError as error:
                    self._why_no_widths, wait_s = str(error), _RETRY_S
                self.refresh()
            self._looked.set()
            await asyncio.sleep(wait_s)


async def _load_widths(model: str) -> Widths:
    """On a daemon thread: the loop's executor would keep the gate from exiting while a download stalls."""
    result: Future[Widths] = Future()

    def load() -> None:
        if result.set_running_or_notify_cancel():
            try:
                result.set_result(Widths(*vocab_and_hidden_size(load_model_config(model))))
            except Exception as error:
                result.set_exception(error)

    threading.Thread(target=load, name="model-config", daemon=True).start()
    return await asyncio.wrap_future(result)


def _subject(info: ServerInfo, engine: EngineSettings) -> tuple[object, ...]:
    return engine.gpus, engine.dcgm_url, engine.model_config or info.model_path


def _chunks_prefill(info: ServerInfo, engine: EngineSettings) -> bool:
    return info.chunked_prefill if engine.chunked_prefill is None else engine.chunked_prefill
