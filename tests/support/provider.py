"""An OIDC provider on loopback, which signs in whoever it is told to."""

import base64
import contextlib
import hashlib
import secrets
import socket
import time

from aiohttp import web
from joserfc import jwt
from joserfc.jwk import ECKey
from yarl import URL

CLIENT, SECRET = "submeter", "client-secret"


class Provider:
    """`claims` go into the next ID token, over the right ones. `signer` signs it, and `key` is published."""

    def __init__(self):
        self.claims, self.userinfo, self.codes = {}, {}, {}
        self.key = self.signer = self.new_key("first")
        self.down = False

    @staticmethod
    def new_key(name):
        return ECKey.generate_key("P-256", {"kid": name})

    @contextlib.asynccontextmanager
    async def running(self):
        app = web.Application()
        app.router.add_get("/.well-known/openid-configuration", self._describe)
        app.router.add_get("/authorize", self._authorize)
        app.router.add_post("/token", self._token)
        app.router.add_get("/keys", self._keys)
        app.router.add_get("/userinfo", self._userinfo)
        await (runner := web.AppRunner(app)).setup()
        await web.SockSite(runner, listener := socket.create_server(("127.0.0.1", 0))).start()
        self.url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        self.settings = {
            "SUBMETER_OIDC_ISSUER": self.url,
            "SUBMETER_OIDC_CLIENT_ID": CLIENT,
            "SUBMETER_OIDC_CLIENT_SECRET": SECRET,
        }
        try:
            yield self
        finally:
            await runner.cleanup()

    async def _describe(self, _):
        routes = {"authorization_endpoint": "authorize", "token_endpoint": "token", "userinfo_endpoint": "userinfo"}
        described = {name: f"{self.url}/{path}" for name, path in (routes | {"jwks_uri": "keys"}).items()}
        described |= {"issuer": self.url, "id_token_signing_alg_values_supported": ["ES256"]}
        return web.json_response(described, status=503 if self.down else 200)

    async def _authorize(self, request):
        asked = request.query
        assert (asked["client_id"], asked["response_type"], asked["code_challenge_method"]) == (CLIENT, "code", "S256")
        self.codes[code := secrets.token_hex(8)] = asked
        raise web.HTTPFound(URL(asked["redirect_uri"]).with_query(code=code, state=asked["state"]))

    async def _token(self, request):
        form = await request.post()
        asked = self.codes.pop(form["code"], {})
        challenge = base64.urlsafe_b64encode(hashlib.sha256(form["code_verifier"].encode()).digest()).rstrip(b"=")
        client = base64.b64decode(request.headers["Authorization"].split()[1]).decode()
        offered = (challenge.decode(), form["redirect_uri"], client)
        if offered != (asked.get("code_challenge"), asked.get("redirect_uri"), f"{CLIENT}:{SECRET}"):
            return web.json_response({"error": "invalid_grant"}, status=400)
        now = int(time.time())
        claims = {"iss": self.url, "aud": CLIENT, "sub": "u1", "iat": now, "exp": now + 60, "nonce": asked["nonce"]}
        token = jwt.encode({"alg": "ES256", "kid": self.signer.kid}, claims | self.claims, self.signer)
        return web.json_response({"access_token": "access", "token_type": "Bearer", "id_token": token})

    async def _keys(self, _):
        return web.json_response({"keys": [self.key.as_dict(private=False)]})

    async def _userinfo(self, request):
        assert request.headers["Authorization"] == "Bearer access"
        return web.json_response({"sub": "u1"} | self.userinfo)
