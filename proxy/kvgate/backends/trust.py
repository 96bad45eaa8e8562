"""Whom the gate trusts for a backend. It is read once, so that every worker trusts the same."""

import ssl
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

from kvgate.backends.dns import verifying_as
from kvgate.backends.settings import BackendSettings


class Trust(NamedTuple):
    authorities: str | None
    """As PEM. None stands for the system's."""
    host: str | None
    """The name that a certificate must have, if it is not the one in the backend's address."""

    @classmethod
    def read(cls, entry: BackendSettings) -> "Trust":
        """Raises `ValueError` for a `ca_file` that is of no use."""
        host = entry.dns_name if entry.base_url.startswith("https:") else None
        if entry.ca_file is None:
            return cls(None, host)
        try:
            # PEM is ASCII, but the comments in a bundle need not be.
            trust = cls(Path(entry.ca_file).expanduser().read_text("ascii", "ignore") or " ", host)
            _context(trust)
        except OSError as error:
            raise ValueError(
                f"`ca_file` {entry.ca_file!r} is not a readable PEM file: {error.strerror}"
            ) from None
        return trust

    @property
    def context(self) -> ssl.SSLContext | None:
        """None if the default will do."""
        return _context(self) if any(self) else None


@lru_cache(maxsize=1024)
def _context(trust: Trust) -> ssl.SSLContext:
    context = ssl.create_default_context(cadata=trust.authorities)
    return verifying_as(trust.host, context) if trust.host else context
