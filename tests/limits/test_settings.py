import subprocess
import sys

import pytest

from kvgate.config.errors import ConfigError
from kvgate.config.load import load_config


def limits(store):
    return load_config(environ={"KVGATE_LIMITS_STORE": store}).limits


@pytest.mark.parametrize(
    ("store", "name"),
    [
        ("redis://valkey", "redis://valkey"),
        ("redis://:hunter2@valkey.default.svc:6380/2", "redis://valkey.default.svc:6380/2"),
        ("rediss://gate:hunter2@x@[::1]/?ssl_ca_certs=/ca.pem", "rediss://[::1]/"),
    ],
)
def test_a_store_is_named_without_its_password(store, name):
    assert limits(store).store_name == name
    assert "hunter2" not in repr(limits(store))


@pytest.mark.parametrize(
    "store",
    [
        "hunter2@valkey:6379",
        "http://:hunter2@valkey",
        "redis://:hunter2",
        "redis://:hunter2/x@valkey",
        "redis://hunter2:1/2@valkey",
        "redis://hunter2#x@valkey",
        "redis://:[hunter2]@valkey",
        "redis://:hunter2\N{ACCOUNT OF}@valkey",
        "redis://:hunter2@valkey:99999",
        "redis://:hunter2@[1]",
        "redis://valkey?password=hunter2",
        "redis://:hunter2@valkey?ssl_ca_certs=/ca.pem",
    ],
)
def test_a_bad_address_is_refused_and_not_quoted(store):
    with pytest.raises(ConfigError, match=r"KVGATE_LIMITS_STORE.*must be like redis://") as raised:
        limits(store)
    assert "hunter2" not in str(raised.value)


def test_without_a_store_its_client_is_not_imported():
    program = "import sys, kvgate.cli.serve, kvgate.cli.check; sys.exit('redis' in sys.modules)"
    subprocess.run([sys.executable, "-c", program], check=True)
