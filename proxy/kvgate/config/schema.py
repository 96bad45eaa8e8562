"""The whole config. Each section is declared by the package that uses it."""

from typing import Literal

from msgspec import field, structs

from kvgate.backends.settings import BackendSettings, EngineSettings
from kvgate.config.server import ServerSettings, TenantSettings
from kvgate.limits.settings import LimitSettings
from kvgate.routes.settings import RouteSettings
from kvgate.telemetry.settings import LogSettings
from kvgate.tokenize.settings import PricingSettings
from kvgate.transport.settings import Timeouts
from kvgate_policies.settings import Settings


class Config(Settings, frozen=True, forbid_unknown_fields=True):
    """The scheduler's settings are inherited, so that `policy` and `slo` are top-level keys."""

    version: Literal[1] = 1
    backends: tuple[BackendSettings, ...] = ()
    backend_api_key: str | None = None
    """For every backend without an `api_key` of its own, so that a variable can supply it."""
    engine: EngineSettings = EngineSettings()
    server: ServerSettings = ServerSettings()
    tenants: dict[str, TenantSettings] = field(default_factory=dict)
    limits: LimitSettings = LimitSettings()
    timeouts: Timeouts = Timeouts()
    routes: RouteSettings = RouteSettings()
    pricing: PricingSettings = PricingSettings()
    log: LogSettings = LogSettings()

    def __post_init__(self) -> None:
        if self.backend_api_key is not None and not self.backend_api_key.isascii():
            raise ValueError("`backend_api_key` must be ASCII")
        urls = [backend.base_url for backend in self.backends]
        for url in urls:
            if urls.count(url) > 1:
                raise ValueError(f"`backends` names {url} twice")
        if self.server.engine_metrics and (len(urls) > 1 or any(each.dns_name for each in self.backends)):
            raise ValueError("`server.engine_metrics` is for a sidecar, which has one backend at one address")
        keyed = [
            structs.replace(each, api_key=each.api_key or self.backend_api_key) for each in self.backends
        ]
        structs.force_setattr(self, "backends", tuple(keyed))

    def __repr__(self) -> str:
        return f"Config(policy={self.policy.value}, backends={self.backends!r}, ...)"

    @property
    def admission(self) -> Settings:
        """The scheduler's part, alone."""
        return Settings(**{name: getattr(self, name) for name in Settings.__struct_fields__})
