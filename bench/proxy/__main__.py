"""`python -m bench.proxy [PART ...]`"""

import os
import platform
import signal
import sys
import tempfile
from pathlib import Path

import click
import uvloop

from bench.proxy import agents, alone, crowds, decisions, peers, queued, workers
from bench.proxy.figures import print_table
from bench.proxy.servers import BenchError, Rig
from kvgate.worker.listener import raise_descriptor_limit

_PARTS = {
    "peers": peers.measure,
    "agents": agents.measure,
    "workers": workers.measure,
    "pricing": alone.pricing,
    "body": alone.huge_body,
    "decisions": decisions.measure,
    "arrivals": crowds.arrivals,
    "hang-ups": crowds.hang_ups,
    "memory": alone.memory,
    "queued": queued.measure,
    "idle": alone.idle,
    "startup": alone.startup,
}


@click.command()
@click.argument("parts", nargs=-1, type=click.Choice(list(_PARTS)))
@click.option(
    "--rounds", type=click.IntRange(min=1), default=4, show_default=True, help="Of each measurement."
)
def main(parts: tuple[str, ...], rounds: int) -> None:
    """Measure what the gate costs, on loopback. With no part named, run them all."""
    if sys.platform != "linux":
        raise click.ClickException("The benchmark reads other processes' CPU clocks, which needs Linux.")
    raise_descriptor_limit()
    # As Ctrl-C does, this must unwind, or the servers would be left running.
    signal.signal(signal.SIGTERM, lambda *_: signal.raise_signal(signal.SIGINT))
    cpu = Path("/proc/cpuinfo").read_text().partition("model name")[2].partition("\n")[0].strip("\t :")
    cores, load = len(os.sched_getaffinity(0)), os.getloadavg()[0]
    print(
        f"{cores} cores of {cpu or platform.machine()}, Python {platform.python_version()}, load {load:.1f}\n"
    )
    targets = []
    with tempfile.TemporaryDirectory() as folder:
        for part in parts or _PARTS:
            print(f"Measuring: {part}", file=sys.stderr)
            try:
                targets += uvloop.run(_PARTS[part](Rig(Path(folder)), rounds))
            except BenchError as error:
                raise click.ClickException(f"{part}: {error}") from None
    print_table(["Figure", "Measured", "Target, at most", ""], [target.row() for target in targets])


if __name__ == "__main__":
    main()
