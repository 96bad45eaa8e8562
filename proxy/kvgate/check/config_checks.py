"""Findings about a gate's config, held against what its backends serve."""

from collections.abc import Collection
from contextlib import aclosing

from kvgate.check.finding import Finding, Level
from kvgate.config.errors import nearest
from kvgate.config.schema import Config
from kvgate.limits.messages import StoreError
from kvgate.limits.settings import LimitSettings


def model_names(config: Config, served: Collection[str]) -> Finding:
    """A misspelt model is no error to the gate, as the model may come up later. It only has no effect."""
    named = {f"models.{name}": name for name in config.models}
    for tenant, settings in config.tenants.items():
        named |= {f"{name} in tenants.{tenant}.models": name for name in settings.models or ()}
    if not (unknown := {place: name for place, name in named.items() if name not in served}):
        return Finding("models", Level.OK, "Every model that the file names is served.")
    meant = dict.fromkeys(filter(None, (nearest(name, served) for name in unknown.values())))
    change = f"Did you mean {' or '.join(meant)}?" if meant else "Start its backend, or correct the name."
    return Finding("models", Level.WARNING, f"No backend serves {'; '.join(unknown)}.", change)


def tenant_keys(config: Config) -> Finding:
    tenants = config.tenants
    keyless = [name for name, each in tenants.items() if not (each.key_env or each.key_file)]
    if keyless and len(keyless) < len(tenants):
        message = f"Other tenants have keys, so nobody can be {', '.join(keyless)}."
        return Finding("tenants", Level.WARNING, message, "Give each a key_env or a key_file.")
    if restricted := [
        name for name in keyless if any(tenants[name].limits) or tenants[name].models is not None
    ]:
        message = (
            f"Clients name their own tenant, so they can get round the limits of {', '.join(restricted)}."
        )
        return Finding("tenants", Level.WARNING, message, "Give the tenants keys.")
    return Finding("tenants", Level.OK, f"The file is valid, with {len(tenants)} tenant(s).")


async def limit_store(settings: LimitSettings) -> Finding:
    from kvgate.limits.store import Store  # Only a config that names a store imports its client.

    async with aclosing(Store(settings)) as store:
        try:
            await store.connect()
        except StoreError as error:
            message = f"{store.name} is down: {error}. Each gate would keep to the limits alone."
            return Finding("limit_store", Level.FAILED, message, "Mend the store, or correct limits.store.")
    return Finding("limit_store", Level.OK, f"{store.name} answers, and can keep the tenants' limits.")
