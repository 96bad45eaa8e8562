from tests.server.conftest import start_full_gate, start_gate, workers  # noqa: F401
