"""`/auth`."""

import hmac
import logging
import re
import secrets
from typing import TYPE_CHECKING, Annotated, Any
from urllib.parse import urlencode

from fastapi import APIRouter, Body, Request, Response
from fastapi.responses import RedirectResponse

from submeter.api.errors import understand
from submeter.api.signin.browsers import Browsers
from submeter.core.errors import InvalidRequest, SubmeterError, Unauthenticated
from submeter.core.fields import Name
from submeter.gateway.sessions import Visit
from submeter.settings import OidcSettings

if TYPE_CHECKING:
    from submeter.api.signin.provider import Provider

CALLBACK = "/auth/oidc/callback"
PATHS = frozenset({"/auth/session", "/auth/methods", "/auth/oidc", CALLBACK})
FLOW_S = 900

log = logging.getLogger(__name__)


def build_router(browsers: Browsers, oidc: OidcSettings | None) -> APIRouter:
    router, sessions, configured = APIRouter(tags=["sign-in"]), browsers.sessions, None
    if oidc:
        from submeter.api.signin import provider as module

        configured = module.Provider(oidc, sessions.access.seal)

    def provider() -> Provider:
        if not configured:
            raise InvalidRequest("This server has no identity provider. Sign in with a key.", code="oidc_off")
        return configured

    def show(visit: Visit) -> dict[str, Any]:
        who = {"tenant": visit.caller.tenant.name, "role": visit.caller.role, "name": visit.caller.key}
        return who | {"csrf_token": browsers.csrf_token(visit.token), "expires_at": int(visit.expires_at)}

    @router.get("/auth/methods")
    async def get_methods() -> dict[str, bool]:
        """How one may sign in, other than with a key."""
        return {"oidc": bool(oidc)}

    @router.get("/auth/session")
    async def get_session(request: Request) -> dict[str, Any]:
        return show(await browsers.visit(request))

    @router.post("/auth/session")
    async def sign_in(key: Annotated[str, Body(embed=True)], request: Request, response: Response) -> dict[str, Any]:
        """Sets a cookie that stands for the key. With it, any method but GET and HEAD needs `X-CSRF-Token`."""
        browsers.check_origin(request)
        await browsers.admit(request, response, visit := await sessions.open_with_key(key))
        return show(visit)

    @router.delete("/auth/session")
    async def sign_out(request: Request, response: Response) -> dict[str, bool]:
        if token := browsers.read(request, "session"):
            browsers.check_csrf(request, token)
            await sessions.close(token)
            browsers.write(request, response, "session", "", 0)
        return {"deleted": bool(token)}

    @router.get("/auth/oidc", status_code=303)
    async def start_oidc(request: Request, tenant: Name | None = None) -> RedirectResponse:
        """Sends the browser to the identity provider. `tenant` chooses among several that a person belongs to."""
        flow = f"{secrets.token_urlsafe(32)}.{tenant or ''}"
        try:
            url = await provider().authorization_url(flow, browsers.origin(request) + CALLBACK)
        except SubmeterError as error:
            return _home(error)
        browsers.write(request, response := RedirectResponse(url, 303), "oidc", flow, FLOW_S)
        return response

    @router.get(CALLBACK, status_code=303)
    async def finish_oidc(request: Request, state: str = "", code: str = "", error: str = "") -> RedirectResponse:
        """Where the provider sends the browser back to. It ends at `/`, or at `/?error=CODE`."""
        flow, origin = browsers.read(request, "oidc"), browsers.origin(request)
        if not (flow and hmac.compare_digest(state.encode(), sessions.access.seal("state", flow).encode())):
            message = f"It took too long, or did not begin in this browser at {origin}."
            return _home(Unauthenticated(message, code="oidc_state_invalid"))
        try:
            if error or not code:
                reason = error if re.fullmatch("[a-z_]{1,50}", error) else "no reason given"
                raise Unauthenticated(f"The identity provider refused ({reason}).", code="oidc_denied")
            person = await provider().identify(flow, origin + CALLBACK, code)
            visit = await sessions.open_for_person(*person, flow.partition(".")[2] or None)
            await browsers.admit(request, response := RedirectResponse("/", 303), visit)
        except SubmeterError as refusal:
            response = _home(refusal)
        browsers.write(request, response, "oidc", "", 0)
        return response

    return router


def _home(error: SubmeterError) -> RedirectResponse:
    """Anyone can write such a link, so it holds only a code, and the console has the words."""
    log.warning("An OIDC sign-in failed: %s", error.message)
    return RedirectResponse(f"/?{urlencode({'error': understand(error).code or error.type})}", 303)
