"""The usual way to write a proxy in Python, doing nothing else."""

import sys

import aiohttp
import uvloop
from aiohttp import web


async def _app(backend_url: str) -> web.Application:
    session = aiohttp.ClientSession(backend_url, connector=aiohttp.TCPConnector(limit=0))

    async def forward(request: web.Request) -> web.StreamResponse:
        body, headers = await request.read(), {"Content-Type": request.content_type}
        async with session.request(request.method, request.rel_url, data=body, headers=headers) as reply:
            if reply.content_length is not None:
                return web.Response(
                    status=reply.status, body=await reply.read(), content_type=reply.content_type
                )
            response = web.StreamResponse(status=reply.status, headers={"Content-Type": reply.content_type})
            await response.prepare(request)
            async for piece in reply.content.iter_any():
                await response.write(piece)
            return response

    app = web.Application()
    app.router.add_route("*", "/{path:.*}", forward)
    app.on_cleanup.append(lambda _: session.close())
    return app


if __name__ == "__main__":
    port, loop = int(sys.argv[1]), uvloop.new_event_loop()
    web.run_app(_app(sys.argv[2]), host="127.0.0.1", port=port, backlog=4096, access_log=None, loop=loop)
