"""Cookies, and the checks that keep another site from using them."""

import hmac
from typing import Literal

from starlette.requests import Request
from starlette.responses import Response

from submeter.core.errors import Forbidden, Unauthenticated
from submeter.gateway.sessions import Sessions, Visit

type Cookie = Literal["session", "oidc"]


class Browsers:
    def __init__(self, sessions: Sessions, public_url: str | None) -> None:
        self.sessions, self._public_url = sessions, public_url
        self._secure = (public_url or "").startswith("https:")
        self._prefix = "__Host-submeter_" if self._secure else "submeter_"
        """No neighbouring host can plant a `__Host-` cookie."""

    def origin(self, request: Request) -> str:
        return self._public_url or str(request.base_url).rstrip("/")

    def read(self, request: Request, cookie: Cookie) -> str | None:
        return request.cookies.get(self._prefix + cookie) or None

    def write(self, request: Request, response: Response, cookie: Cookie, value: str, lifetime_s: float) -> None:
        secure = self._secure or request.headers.get("origin", "").startswith("https:")
        # The provider sends the browser back from another site, and a strict cookie would stay behind.
        same_site: Literal["lax", "strict"] = "lax" if cookie == "oidc" else "strict"
        response.set_cookie(
            self._prefix + cookie, value, int(lifetime_s), secure=secure, httponly=True, samesite=same_site
        )

    async def admit(self, request: Request, response: Response, visit: Visit) -> None:
        """The session that the new one replaces ends, since its browser can no longer sign out of it."""
        if earlier := self.read(request, "session"):
            await self.sessions.close(earlier)
        self.write(request, response, "session", visit.token, visit.expires_at - self.sessions.clock())

    def csrf_token(self, token: str) -> str:
        return self.sessions.access.seal("csrf", token)

    async def visit(self, request: Request) -> Visit:
        if not (token := self.read(request, "session")):
            raise Unauthenticated("You are not signed in. Sign in first.", code="not_signed_in")
        visit = await self.sessions.resume(token)
        if request.method not in ("GET", "HEAD"):
            self.check_csrf(request, token)
        return visit

    def check_csrf(self, request: Request, token: str) -> None:
        if not hmac.compare_digest(request.headers.get("x-csrf-token", "").encode(), self.csrf_token(token).encode()):
            message = "Reload the page. With the cookie, send the `csrf_token` of /auth/session as `X-CSRF-Token`."
            raise Forbidden(message, code="csrf_token_invalid")

    def check_origin(self, request: Request) -> None:
        """For signing in, when there is no token yet. Every browser sends one of these headers with a POST."""
        site, origin = request.headers.get("sec-fetch-site"), request.headers.get("origin")
        own = origin in (None, self._public_url) or (origin or "").partition("://")[2] == request.headers.get("host")
        if not (site == "same-origin" if site else own):
            raise Forbidden("Another site cannot sign you in. Use this server's own page.", code="cross_origin")
