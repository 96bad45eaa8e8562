"""The admin port: `/metrics`, `/status` and the status page. Nothing here changes the gate."""

import asyncio
import ipaddress
from dataclasses import dataclass
from importlib.resources import files
from urllib.parse import urlsplit

import msgspec
from aiohttp import web
from aiohttp.typedefs import Handler
from prometheus_client import Metric
from prometheus_client.exposition import choose_encoder
from prometheus_client.registry import Collector

from kvgate.telemetry.hub import Telemetry
from kvgate.telemetry.record import public_id
from kvgate.telemetry.status import describe

_CONTENT_TYPES = {"html": "text/html", "css": "text/css", "js": "text/javascript", "svg": "image/svg+xml"}
_HEADERS = {
    "Cache-Control": "no-store",
    "Content-Security-Policy": "default-src 'self'; base-uri 'none'; form-action 'none'",
    "X-Content-Type-Options": "nosniff",
}


@dataclass(frozen=True)
class _Collected(Collector):
    metrics: list[Metric]

    def collect(self) -> list[Metric]:
        return self.metrics


def admin_app(telemetry: Telemetry, loopback_only: bool) -> web.Application:
    async def metrics(request: web.Request) -> web.Response:
        encode, content_type = choose_encoder(request.headers.get("Accept", ""))
        # With many tenants the text takes tens of milliseconds, and only the figures need the loop.
        body = await asyncio.to_thread(encode, _Collected(list(telemetry.registry.collect())))
        return web.Response(body=body, headers={"Content-Type": content_type})

    async def status(request: web.Request) -> web.Response:
        name = request.query.get("waiter", "").strip()
        current = describe(telemetry.snapshot([name, public_id(name)] if name else ()), telemetry.history)
        if "history" in request.query:
            current["history"] = list(telemetry.history.samples)
        return web.Response(
            body=msgspec.json.encode(current), content_type="application/json", headers=_HEADERS
        )

    app = web.Application(middlewares=[_refuse_foreign_names] if loopback_only else [])
    app.router.add_get("/metrics", metrics)
    app.router.add_get("/status", status)
    for file in (files("kvgate.telemetry") / "page").iterdir():
        if content_type := _CONTENT_TYPES.get(file.name.rpartition(".")[2]):
            path = "/" + file.name.removesuffix("index.html")
            app.router.add_get(path, _constant(file.read_bytes(), content_type))
    return app


def _constant(body: bytes, content_type: str) -> Handler:
    async def handle(request: web.Request) -> web.Response:
        return web.Response(body=body, content_type=content_type, charset="utf-8", headers=_HEADERS)

    return handle


@web.middleware
async def _refuse_foreign_names(request: web.Request, handler: Handler) -> web.StreamResponse:
    """Any web page can reach a loopback port by pointing its own DNS name there."""
    if not _is_local_name(request.host):
        raise web.HTTPForbidden(
            text="Use localhost or an IP address, or open the admin port to others with --admin-host.\n"
        )
    return await handler(request)


def _is_local_name(host_and_port: str) -> bool:
    try:
        host = urlsplit(f"//{host_and_port}").hostname or ""
        if not f".{host}".endswith((".localhost", ".internal")):  # nobody can register these
            ipaddress.ip_address(host)
    except ValueError:
        return False
    return True
