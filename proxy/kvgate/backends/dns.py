"""The addresses behind a `dns+` backend, which come and go."""

import asyncio
import logging
import socket
import ssl
from collections.abc import AsyncIterator
from typing import Any

logger = logging.getLogger(__name__)

LOOK_UP_INTERVAL_S = 2.0
_MAX_ADDRESSES = 1024
_NO_ADDRESS = (socket.EAI_NONAME, socket.EAI_NODATA)
"""The resolver's word that there is none, as for a headless Service with no ready pod."""


async def follow(host: str) -> AsyncIterator[list[str]]:
    """Yield the addresses of a name, at first and whenever they change. A failed look-up is no change."""
    known, is_failing = None, False
    while True:
        try:
            addresses = await _look_up(host)
        except OSError as error:
            if not is_failing:
                logger.warning("%s keeps its addresses, as it cannot be looked up: %s", host, error.strerror)
            is_failing = True
        else:
            if addresses != known or is_failing:
                logger.info("%s has %d address(es)", host, len(addresses))
                yield addresses
            known, is_failing = addresses, False
        await asyncio.sleep(LOOK_UP_INTERVAL_S)


async def _look_up(host: str) -> list[str]:
    try:
        records = await asyncio.get_running_loop().getaddrinfo(host, None, type=socket.SOCK_STREAM)
    except socket.gaierror as error:
        if error.errno in _NO_ADDRESS:
            return []
        raise
    # An engine with an address in each family must not count as two pools.
    records = [record for record in records if record[0] == socket.AF_INET] or records
    return sorted({str(record[4][0]) for record in records})[:_MAX_ADDRESSES]


def verifying_as(host: str, tls: ssl.SSLContext) -> ssl.SSLContext:
    """Make a context ask for this name, and check certificates against it, whatever address it is used on."""
    wrap = tls.wrap_bio

    def wrap_as_host(*buffers: Any, **options: Any) -> ssl.SSLObject:
        options["server_hostname"] = host
        return wrap(*buffers, **options)

    tls.wrap_bio = wrap_as_host  # type: ignore[method-assign]
    return tls
