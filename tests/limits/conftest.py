from contextlib import AsyncExitStack

import pytest

from kvgate.limits.settings import LimitSettings
from kvgate.limits.tenants import TenantLimits


@pytest.fixture
def patient(monkeypatch):
    """So that a busy machine is not taken for a store that hangs."""
    monkeypatch.setattr("kvgate.limits.store.TIMEOUT_S", 30)


@pytest.fixture
async def join(valkey, patient):
    """`await join()` gives the limits of one more gate."""
    async with AsyncExitStack() as stack:

        async def join(url=valkey.url):
            limits = TenantLimits()
            stack.push_async_callback(limits.close)
            await limits.configure(LimitSettings(url))
            return limits

        yield join
