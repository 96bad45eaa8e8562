"""The gate as a process: its signals, and what it says on standard error."""

import asyncio
import gc
import logging
import signal
from collections.abc import Callable

from kvgate.backends.control import is_loopback
from kvgate.config.errors import ConfigError
from kvgate.config.schema import Config
from kvgate.server.gate import Gate
from kvgate.server.runtime import fastest_loop, gate_runtime
from kvgate.worker.listener import descriptor_limit

logger = logging.getLogger(__name__)

_FEW_DESCRIPTORS = 8192


def run(load: Callable[[], Config]) -> int:
    """Serve until told to stop, and give the exit status. SIGHUP calls `load`. Raises `ConfigError`."""
    config = load()
    with gate_runtime(), asyncio.Runner(loop_factory=fastest_loop) as runner:
        return runner.run(_serve(config, load))


async def _serve(config: Config, load: Callable[[], Config]) -> int:
    signals = _catch_signals()
    async with Gate(config) as gate:
        # What exists now lives for ever, and a full collection would pause every stream to walk it.
        gc.freeze()
        _summarise(gate)
        while await signals.get() not in (signal.SIGTERM, signal.SIGINT):
            await _reload(gate, load)
        logger.info(
            "Stopping. Running requests have %g s to finish; signal again to end them now.",
            gate.config.server.shutdown_timeout_s,
        )
        draining = asyncio.create_task(gate.drain())
        draining.add_done_callback(lambda _: signals.put_nowait(signal.SIGTERM))
        while await signals.get() not in (signal.SIGTERM, signal.SIGINT):
            logger.warning("Not reloading, as the gate is stopping.")
        draining.cancel()
    if lost := gate.telemetry.lost_log_lines:
        logger.error("Stopped, and up to %d lines of the request log could not be written.", lost)
        return 1
    logger.info("Stopped.")
    return 0


def _catch_signals() -> asyncio.Queue[int]:
    loop, caught = asyncio.get_running_loop(), asyncio.Queue[int]()
    for name in ("SIGTERM", "SIGINT", "SIGHUP"):
        if number := getattr(signal, name, None):
            try:
                loop.add_signal_handler(number, caught.put_nowait, number)
            except NotImplementedError:  # Windows
                signal.signal(number, lambda number, _: loop.call_soon_threadsafe(caught.put_nowait, number))
    return caught


async def _reload(gate: Gate, load: Callable[[], Config]) -> None:
    try:
        ignored = await gate.reload(await asyncio.to_thread(load))
    except ConfigError as error:
        gate.telemetry.has_reloaded = False
        logger.error("Not reloaded, and the old settings stay. %s", error)
        return
    except Exception:
        gate.telemetry.has_reloaded = False
        logger.exception("The reload failed on a bug in the gate, which goes on serving.")
        return
    gate.telemetry.has_reloaded = True
    logger.info("Reloaded. %s", _describe_policy(gate.config))
    if ignored:
        logger.warning("These keep their old values until a restart: %s.", ", ".join(ignored))


def _summarise(gate: Gate) -> None:
    config = gate.config
    logger.info("Serving on %s, with status and metrics on %s", gate.url, gate.admin_url)
    logger.info("Backends: %s", ", ".join(backend.base_url for backend in config.backends))
    logger.info("%s", _describe_policy(config))
    if not is_loopback(config.server.admin_host):
        logger.warning("The admin port needs no key, and is open beyond this machine.")
    if (limit := descriptor_limit()) < _FEW_DESCRIPTORS:
        logger.warning("Only %d files may be open, and a running request takes two. See `ulimit -Hn`.", limit)


def _describe_policy(config: Config) -> str:
    levels = [
        f"{key} {value:g}" for key in config.slo.__struct_fields__ if (value := getattr(config.slo, key))
    ]
    if levels:
        slo = f"service levels {', '.join(levels)}"
    elif config.admission.has_levels or any(tenant.slo for tenant in config.tenants.values()):
        slo = "service levels for some models, classes or tenants"
    else:
        slo = "no service levels, so nothing is shed by deadline"
    keyed = sum(bool(tenant.key_env or tenant.key_file) for tenant in config.tenants.values())
    keys = f"The gate holds the keys of {keyed} tenant(s)" if keyed else "Clients' keys pass through"
    return f"Policy {config.policy.value}, with {slo}. {keys}."
