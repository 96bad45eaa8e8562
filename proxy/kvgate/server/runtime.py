"""How each of the gate's processes is set up: its limits, its allocator, its event loop and its messages."""

import asyncio
import logging
from collections.abc import Iterator
from contextlib import contextmanager

from kvgate.server.allocator import keep_returning_memory
from kvgate.telemetry.sink import unblocked_stderr
from kvgate.worker.listener import raise_descriptor_limit


@contextmanager
def gate_runtime() -> Iterator[None]:
    raise_descriptor_limit()
    keep_returning_memory()
    with unblocked_stderr():
        logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s", datefmt="%Y-%m-%dT%H:%M:%S%z")
        logging.getLogger("kvgate").setLevel(logging.INFO)
        yield


def fastest_loop() -> asyncio.AbstractEventLoop:
    try:
        import uvloop
    except ImportError:
        return asyncio.new_event_loop()
    return uvloop.new_event_loop()
