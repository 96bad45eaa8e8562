"""Any other OpenAI-compatible server, such as TGI or TensorRT-LLM: a typed-in pool, and no readings."""

from msgspec import Struct

from kvgate.backends.adapter import Adapter, ServerInfo, context_on, model_path_on, names_on, positive
from kvgate.backends.control import BackendError
from kvgate.backends.settings import EngineKind


class _TgiInfo(Struct):
    max_batch_total_tokens: int | None = None
    max_total_tokens: int | None = None
    version: str | None = None


class GenericAdapter(Adapter):
    kind = EngineKind.GENERIC

    async def discover(self) -> ServerInfo:
        cards = await self.model_cards()
        info = await self._info()
        tokens = self.engine.pool_tokens or positive(info.max_batch_total_tokens)
        assumed_context_tokens = self.engine.context_tokens or tokens
        pool = self.pool(
            models=names_on(cards),
            tokens=tokens,
            block_tokens=None,
            context_tokens=context_on(cards) or positive(info.max_total_tokens) or assumed_context_tokens,
            why_no_pool="this is neither vLLM nor SGLang, and does not state its pool",
            prefix_caching=False,  # counting a prefix once is only safe where the engine is known to
        )
        return ServerInfo(
            self.kind,
            {0: pool},
            cards,
            info.version and info.version[:64],
            model_path_on(cards),
            open_ended=frozenset({"absent", "null"}),  # as in TGI
        )

    async def read_load(self) -> None:
        return None

    async def _info(self) -> _TgiInfo:
        reply = await self.control.get("/info")
        try:
            return reply.decoded(_TgiInfo)
        except BackendError:
            return _TgiInfo()
