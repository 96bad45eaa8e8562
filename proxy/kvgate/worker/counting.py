"""Has a backend count a prompt. Counting changes nothing, so a slow one is not waited for alone."""

import asyncio
from collections import deque
from collections.abc import Sequence

from kvgate.backends.backend import Fault
from kvgate.backends.control import BackendError
from kvgate.protocol.refusals import no_backend
from kvgate.worker.context import RequestContext
from kvgate.worker.deadline import time_left_s
from kvgate.worker.fleet import WorkerBackend

HEDGE_AFTER_S = 1.0
_SLOWEST_BYTES_PER_S = 1e6
# A prompt that makes every tokenizer fail, or takes them all long, must not go round the whole fleet.
_MOST_BACKENDS = 3
_CLIENT_TIMEOUT_SHARE = 0.5  # The rest is left to run the request at its upper bound.

Answer = tuple[int, bytes]


async def count_on_any(context: RequestContext, backends: Sequence[WorkerBackend], body: bytes) -> Answer:
    """Ask them in order, the next as soon as the last has failed or is late. The first answer wins."""
    untried = deque(backends[:_MOST_BACKENDS])
    calls: dict[asyncio.Task[Answer | None], WorkerBackend] = {}
    hedge_s = HEDGE_AFTER_S + len(body) / _SLOWEST_BYTES_PER_S
    try:
        async with asyncio.timeout(time_left_s(context, _CLIENT_TIMEOUT_SHARE)):
            while untried or not all(backend.view.is_silent for backend in calls.values()):
                if untried:
                    backend = untried.popleft()
                    calls[asyncio.create_task(_ask(context, backend, body))] = backend
                done, _ = await asyncio.wait(calls, timeout=hedge_s, return_when=asyncio.FIRST_COMPLETED)
                for call in done:
                    if (answer := call.result()) is not None:
                        _report_overtaken(calls, call)
                        return answer
                    del calls[call]
    finally:
        for call in calls:
            call.cancel()
        await asyncio.gather(*calls, return_exceptions=True)
    raise no_backend()


async def _ask(context: RequestContext, backend: WorkerBackend, body: bytes) -> Answer | None:
    try:
        status, reply = await backend.tokenize(body, context.authorization_for(backend))
    except BackendError:
        return None
    return (status, reply) if status < 500 else None


def _report_overtaken(calls: dict[asyncio.Task[Answer | None], WorkerBackend], winner: object) -> None:
    for call, backend in calls.items():
        if call is winner:
            return
        backend.report(Fault.SILENT)
