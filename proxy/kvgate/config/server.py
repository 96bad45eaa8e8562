"""The `server` and `tenants` keys of the config."""

import sys
from typing import Annotated, Literal

from msgspec import Meta, Struct

from kvgate_policies.request import Limits, Priority, Tenant
from kvgate_policies.settings import PositiveCount, PositiveSeconds, SloOverrides

Port = Annotated[int, Meta(ge=0, le=65535)]
Limit = Annotated[int, Meta(gt=0, le=10**15)]
PriorityName = Literal["interactive", "standard", "batch"]


class ServerSettings(Struct, frozen=True, forbid_unknown_fields=True):
    host: str = "127.0.0.1"
    port: Port = 8080
    """0 takes any free port."""
    admin_host: str = "127.0.0.1"
    admin_port: Port | None = None
    """The main port plus one when None."""
    workers: Annotated[int, Meta(ge=1, le=256)] = 1
    """Processes that handle requests. With more than one, the scheduler has a process of its own."""
    tls_cert_file: str | None = None
    """A PEM chain. With it, the main port speaks only TLS."""
    tls_key_file: str | None = None
    """Not needed if the key is in `tls_cert_file`."""
    max_body_bytes: PositiveCount = 32 << 20
    """One request's body, after decompression."""
    max_reading_bytes: PositiveCount = 256 << 20
    """All bodies that are being read or counted. Once queued, `queue.max_bytes` bounds them."""
    body_timeout_s: PositiveSeconds = 60.0
    """From a request's headers to the last byte of its body."""
    idle_timeout_s: PositiveSeconds = 75.0
    """How long a connection may go without completing a request's headers."""
    shutdown_timeout_s: PositiveSeconds = 600.0
    """How long running requests get after SIGTERM: as long as the SDKs wait. Most stops take far less."""
    engine_metrics: bool = False
    """Serve the one backend's `/metrics` on the main port, for a router."""

    def __post_init__(self) -> None:
        if self.tls_key_file and not self.tls_cert_file:
            raise ValueError("`tls_key_file` needs `tls_cert_file`")
        if self.max_reading_bytes < self.max_body_bytes:
            raise ValueError("`max_reading_bytes` must be at least `max_body_bytes`")
        if self.workers > 1 and sys.platform == "win32":
            raise ValueError("`workers` must be 1 on Windows")
        if self.port == 65535 and self.admin_port is None:
            raise ValueError("with `port` 65535, `admin_port` must be set")


class TenantSettings(Struct, frozen=True, forbid_unknown_fields=True):
    """One entry of `tenants`, by name. Once any tenant has keys, every client needs one."""

    key_env: str | None = None
    """An environment variable that holds the tenant's keys, separated by white space."""
    key_file: str | None = None
    """A file with one key on each line. A line that starts with `#` is a comment."""
    weight: Annotated[float, Meta(ge=1e-3, le=1e6)] = 1.0
    max_priority: PriorityName = "interactive"
    pool_share: Annotated[float, Meta(gt=0, le=1)] = 1.0
    default_priority: PriorityName = "standard"
    """The class of a request that has no `x-priority`."""
    slo: SloOverrides | None = None
    models: tuple[str, ...] | None = None
    """The only ones that it may use or see. None is all."""
    max_concurrent: Limit | None = None
    requests_per_minute: Limit | None = None
    tokens_per_minute: Limit | None = None

    @property
    def limits(self) -> Limits:
        return Limits(self.max_concurrent, self.requests_per_minute, self.tokens_per_minute)

    def tenant(self, name: str) -> Tenant:
        usual, highest = Priority[self.default_priority.upper()], Priority[self.max_priority.upper()]
        return Tenant(name, self.weight, self.pool_share, self.slo, usual, highest, self.limits)
