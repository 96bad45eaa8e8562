"""Lays flags over variables over a file, and checks the result."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import cast

from msgspec import inspect

from kvgate.config.convert import convert
from kvgate.config.schema import Config
from kvgate.config.tree import Entry, read_file
from kvgate.config.variables import FILE_VARIABLE, read_variables, reject_unknown

SCHEMA = cast(inspect.StructType, inspect.type_info(Config))


def load_config(
    path: str | Path | None = None,
    flags: Mapping[str, tuple[str, object]] | None = None,
    environ: Mapping[str, str] = os.environ,
) -> Config:
    """Raises `ConfigError`.

    `flags` maps a dotted key to a flag's name and value, as `{"server.port": ("--port", 8080)}`.
    A flag whose value is None or an empty sequence was not given.
    """
    path = path or environ.get(FILE_VARIABLE)
    written = read_file(Path(path)) if path else Entry(None, "the settings")
    overlays = [*read_variables(environ, SCHEMA)]
    for key, (flag, value) in (flags or {}).items():
        if isinstance(value, list | tuple):
            if value:
                overlays.append(Entry([Entry(str(item), flag) for item in value], flag).under(key))
        elif value is not None:
            overlays.append(Entry(str(value), flag).under(key))
    # The version goes first, since a newer format's keys would only be reported as unknown.
    if isinstance(written.value, dict) and "version" in written.value:
        convert(written.value["version"].under("version"), SCHEMA)
    for overlay in overlays:
        written = written.overlaid(overlay)
    config = cast(Config, convert(written, SCHEMA))
    reject_unknown(environ, SCHEMA, {tenant.key_env for tenant in config.tenants.values() if tenant.key_env})
    return config
