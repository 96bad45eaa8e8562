"""A `multipart/form-data` body, read as fields like a JSON one."""

import re
from typing import Any

from multipart import MultipartError, MultipartSegment, PushMultipartParser

from kvgate.protocol.errors import GateError

_FIRST_BOUNDARY = re.compile(rb"(?:\r\n)?--([ -~]{1,70})\r\n")
_MAX_FIELDS = 1000  # as in Starlette


def parse_form(body: bytes) -> dict[str, Any] | None:
    """A file is `bytes` and any other field is text; the last of a name wins. None if it is no form."""
    if (boundary := _FIRST_BOUNDARY.match(body)) is None:
        return None
    fields: dict[str, Any] = {}
    pieces: list[bytes] = []
    try:
        with PushMultipartParser(boundary[1], max_segment_count=_MAX_FIELDS) as parser:
            for event in parser.parse(body):
                if isinstance(event, MultipartSegment):
                    segment, pieces = event, []
                elif event is not None:
                    pieces.append(event)
                else:
                    value = b"".join(pieces)
                    fields[segment.name] = (
                        value if segment.filename is not None else value.decode(errors="replace")
                    )
    except MultipartError:
        raise GateError(400, "unreadable_body", "The request body is not a valid multipart form.") from None
    return fields
