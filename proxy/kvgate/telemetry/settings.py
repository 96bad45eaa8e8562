"""The `log` section of the config."""

from typing import Annotated

from msgspec import Meta, Struct


class LogSettings(Struct, frozen=True, forbid_unknown_fields=True):
    requests: bool = True
    """Write one JSON line for each request."""
    file: Annotated[str, Meta(min_length=1)] | None = None
    """Append the lines to this file instead of standard output."""
