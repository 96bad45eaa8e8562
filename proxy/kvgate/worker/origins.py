"""CORS for the replies that the gate writes itself: a web page may read them if it may read the engine's."""

from collections.abc import Mapping

from aiohttp import web
from cachetools import LRUCache

from kvgate.coordinator.desk import Desk

_MAX_ORIGINS = 256
_GRANTS = ("Access-Control-Allow-Origin", "Access-Control-Allow-Credentials")


class Origins:
    """A browser sends a preflight before any JSON or key, so the engine has usually spoken first."""

    def __init__(self, desk: Desk) -> None:
        self._desk = desk
        self._grants: LRUCache[str, dict[str, str]] = LRUCache(_MAX_ORIGINS)

    def learn(self, http: web.BaseRequest, engine_headers: Mapping[str, str]) -> None:
        if origin := http.headers.get("Origin"):
            grants = {name: engine_headers[name] for name in _GRANTS if name in engine_headers}
            if self._grants.get(origin) != grants:
                self._desk.grant_origin(origin, grants)  # The request itself may go to another worker.
                self.grant(origin, grants)

    def grant(self, origin: str, grants: dict[str, str]) -> None:
        self._grants[origin] = grants

    def headers_for(self, http: web.BaseRequest) -> dict[str, str]:
        if grants := self._grants.get(http.headers.get("Origin", "")):
            return grants | {"Vary": "Origin", "Access-Control-Expose-Headers": "Retry-After, Retry-After-Ms"}
        return {}
