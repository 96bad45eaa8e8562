"""`kvgate check`: what a live engine holds, and what to change."""

import asyncio
import os
from collections.abc import Iterable
from typing import Any

import click
from msgspec import structs
from rich.console import Console
from rich.table import Table
from rich.text import Text

from kvgate.backends.settings import BackendSettings
from kvgate.backends.trust import Trust
from kvgate.check.finding import Finding, Level
from kvgate.check.report import check_backends, check_config
from kvgate.cli.shared import terminal, values
from kvgate.cli.shared.engine_flags import engine_options, given
from kvgate.cli.shared.errors import user_errors
from kvgate.config.errors import ConfigError
from kvgate.config.load import load_config
from kvgate.config.schema import Config
from kvgate.planner.cards import find_card
from kvgate.planner.question import Question
from kvgate.server.gate import require_backends
from kvgate.worker.keys import Accounts
from kvgate.worker.listener import tls_context

_LEVEL_STYLES = {Level.OK: "green", Level.SKIPPED: "dim", Level.WARNING: "yellow", Level.FAILED: "bold red"}


@click.command()
@click.option("--backend", "url", metavar="URL", help="The engine itself, not a gate.")
@click.option("--config", "config_path", metavar="FILE", help="A gate's config. Alone, all of it is checked.")
@click.option(
    "--api-key",
    metavar="KEY",
    help="The backend's key. KVGATE_BACKEND_API_KEY keeps it off the command line.",
)
@click.option(
    "--model", metavar="MODEL", help="A Hub id, folder or config.json, if not the engine's own path."
)
@engine_options
@click.option(
    "--watch",
    "watch_s",
    type=values.SECONDS_OR_ZERO,
    default=30,
    show_default=True,
    help="The longest to watch a busy engine's prefix cache.",
)
@click.option("--strict", is_flag=True, help="Fail on warnings too.")
@click.option("--json", "as_json", is_flag=True, help="Print JSON, with sizes in bytes.")
def check(
    url: str | None,
    config_path: str | None,
    api_key: str | None,
    watch_s: float,
    strict: bool,
    as_json: bool,
    **options: Any,
) -> None:
    """Inspect a live deployment, or a config and all its backends, and say what to change.

    It sends each backend one request of a few tokens, and changes nothing. The exit status is 0 if no finding
    failed, 1 if one did, 2 for bad flags or config, and 3 if the backend cannot be inspected.
    """
    if url is None and config_path is None:
        raise click.UsageError("Give --backend URL, or --config FILE.")
    stated = Question(**given(options))
    with user_errors():
        config = load_config(config_path)
        backends = [_backend(url, api_key, config)] if url else _validated_backends(config, api_key)
        if stated.gpu:
            find_card(stated.gpu)
    limits = given({name: options[name] for name in ("max_num_batched_tokens", "max_num_seqs")})
    reports = asyncio.run(check_backends(backends, config, limits, stated, watch_s))
    whole = None if url else asyncio.run(check_config(config, reports))
    if as_json:
        terminal.print_json(whole or reports[0])
    else:
        console = terminal.new_console()
        if whole:
            _print_findings(console, str(config_path), whole.findings)
        for report in reports:
            if whole:
                console.print()
            title = (report.backend, report.engine, report.engine_version, report.model)
            _print_findings(console, " ".join(filter(None, title)), report.findings)
    raise SystemExit((whole or reports[0]).exit_status(strict=strict))


def _validated_backends(config: Config, api_key: str | None) -> list[BackendSettings]:
    """Raises what `kvgate serve` would at its start, in this environment."""
    require_backends(config)
    Accounts(config.tenants, os.environ)
    tls_context(config.server)
    try:
        for backend in config.backends:
            Trust.read(backend)
        return [structs.replace(each, api_key=api_key or each.api_key) for each in config.backends]
    except ValueError as error:
        raise ConfigError("backends", str(error)) from None


def _backend(url: str, api_key: str | None, config: Config) -> BackendSettings:
    """With whatever the gate's config says about that address."""
    try:
        named = BackendSettings(url, config.backend_api_key)
        known = next((each for each in config.backends if each.base_url == named.base_url), named)
        return BackendSettings(url, api_key or known.api_key, known.ca_file, known.engine)
    except ValueError as error:
        raise click.UsageError(terminal.printable(str(error))) from None


def _print_findings(console: Console, title: str, findings: Iterable[Finding]) -> None:
    console.print(f"{terminal.printable(title)}\n", style="bold")
    grid = Table.grid(padding=(0, 2))
    grid.add_column(no_wrap=True)
    grid.add_column(no_wrap=True)
    grid.add_column(overflow="fold")
    advised = None
    for finding in findings:
        text = Text(terminal.printable(finding.message))
        if finding.change:
            change = "As above." if finding.change == advised else terminal.printable(finding.change)
            text.append(f"\n-> {change}", "bold")
        advised = finding.change
        grid.add_row(Text(finding.level, _LEVEL_STYLES[finding.level]), finding.name.replace("_", " "), text)
    console.print(grid)
