"""Who a session stands for. It holds no rights of its own: they are looked up in the records at each request."""

import contextlib
import secrets
from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from typing import NamedTuple

from submeter.core.catalog import Catalog
from submeter.core.errors import Forbidden, Unauthenticated
from submeter.core.records import OPERATOR, Key, Tenant
from submeter.gateway.access import Access, Caller
from submeter.store.audit import Deed
from submeter.store.sessions import Session, SessionStore


class Visit(NamedTuple):
    token: str
    """The cookie's value. Only its digest is stored."""
    caller: Caller
    expires_at: float


@dataclass(frozen=True)
class Sessions:
    store: SessionStore
    catalog: Catalog
    access: Access
    operator_groups: frozenset[str]
    lifetime_s: int
    clock: Callable[[], float]

    async def open_with_key(self, secret: str) -> Visit:
        if not secret.strip():
            raise Unauthenticated("Give your key.", code="invalid_api_key", param="key")
        caller = self.access.authenticate(f"Bearer {secret}")
        key = self.catalog.get(Key, caller.key, caller.owner) if caller.owner else None
        return await self._open(caller, key.id if key else None, [])

    async def open_for_person(self, name: str, groups: set[str], wanted: str | None) -> Visit:
        """An operator's group comes first. Among several tenants the person must choose, since one of them pays."""
        tenants = [tenant for tenant in self.catalog.all(Tenant) if not groups.isdisjoint(tenant.groups)]
        places = [self.access.operator.tenant] * bool(groups & self.operator_groups) + tenants
        places = [place for place in places if wanted in (None, place.name)]
        if not places:
            where = f"the tenant `{wanted}`" if wanted else "a tenant"
            raise Forbidden(f"No group of {name!r} belongs to {where}.", code="no_tenant")
        if len(places) > 1 and places[0].id != OPERATOR:
            names = ", ".join(place.name for place in places[:20])
            raise Forbidden(f"{name!r} must choose among the tenants {names}.", code="several_tenants")
        admitting = sorted(groups.intersection(self.operator_groups if places[0].id == OPERATOR else places[0].groups))
        caller = self._member(places[0].id, name, admitting)
        assert caller
        return await self._open(caller, None, admitting)

    async def resume(self, token: str) -> Visit:
        session = await self.store.find(self.access.seal("session", token))
        if not (session and session.expires_at > self.clock() and (caller := self._caller(session))):
            raise Unauthenticated("Your session has ended. Sign in again.", code="session_ended")
        return Visit(token, caller, session.expires_at)

    async def close(self, token: str) -> None:
        deed = None
        with contextlib.suppress(Unauthenticated):
            deed = self._deed("sign-out", (await self.resume(token)).caller, {})
        await self.store.remove(self.access.seal("session", token), deed)

    async def sweep(self) -> None:
        await self.store.sweep(self.clock())

    async def _open(self, caller: Caller, key_id: str | None, groups: list[str]) -> Visit:
        token, ends = secrets.token_urlsafe(32), self.clock() + self.lifetime_s
        ends = min(ends, caller.expires_at.timestamp()) if caller.expires_at else ends
        session = Session(self.access.seal("session", token), ends, caller.tenant.id, caller.key, key_id, groups)
        facts: dict[str, object] = {"role": caller.role, **({"groups": groups} if groups else {})}
        await self.store.add(session, self._deed("sign-in", caller, facts))
        return Visit(token, caller, ends)

    def _caller(self, session: Session) -> Caller | None:
        if session.key_id:
            key = self.catalog.with_id(Key, session.key_id)
            return self.access.holder(key) if key else None
        return self._member(session.tenant_id, session.name, session.groups) if session.groups else self.access.operator

    def _member(self, tenant_id: str, name: str, groups: Collection[str]) -> Caller | None:
        if tenant_id == OPERATOR:
            return None if self.operator_groups.isdisjoint(groups) else replace(self.access.operator, key=name)
        tenant = self.catalog.with_id(Tenant, tenant_id)
        if not (tenant and (roles := {tenant.groups[group] for group in groups if group in tenant.groups})):
            return None
        return Caller(tenant, name, "manager" if "manager" in roles else "user")

    def _deed(self, action: str, caller: Caller, facts: dict[str, object]) -> Deed:
        fields = {name: [None, value] for name, value in facts.items()}
        return Deed(self.clock(), str(caller), action, "session", caller.key, caller.tenant.id, caller.owner, fields)
