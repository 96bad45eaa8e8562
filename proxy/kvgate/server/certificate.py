"""A copy of the TLS files, so that a new worker serves what the others do, whatever is on disk by then."""

import ssl
from contextlib import ExitStack
from pathlib import Path

from msgspec import structs

from kvgate.config.server import ServerSettings
from kvgate.protocol.memory_file import open_memory_file
from kvgate.worker.listener import tls_context


class Certificate:
    def __init__(self, settings: ServerSettings) -> None:
        """The files must have just been checked."""
        self._settings = settings
        paths = settings.tls_cert_file, settings.tls_key_file or settings.tls_cert_file
        self._contents = [Path(path).read_bytes() for path in paths if path]

    def context(self) -> ssl.SSLContext | None:
        with ExitStack() as files:
            paths = {}
            for key, content in zip(("tls_cert_file", "tls_key_file"), self._contents, strict=False):
                file = files.enter_context(open(open_memory_file(), "r+b"))  # `ssl` takes only paths.
                file.write(content)
                file.seek(0)
                paths[key] = f"/dev/fd/{file.fileno()}"
            return tls_context(structs.replace(self._settings, **paths))
