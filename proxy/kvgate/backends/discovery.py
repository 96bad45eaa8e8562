"""Tell which engine is at an address, and measure it."""

from kvgate.backends.adapter import Adapter, ServerInfo
from kvgate.backends.control import BackendError, Control, new_session
from kvgate.backends.exposition import Exposition
from kvgate.backends.generic import GenericAdapter
from kvgate.backends.settings import BackendSettings, EngineKind, EngineSettings
from kvgate.backends.sglang import SglangAdapter
from kvgate.backends.trust import Trust
from kvgate.backends.vllm import VllmAdapter

_ADAPTERS: dict[EngineKind, type[Adapter]] = {
    adapter.kind: adapter for adapter in (VllmAdapter, SglangAdapter, GenericAdapter)
}
_SELF_NAMING = (EngineKind.VLLM, EngineKind.SGLANG)


async def discover(
    url: str, api_key: str | None = None, ca_file: str | None = None, engine: EngineSettings | None = None
) -> ServerInfo:
    """Measure a server once. A `BackendError` says why that cannot be done."""
    try:
        tls = Trust.read(settings := BackendSettings(url, api_key, ca_file=ca_file)).context
    except ValueError as error:
        raise BackendError(str(error)) from None
    async with new_session() as session:
        control = Control(session, settings.base_url, tls)
        control.authorization = settings.authorization
        adapter = await adapter_for(control, engine or EngineSettings())
        return await adapter.discover()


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
