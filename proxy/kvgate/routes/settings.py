"""The `routes` section of the config."""

import re
from typing import Annotated

from msgspec import Meta, Struct

from kvgate.routes.table import Handling, Route, find_route

_LINE = re.compile(r"(GET|POST|PUT|PATCH|DELETE) (/[\w.~:/-]*)", re.ASCII)


class RouteSettings(Struct, frozen=True, forbid_unknown_fields=True):
    pass_through: Annotated[tuple[str, ...], Meta(max_length=64)] = ()
    """More routes to open, as in `POST /v1/mine`. Their requests are not priced, and never wait."""
    max_in_flight: Annotated[int, Meta(gt=0)] = 32
    """For each of those routes, since nothing else holds their requests back."""

    def __post_init__(self) -> None:
        for line in self.pass_through:
            if (match := _LINE.fullmatch(line)) is None:
                raise ValueError(
                    f"`pass_through` takes a method and an exact path, as in 'POST /v1/mine', not {line!r}"
                )
            if find_route(match[1], match[2].rstrip("/") or "/"):
                raise ValueError(f"`pass_through` names {line}, which is open already")

    def opened(self) -> dict[tuple[str, str], Route]:
        """By method and path."""
        return {
            (method, path): Route(
                method, path, Handling.PASS, "pass_through", max_in_flight=self.max_in_flight
            )
            for method, path in map(str.split, self.pass_through)
        }
