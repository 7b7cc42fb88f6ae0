"""The OIDC provider, through Authlib. It is imported only where one is configured."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import httpx2
from authlib.common.errors import AuthlibBaseError
from authlib.integrations.starlette_client import OAuth

from submeter.core.errors import Unauthenticated, Unavailable
from submeter.settings import OidcSettings


class Person(NamedTuple):
    name: str
    """An e-mail address, or `oidc:` and the subject. No key can have either name."""
    groups: set[str]


class Provider:
    """A sign-in's state, nonce and PKCE verifier all derive from `flow`, a cookie, so any gateway can finish it."""

    def __init__(self, settings: OidcSettings, seal: Callable[[str, str], str]) -> None:
        self._settings, self._seal = settings, seal
        # Loading the trusted certificates holds up the whole server, so it is done once.
        self._http = {"timeout": 10, "verify": httpx2.create_ssl_context()}

    async def authorization_url(self, flow: str, redirect_uri: str) -> str:
        derived = {name: self._seal(name, flow) for name in ("state", "nonce", "code_verifier")}
        with _explained():
            return str((await self._client().create_authorization_url(redirect_uri, **derived))["url"])

    async def identify(self, flow: str, redirect_uri: str, code: str) -> Person:
        client, claim = self._client(), self._settings.groups_claim
        with _explained():
            verifier = self._seal("code_verifier", flow)
            token = await client.fetch_access_token(redirect_uri, code=code, code_verifier=verifier)
            claims = token["userinfo"] = await client.parse_id_token(token, self._seal("nonce", flow))
            if not claims:
                raise AuthlibBaseError("missing_id_token")
            if not claims.keys() >= {claim, "email"} and client.server_metadata.get("userinfo_endpoint"):
                claims = await client.userinfo(token=token) | claims
        groups = claims.get(claim)
        return Person(_name(claims), set(map(str, groups if isinstance(groups, list) else filter(None, [groups]))))

    def _client(self) -> Any:
        """A new one each time: sign-ins are rare, and a signing key that the provider withdrew is never trusted."""
        return OAuth().register(
            "provider",
            client_id=self._settings.client_id,
            client_secret=self._settings.client_secret,
            server_metadata_url=f"{self._settings.issuer.rstrip('/')}/.well-known/openid-configuration",
            client_kwargs={"scope": self._settings.scopes, "code_challenge_method": "S256", **self._http},
        )


def _name(claims: dict[str, Any]) -> str:
    email = str(claims.get("email"))
    usable = "@" in email and claims.get("email_verified") not in (False, "false")
    return "".join(filter(str.isprintable, email if usable else f"oidc:{claims['sub']}"))[:300]


@contextlib.contextmanager
def _explained() -> Iterator[None]:
    """The messages are for the log. The browser gets only the code."""
    try:
        yield
    except AuthlibBaseError as error:
        raise Unauthenticated(f"The provider's answer was not accepted: {error}", code="oidc_refused") from None
    except (httpx2.HTTPError, ValueError, RuntimeError) as error:
        message = f"The provider cannot be reached: {type(error).__name__}: {error}"
        raise Unavailable(message, code="oidc_unavailable") from None
