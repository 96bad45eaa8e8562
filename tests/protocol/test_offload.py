import asyncio
import os
import signal
import subprocess
import sys

import psutil
import pytest

from kvgate.protocol.errors import GateError
from kvgate.protocol.offload import in_process, is_light, is_quick
from kvgate.routes.loose import parse_object


def test_weight_goes_by_values_as_well_as_bytes():
    assert is_light(b'"' + b"a" * 2_000_000 + b'"')
    assert not is_light(b"[" + b"1," * 200_000 + b"1]")
    assert not is_light(b'"' + b"a" * 5_000_000 + b'"')
    assert is_quick(b'"' + b"a" * 1_000_000 + b'"')
    assert not is_quick(b"[" + b"{}," * 10_000 + b"1]")
    assert not is_quick(b'"' + b"a" * 2_000_000 + b'"')


async def test_results_and_refusals_come_back():
    assert await in_process(os.getppid) == os.getpid()
    with pytest.raises(GateError, match="not valid JSON"):
        await in_process(parse_object, b"{")


async def test_a_process_that_dies_is_a_refusal_to_retry():
    with pytest.raises(GateError) as caught:
        await in_process(signal.raise_signal, signal.SIGKILL)
    assert (caught.value.status, caught.value.retry_after_s) == (503, 1.0)


async def test_a_hang_up_ends_the_process():
    def children():
        return set(psutil.Process().children()) - others

    others = set(psutil.Process().children())
    call = asyncio.create_task(in_process(signal.pause))
    while not await asyncio.to_thread(children):
        pass
    call.cancel()
    while await asyncio.to_thread(children):
        pass
    assert call.cancelled()


def test_a_process_does_not_outlive_a_gate_that_is_killed():
    job = (
        "import signal, sys; print('working', file=sys.stderr, flush=True); signal.alarm(100); signal.pause()"
    )
    program = f"import asyncio, kvgate.protocol.offload as o; asyncio.run(o.in_process(exec, {job!r}))"
    with subprocess.Popen([sys.executable, "-c", program], stderr=subprocess.PIPE) as gate:
        assert gate.stderr.readline() == b"working\n"
        gate.kill()
        # The pipe ends only when the job's process, which has inherited it, is gone too.
        assert gate.communicate(timeout=60) == (None, b"")
