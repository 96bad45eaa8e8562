"""Opens the gate's ports, or says in the operator's terms why one cannot be opened."""

import asyncio
import errno
import os
import socket
import ssl
from collections.abc import Callable

from kvgate.config.errors import ConfigError
from kvgate.worker.listener import HANDSHAKE_TIMEOUT_S

_BACKLOG = 4096


async def bind(
    server: Callable[[], asyncio.Protocol], host: str, port: int, flag: str, tls: ssl.SSLContext | None = None
) -> asyncio.Server:
    """Clients can connect from now on, and wait until it starts serving."""
    try:
        bound = await asyncio.get_running_loop().create_server(
            server,
            host,
            port,
            backlog=_BACKLOG,
            start_serving=False,
            ssl=tls,
            ssl_handshake_timeout=HANDSHAKE_TIMEOUT_S if tls else None,
        )
        for each in bound.sockets:
            with each.dup() as duplicate:
                duplicate.listen(_BACKLOG)
        return bound
    except (socket.gaierror, ValueError):
        raise ConfigError(f"cannot listen on {host}:{port}", "that host name has no address") from None
    except OSError as error:
        problem = os.strerror(error.errno).lower() if error.errno else "no such address on this machine"
        if error.errno in (errno.EADDRINUSE, errno.EACCES):
            problem += f". Choose another port with {flag}"
        raise ConfigError(f"cannot listen on {host}:{port}", problem) from None


def drop_stalled_peers(server: asyncio.Server, after_s: float) -> None:
    """Have the kernel free a client that stopped reading once its reply had left our hands."""
    if hasattr(socket, "TCP_USER_TIMEOUT"):
        for listening in server.sockets:
            timeout_ms = min(int(after_s * 1000), 2**31 - 1)
            listening.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, timeout_ms)


def url_of(server: asyncio.Server, scheme: str = "http") -> str:
    host, port = server.sockets[0].getsockname()[:2]
    return f"{scheme}://[{host}]:{port}" if ":" in host else f"{scheme}://{host}:{port}"
