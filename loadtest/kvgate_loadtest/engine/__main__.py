"""`python -m kvgate_loadtest.engine`: serve a simulated vLLM until interrupted."""

import asyncio
import signal
from dataclasses import replace
from typing import Any

import click

from kvgate_loadtest.engine.card import PRESETS
from kvgate_loadtest.engine.server import EngineServer

_COUNT = click.IntRange(min=1)
_POSITIVE = click.FloatRange(min=0, min_open=True)


@click.command(context_settings={"show_default": True})
@click.option("--host", default="127.0.0.1")
@click.option("--port", type=click.IntRange(0, 65535), default=8000, help="0 takes a free one.")
@click.option("--speed", type=_POSITIVE, default=1.0, help="Run this many times faster than the card.")
@click.option("--model", default="simulated", help="The name that it serves.")
@click.option("--api-key", help="Require this bearer token under /v1 and /v2.")
@click.option("--ranks", type=_COUNT, default=1, help="Data-parallel engines, each with a whole card.")
@click.option("--store", is_flag=True, help="Keep responses, for previous_response_id.")
@click.option("--card", "preset", type=click.Choice(list(PRESETS)), default="default")
@click.option("--pool-tokens", type=_COUNT, help="This and the rest change the card.")
@click.option("--block-tokens", type=_COUNT)
@click.option("--context-tokens", type=_COUNT)
@click.option("--window-tokens", type=_COUNT)
@click.option("--step-tokens", type=_COUNT)
@click.option("--max-sequences", type=_COUNT)
@click.option("--vocab-size", type=_COUNT)
@click.option("--scratch-bytes", type=_POSITIVE)
def main(
    host: str,
    port: int,
    speed: float,
    model: str,
    api_key: str | None,
    ranks: int,
    store: bool,
    preset: str,
    **changes: Any,
) -> None:
    """Serve a simulated vLLM, and print its URL."""
    try:
        card = replace(
            PRESETS[preset], **{name: value for name, value in changes.items() if value is not None}
        )
        server = EngineServer(
            card,
            speed=speed,
            host=host,
            port=port,
            model=model,
            api_key=api_key,
            ranks=ranks,
            store=store,
            recorded_requests=0,
        )
        asyncio.run(_serve(server))
    except (ValueError, OSError) as error:
        raise click.ClickException(str(error)) from error


async def _serve(server: EngineServer) -> None:
    interrupted = asyncio.Event()
    for signum in signal.SIGINT, signal.SIGTERM:
        asyncio.get_running_loop().add_signal_handler(signum, interrupted.set)
    async with server:
        click.echo(server.url)
        await interrupted.wait()


if __name__ == "__main__":
    main()
