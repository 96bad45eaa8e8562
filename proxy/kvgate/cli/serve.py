"""`kvgate serve`: the gate itself."""

from functools import partial

import click

from kvgate.cli.shared.errors import user_errors


@click.command()
@click.option(
    "--backend",
    "backends",
    metavar="URL",
    multiple=True,
    help="An engine's address, or dns+URL for every address of a name. Repeat for more.",
)
@click.option("--host", metavar="HOST", help="Where clients connect.  [default: 127.0.0.1]")
@click.option("--port", type=int, metavar="PORT", help="0 takes any free port.  [default: 8080]")
@click.option("--workers", type=int, metavar="N", help="Processes that handle requests.  [default: 1]")
@click.option("--config", "config_file", metavar="FILE", help="A YAML file of settings. SIGHUP reloads it.")
@click.option("--admin-host", metavar="HOST", help="Where metrics and status are.  [default: 127.0.0.1]")
@click.option("--admin-port", type=int, metavar="PORT", help="[default: the main port plus one]")
def serve(
    backends: tuple[str, ...],
    host: str | None,
    port: int | None,
    workers: int | None,
    config_file: str | None,
    admin_host: str | None,
    admin_port: int | None,
) -> None:
    """Run the gate in front of one or more backends.

    Flags override KVGATE_* variables, which override the config file. One JSON line for each request
    goes to standard output, and everything else to standard error.

    \b
    Example:
      kvgate serve --backend http://127.0.0.1:8000
    """
    from kvgate.config.load import load_config
    from kvgate.server.process import run

    flags: dict[str, tuple[str, object]] = {
        "backends": ("--backend", backends),
        "server.host": ("--host", host),
        "server.port": ("--port", port),
        "server.workers": ("--workers", workers),
        "server.admin_host": ("--admin-host", admin_host),
        "server.admin_port": ("--admin-port", admin_port),
    }
    with user_errors():
        status = run(partial(load_config, config_file, flags))
    click.get_current_context().exit(status)
