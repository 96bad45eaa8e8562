"""Keeps docs/configuration.md in step with the code."""

import re
from pathlib import Path

import msgspec
from msgspec import NODEFAULT, inspect

from kvgate.backends.settings import BackendSettings
from kvgate.config.convert import convert, leaves
from kvgate.config.load import SCHEMA, load_config
from kvgate.config.server import TenantSettings
from kvgate.config.tree import parse
from kvgate.config.variables import keys_by_variable

PAGE = (Path(__file__).parents[2] / "docs" / "configuration.md").read_text(encoding="utf-8")
ROWS = dict(re.findall(r"^\| `([a-z_.\[\]NAME]+)` \| (.*?) \|", PAGE, re.MULTILINE))
FIELDS = {
    key: field
    for section, prefix in (
        (SCHEMA, ""),
        (inspect.type_info(BackendSettings), "backends[]."),
        (inspect.type_info(TenantSettings), "tenants.NAME."),
    )
    for key, field in leaves(section, prefix)
    if not any(section in key for section in ("backends[].engine.", ".slo."))
}
OVERRIDES = {"backends[].engine", "models.NAME.slo", "classes.NAME.slo", "tenants.NAME.slo"}


def test_every_key_is_listed_and_no_other():
    assert set(ROWS) == set(FIELDS) | OVERRIDES


def test_every_default_is_right():
    for key, field in FIELDS.items():
        if field.required or not field.default:
            assert ROWS[key] in ("required", "none", "`0`", "`false`"), key
        elif field.default is not NODEFAULT:
            written = convert(parse(ROWS[key].strip("`"), str), field.type, key)
            assert msgspec.convert(written, type(field.default), strict=False) == field.default, key


def test_every_key_has_a_variable_of_its_own():
    assert set(keys_by_variable(SCHEMA).values()) == {key for key, _ in leaves(SCHEMA)}


def test_the_example_loads(tmp_path):
    (tmp_path / "gate.yaml").write_text(re.search(r"```yaml\n(.*?)```", PAGE, re.DOTALL)[1])
    assert len(load_config(tmp_path / "gate.yaml", environ={}).backends) == 2
