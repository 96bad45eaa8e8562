"""The `limits` section of the config."""

import re
from urllib.parse import urlsplit

from msgspec import Struct

_STORE_URL = re.compile(
    r"""redis(?P<tls>s)?://
        ([^\s/?\#\[\]]*@)?
        ([\w.-]+|\[[\da-fA-F:.]+\]) (:\d+)?
        (/\d{0,5})?
        (?(tls)(\?ssl_ca_certs=[^&\#@]+)?)""",
    re.VERBOSE | re.ASCII,
)


class LimitSettings(Struct, frozen=True, forbid_unknown_fields=True):
    store: str | None = None
    """A Valkey or Redis, through which gates share their tenants' limits. It may hold a password."""

    def __post_init__(self) -> None:
        if self.store is not None and not _is_store_url(self.store):
            raise ValueError(
                "`store` must be like redis://USER:PASSWORD@HOST:PORT/DATABASE, or rediss:// for TLS, "
                "with the password percent-encoded. Only the host is needed"
            )

    def __repr__(self) -> str:
        return f"LimitSettings(store={self.store_name!r})"

    @property
    def store_name(self) -> str:
        """Without credentials."""
        parts = urlsplit(self.store or "")
        return parts._replace(netloc=parts.netloc.rpartition("@")[2], query="").geturl()


def _is_store_url(text: str) -> bool:
    """A parser alone would take part of a badly written password for the host, or quote it in an error."""
    try:
        return bool(_STORE_URL.fullmatch(text)) and urlsplit(text).port != 0
    except ValueError:
        return False
