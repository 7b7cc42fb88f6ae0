"""Who is calling, and which endpoints they may call."""

import hmac
from collections.abc import Callable
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from typing import Literal

from submeter.core.catalog import Catalog
from submeter.core.errors import InvalidRequest, NotFound, Unauthenticated
from submeter.core.fields import ModelKind, Role
from submeter.core.records import OPERATOR, Cluster, CustomModel, Endpoint, Key, Model, Tenant, digest


@dataclass(frozen=True, slots=True)
class Caller:
    tenant: Tenant
    key: str
    """The name of the key, or of the person who signed in by OIDC."""
    role: Role | Literal["operator"]
    expires_at: datetime | None = None
    """That of the key. It bounds the keys that the caller makes, so a session's own end has no place here."""

    @property
    def owner(self) -> str | None:
        return None if self.role == "operator" else self.tenant.name

    def __str__(self) -> str:
        return OPERATOR if self.role == "operator" and self.key == OPERATOR else f"{self.tenant.name}/{self.key}"


@dataclass(frozen=True, slots=True)
class Route:
    endpoint: Endpoint
    cluster: Cluster
    model: Model
    custom: CustomModel | None


class Access:
    def __init__(self, catalog: Catalog, operator_key: str, clock: Callable[[], float]) -> None:
        self._catalog, self._clock = catalog, clock
        self._operator_digest = digest(operator_key)
        epoch = datetime.fromtimestamp(0, UTC)
        own = Tenant(id=OPERATOR, name=OPERATOR, created_at=epoch, daily_tokens=None, requests_per_minute=10**9)
        self.operator = Caller(own, OPERATOR, "operator")

    def authenticate(self, authorization: str) -> Caller:
        scheme, _, secret = authorization.partition(" ")
        if scheme.lower() != "bearer" or not secret.strip():
            raise Unauthenticated("Send your key in the header `Authorization: Bearer KEY`.", code="invalid_api_key")
        offered = digest(secret.strip())
        if key := self._catalog.key_with(offered):
            return self.holder(key)
        if hmac.compare_digest(offered, self._operator_digest):
            return self.operator
        raise Unauthenticated("This key is wrong or revoked. Ask your manager for a new one.", code="invalid_api_key")

    def holder(self, key: Key) -> Caller:
        if key.expires_at and key.expires_at.timestamp() <= self._clock():
            raise Unauthenticated("This key has expired. Ask your manager for a new one.", code="invalid_api_key")
        return Caller(self._catalog.get(Tenant, key.tenant), key.name, key.role, key.expires_at)

    def seal(self, purpose: str, secret: str) -> str:
        """A digest that every gateway agrees on, for as long as the operator's key stays the same."""
        return hmac.new(self._operator_digest.encode(), f"{purpose} {secret}".encode(), "sha256").hexdigest()

    def resume(self, tenant_id: str, key: str) -> Caller | None:
        """The caller on whose behalf a job goes on, as the tenant stands now. None if it is gone."""
        if tenant_id == OPERATOR:
            return replace(self.operator, key=key)
        tenant = self._catalog.with_id(Tenant, tenant_id)
        return Caller(tenant, key, "user") if tenant else None

    def route(self, caller: Caller, name: str, kind: ModelKind | None = None) -> Route:
        catalog = self._catalog
        endpoint = catalog.endpoint_for(caller.owner, name) if caller.owner else catalog.search(Endpoint, name)
        if not endpoint:
            message = f"There is no endpoint `{name[:200]}` that you may call. GET /v1/models lists yours."
            if catalog.find(CustomModel, name, caller.owner):
                message = f"`{name}` is a custom model. Create an endpoint with it as its `model`, and call that."
            raise NotFound(message, code="model_not_found", param="model")
        route = self._route(endpoint)
        if kind not in (None, route.model.kind):
            path = "/v1/embeddings" if kind == "chat" else "/v1/chat/completions"
            raise InvalidRequest(f"`{name}` is of the kind `{route.model.kind}`. Call {path}.", param="model")
        return route

    def embedder(self, endpoint: Endpoint) -> Route | None:
        """The one that its cache uses, which its callers need no right to."""
        name = endpoint.cache and endpoint.cache.embedding_endpoint
        embedder = self._catalog.endpoint_for(endpoint.tenant, name) if name else None
        return self._route(embedder) if embedder else None

    def routes(self, caller: Caller) -> list[Route]:
        owners = (None, caller.owner)
        names = dict.fromkeys(each.name for owner in owners for each in self._catalog.owned(Endpoint, owner))
        found = (self._catalog.endpoint_for(caller.owner, name) for name in names)
        return [self._route(endpoint) for endpoint in found if endpoint]

    def _route(self, endpoint: Endpoint) -> Route:
        cluster = self._catalog.cluster_of(endpoint)
        custom = self._catalog.find(CustomModel, endpoint.model, endpoint.tenant) if endpoint.model else None
        return Route(endpoint, cluster, self._catalog.get(Model, cluster.model), custom)
