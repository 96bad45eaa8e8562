"""Tell which engine is at an address."""

from kvgate.backends.adapter import Adapter
from kvgate.backends.control import BackendError, Control
from kvgate.backends.exposition import Exposition
from kvgate.backends.generic import GenericAdapter
from kvgate.backends.settings import EngineKind, EngineSettings
from kvgate.backends.sglang import SglangAdapter
from kvgate.backends.vllm import VllmAdapter

_ADAPTERS: dict[EngineKind, type[Adapter]] = {
    adapter.kind: adapter for adapter in (VllmAdapter, SglangAdapter, GenericAdapter)
}
_SELF_NAMING = (EngineKind.VLLM, EngineKind.SGLANG)


async def adapter_for(control: Control, engine: EngineSettings) -> Adapter:
    kind = await _detect(control, engine) if engine.kind is EngineKind.AUTO else engine.kind
    return _ADAPTERS[kind](control, engine)


async def _detect(control: Control, engine: EngineSettings) -> EngineKind:
    """The model list goes first, since reading TensorRT-LLM's /metrics takes the records from others."""
    try:
        owners = [card.get("owned_by") for card in await GenericAdapter(control, engine).model_cards()]
    except BackendError as error:
        if not error.is_key_refusal:
            raise
        owners = []
    for kind in _SELF_NAMING:
        if kind in owners:
            return kind
    if "tensorrt_llm" in owners:
        return EngineKind.GENERIC
    page = Exposition((await control.get("/metrics")).body)
    return next((kind for kind in _SELF_NAMING if page.has_prefix(f"{kind}:")), EngineKind.GENERIC)
