"""Who a client is. Either the gate holds the keys, or the backends do and it asks them.

Keys are kept and looked up only as digests under a random secret, so the time that a
comparison takes says nothing about any key.
"""

import asyncio
import hashlib
import os
from collections.abc import Collection, Mapping
from pathlib import Path
from time import monotonic
from typing import NamedTuple

from cachetools import LRUCache, TTLCache

from kvgate.backends.control import BackendError
from kvgate.config.errors import ConfigError
from kvgate.config.server import TenantSettings
from kvgate.protocol.errors import GateError
from kvgate.protocol.refusals import no_backend
from kvgate.protocol.text import escaped
from kvgate.telemetry.record import public_id
from kvgate.worker.fleet import WorkerBackend
from kvgate_policies.request import Priority, Tenant

_PRIORITIES = {priority.name.lower(): priority for priority in Priority}
_MAX_TENANT_CHARS = 128
_MAX_KEY_FILE_BYTES = 1 << 20
_MAX_VERDICTS = 10_000
_MAX_CHECKS_AT_ONCE = 8
_TRUST_S = 60.0
_DISTRUST_S = 5.0


class Account(NamedTuple):
    tenant: Tenant
    models: frozenset[str] | None = None
    key_id: str | None = None

    def may_use(self, model: str) -> bool:
        return self.models is None or model in self.models

    def priority_for(self, claimed: str | None, *, lenient: bool = False) -> Priority:
        """What an `x-priority` header asks for, as far as the account allows."""
        name = (claimed or "").lower()
        if name and name not in _PRIORITIES and not lenient:
            raise GateError(400, "invalid_priority", "x-priority must be interactive, standard or batch.")
        return self.tenant.priority_for(_PRIORITIES.get(name))


class Accounts:
    """The `tenants` of the config, with their keys if they have any."""

    def __init__(self, tenants: Mapping[str, TenantSettings], environ: Mapping[str, str]) -> None:
        self._secret = os.urandom(32)
        self._by_name = {"default": Account(Tenant())}
        self._by_key: dict[bytes, Account] = {}
        # Not `bool(self._by_key)`: revoking the last key must not open the gate.
        self.holds_keys = any(each.key_env or each.key_file for each in tenants.values())
        for name, settings in tenants.items():
            account = self._by_name[name] = Account(
                settings.tenant(name), None if settings.models is None else frozenset(settings.models)
            )
            for key in _read_keys(f"tenants.{name}", settings, environ):
                owner = self._by_key.setdefault(
                    _digest(key, self._secret), account._replace(key_id=public_id(key))
                )
                if owner.tenant is not account.tenant:
                    raise ConfigError(f"tenants.{name}", f"has a key that {owner.tenant.name} has too")

    def identify(self, headers: Mapping[str, str]) -> Account:
        scheme, _, bearer = headers.get("Authorization", "").partition(" ")
        bearer = bearer.strip() if scheme.lower() == "bearer" else ""
        if not self.holds_keys:
            name = headers.get("x-tenant", "")[:_MAX_TENANT_CHARS] or "default"
            account = self._by_name.get(name) or Account(Tenant(escaped(name)))
            return account._replace(key_id=public_id(bearer)) if bearer else account
        for key in (bearer, headers.get("x-api-key", "")):
            if owner := self._by_key.get(_digest(key, self._secret)):
                return owner
        raise _unauthorized("as `Authorization: Bearer KEY` or `x-api-key: KEY`")


