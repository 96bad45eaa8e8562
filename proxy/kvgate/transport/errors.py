"""What can go wrong on the wire. No message holds a URL, a header or a body, so clients may see them."""

import errno

OWN_SHORTAGES = frozenset({errno.EMFILE, errno.ENFILE, errno.ENOBUFS, errno.ENOMEM, errno.EADDRNOTAVAIL})
"""A connection that fails with one of these lacked the gate's own descriptors, memory or ports."""


class UpstreamError(Exception):
    """An exchange with a backend failed."""


class NotSent(UpstreamError):
    """The engine never began the request, so it is safe to send again."""


class OutOfSockets(NotSent):
    """The gate ran out of descriptors or ports. The backend is not at fault."""


class EngineFull(NotSent):
    """The engine turned the request away for a limit on its own queue. The backend is not at fault."""

    def __str__(self) -> str:
        return "the engine's own queue is full"


class Broken(UpstreamError):
    """The request may have reached the engine, so it must never be sent again."""


class Silent(Broken):
    """The engine produced nothing for too long."""


class Rejected(Exception):
    """The engine answered with an error, and the client has already had a 200."""

    def __init__(self, status: int, body: bytes) -> None:
        super().__init__(status)
        self.status, self.body = status, body


class ClientGone(Exception):
    """The client hung up, or stopped reading and was dropped."""


class UnsafeHeader(ValueError):
    """A header or request target holds characters that would change how the request is framed."""
