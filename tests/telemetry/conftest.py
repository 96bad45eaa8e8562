import json
from dataclasses import replace

import pytest
from aiohttp.test_utils import TestClient, TestServer

from kvgate.telemetry.admin import admin_app
from kvgate.telemetry.hub import Telemetry
from kvgate.telemetry.record import RequestRecord
from kvgate.telemetry.settings import LogSettings
from kvgate_policies.settings import Settings
from tests.telemetry.examples import BACKEND, COMPLETED, REPORT, SLO


class Observed:
    """Telemetry over a scheduler and a fleet that say whatever the test tells them to."""

    def __init__(self, log_path):
        self.report, self.backends, self.log_path = REPORT, [BACKEND], log_path
        self.telemetry = Telemetry(
            Settings(slo=SLO), LogSettings(file=str(log_path)), lambda sought: self.report, self
        )

    def status(self):
        return self.backends

    def finish(self, record: RequestRecord = COMPLETED, **changes):
        self.telemetry.finish(replace(record, **changes))

    def sample(self):
        self.telemetry.history.sample(self.report, self.telemetry.snapshot().at)

    def value(self, name, **labels):
        return self.telemetry.registry.get_sample_value(name, labels)

    def log_lines(self):
        self.telemetry.close()
        return [json.loads(line) for line in self.log_path.read_bytes().splitlines()]


@pytest.fixture
def observed(tmp_path):
    observed = Observed(tmp_path / "requests.jsonl")
    yield observed
    observed.telemetry.close()


@pytest.fixture
async def admin(observed):
    async with TestClient(TestServer(admin_app(observed.telemetry, loopback_only=True))) as client:
        yield client