class BackendKeys:
    """Asks the backends about each new key, so that a stranger gets no further than without the gate."""

    def __init__(self) -> None:
        self._secret = os.urandom(32)
        # Apart, so that a flood of wrong keys cannot push out the right ones.
        self._accepted_s: LRUCache[tuple[str, bytes], float] = LRUCache(_MAX_VERDICTS)
        self._rejected: TTLCache[tuple[str, bytes], None] = TTLCache(_MAX_VERDICTS, _DISTRUST_S)
        self._checks = asyncio.Semaphore(_MAX_CHECKS_AT_ONCE)

    async def require(self, authorization: str | None, backends: Collection[WorkerBackend]) -> None:
        """Return only if one of the backends takes the key, or wants none."""
        for backend in backends:
            if backend.view.wants_key is False:
                return
        key = _digest(authorization or "", self._secret)
        if any(self._is_trusted(backend, key) for backend in backends):
            return
        verdicts = []
        # One that has taken the key before goes first, so that the others need not see it again.
        for backend in sorted(
            backends, key=lambda each: (not each.up, (each.name, key) not in self._accepted_s)
        ):
            verdicts.append(await self._verdict(backend, key, authorization))
            if verdicts[-1]:
                return
        if False in verdicts:
            raise _unauthorized("as `Authorization: Bearer KEY`")
        raise no_backend()

    async def accepting(
        self, authorization: str | None, backends: Collection[WorkerBackend]
    ) -> list[WorkerBackend]:
        """Each of the backends that takes the key, or wants none. One that is down is not waited for."""
        key, accepting = _digest(authorization or "", self._secret), []
        for backend in backends:
            if backend.view.wants_key is False or self._is_trusted(backend, key):
                accepting.append(backend)
            elif backend.up or backend.view.awaits_key:
                accepting += [backend] if await self._verdict(backend, key, authorization) else []
        return accepting

    async def _verdict(self, backend: WorkerBackend, key: bytes, authorization: str | None) -> bool | None:
        """None if the backend cannot be asked."""
        async with self._checks:
            if self._is_trusted(backend, key):
                return True
            if (backend.name, key) in self._rejected:
                return False
            try:
                accepted = await backend.accepts(authorization)
            except BackendError:
                return None
        if accepted:
            self._accepted_s[backend.name, key] = monotonic()
        else:
            self._accepted_s.pop((backend.name, key), None)
            self._rejected[backend.name, key] = None
        return accepted

    def _is_trusted(self, backend: WorkerBackend, key: bytes) -> bool:
        accepted_s = self._accepted_s.get((backend.name, key))
        return accepted_s is not None and monotonic() - accepted_s < _TRUST_S


def _read_keys(place: str, settings: TenantSettings, environ: Mapping[str, str]) -> list[str]:
    """No error shows a value: a key may have been pasted where its variable or file should be named."""
    keys = []
    if settings.key_env:
        keys += environ.get(settings.key_env, "").split()
        if not keys:
            raise ConfigError(f"{place}.key_env", "names a variable that is unset or empty")
    if settings.key_file:
        keys += _read_key_file(f"{place}.key_file", Path(settings.key_file))
    if not all(key.isascii() and key.isprintable() for key in keys):
        raise ConfigError(place, "has a key that is not printable ASCII")
    return keys


def _read_key_file(place: str, path: Path) -> list[str]:
    try:
        if path.exists() and not path.is_file():
            raise ConfigError(place, "is not a regular file")
        if path.stat().st_size > _MAX_KEY_FILE_BYTES:
            raise ConfigError(place, f"is longer than {_MAX_KEY_FILE_BYTES} bytes")
        lines = path.read_text("utf-8-sig").splitlines()
    except OSError as error:
        raise ConfigError(place, f"cannot be read: {error.strerror}") from None
    except ValueError:
        raise ConfigError(place, "is not UTF-8 text") from None
    keys = [line.strip() for line in lines if line.strip() and not line.lstrip().startswith("#")]
    if any(len(key.split()) > 1 for key in keys):
        raise ConfigError(place, "must hold one key on each line, and nothing beside it")
    return keys


def _digest(key: str, secret: bytes) -> bytes:
    return hashlib.blake2s(key.encode("utf-8", "surrogatepass"), key=secret).digest()


def _unauthorized(how: str) -> GateError:
    return GateError(401, "invalid_api_key", f"The API key is missing or wrong. Send a valid one {how}.")
