"""Where state lives and which keys are in force. This is the only reader of the environment."""

import importlib.util
import os
import re
import secrets
import sys
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self
from urllib.parse import urlsplit

import platformdirs

from submeter.core.errors import InvalidRequest, Unavailable
from submeter.core.hub import clamp_hub_timeouts

_LOOPBACK = ("localhost", "127.0.0.1", "::1")


@dataclass(frozen=True)
class OidcSettings:
    issuer: str
    client_id: str
    client_secret: str | None = field(repr=False)
    scopes: str
    groups_claim: str
    operator_groups: frozenset[str]


@dataclass(frozen=True)
class Settings:
    data_dir: Path
    cache_dir: Path
    environment: Mapping[str, str]

    @classmethod
    def read(cls, data_dir: Path | None = None, **options: object) -> Self:
        """An option that is given stands for the variable of its name: `files_url` for `SUBMETER_FILES_URL`."""
        given = {f"SUBMETER_{name.upper()}": str(value) for name, value in options.items() if value is not None}
        environment = dict(os.environ) | given
        data = data_dir or environment.get("SUBMETER_DATA_DIR") or platformdirs.user_data_dir("submeter")
        cache = environment.get("SUBMETER_CACHE_DIR") or platformdirs.user_cache_dir("submeter")
        return cls(Path(data).expanduser().absolute(), Path(cache).expanduser().absolute(), environment)

    @property
    def key_file(self) -> Path:
        return self.data_dir / "admin.key"

    @property
    def url_file(self) -> Path:
        """A running server leaves its address here for the CLI."""
        return self.data_dir / "url"

    @property
    def database_url(self) -> str:
        return self.environment.get("SUBMETER_DATABASE_URL") or f"sqlite:///{self.data_dir / 'submeter.db'}"

    @property
    def files_url(self) -> str:
        return self.environment.get("SUBMETER_FILES_URL") or str(self.data_dir / "files")

    @property
    def training_url(self) -> str | None:
        """A bucket in which each tenant has a prefix of its own name."""
        return self.environment.get("SUBMETER_TRAINING_URL") or None

    @property
    def ray_address(self) -> str | None:
        address = self.environment.get("SUBMETER_RAY_ADDRESS") or None
        if address and sys.version_info >= (3, 15) and not importlib.util.find_spec("ray"):
            raise Unavailable(
                "--ray-address requires Ray, which has no build for Python 3.15. "
                "Install Submeter with the `cluster` extra on Python 3.14."
            )
        return address

    @property
    def workers(self) -> int:
        """How many gateway processes share the port."""
        return max(self._whole("SUBMETER_WORKERS", 1), 1)

    @property
    def worker(self) -> int:
        """Which of them this is. Number 0 starts the others."""
        return self._whole("SUBMETER_WORKER", 0)

    @property
    def response_cache_bytes(self) -> int:
        return self._whole("SUBMETER_RESPONSE_CACHE_MB", 1024) * 2**20

    @property
    def public_url(self) -> str | None:
        """Where browsers reach the server, as they write it in `Origin`."""
        url = self.environment.get("SUBMETER_PUBLIC_URL", "").strip().rstrip("/").lower()
        if url and not re.fullmatch(r"https?://[^/?#@\s]+", url):
            raise InvalidRequest("SUBMETER_PUBLIC_URL must have no path. Write one like https://models.example.com.")
        return url.removesuffix(":443" if url.startswith("https") else ":80") or None

    @property
    def session_s(self) -> int:
        if not 1 <= (hours := self._whole("SUBMETER_SESSION_HOURS", 12)) <= 720:
            raise InvalidRequest("SUBMETER_SESSION_HOURS must be from 1 to 720.")
        return hours * 3600

    @property
    def oidc(self) -> OidcSettings | None:
        def given(name: str) -> str:
            return self.environment.get(f"SUBMETER_OIDC_{name}", "").strip()

        issuer, client_id = given("ISSUER"), given("CLIENT_ID")
        if not (issuer or client_id):
            return None
        if not (issuer and client_id):
            raise InvalidRequest("OIDC needs both SUBMETER_OIDC_ISSUER and SUBMETER_OIDC_CLIENT_ID. Set the other.")
        parts = urlsplit(issuer)
        if parts.scheme != "https" and not (parts.scheme == "http" and parts.hostname in _LOOPBACK):
            raise InvalidRequest("SUBMETER_OIDC_ISSUER must start with https://, unless it is on this machine.")
        scopes = dict.fromkeys(["openid", *(given("SCOPES") or "email profile").replace(",", " ").split()])
        operators = frozenset(filter(None, map(str.strip, given("OPERATOR_GROUPS").split(","))))
        claim = given("GROUPS_CLAIM") or "groups"
        return OidcSettings(issuer, client_id, given("CLIENT_SECRET") or None, " ".join(scopes), claim, operators)

    @property
    def json_logs(self) -> bool:
        """By default, unless a person is watching."""
        chosen = self.environment.get("SUBMETER_LOG_FORMAT", "").lower() or ("text" if sys.stderr.isatty() else "json")
        if chosen not in ("json", "text"):
            raise InvalidRequest("SUBMETER_LOG_FORMAT must be json or text.")
        return chosen == "json"

    @property
    def log_requests(self) -> bool:
        return bool(self._whole("SUBMETER_LOG_REQUESTS", int(self.json_logs)))

    @property
    def chosen_secrets(self) -> list[str]:
        """Those that have no form by which the log could know them."""
        names = ("SUBMETER_ADMIN_KEY", "SUBMETER_OIDC_CLIENT_SECRET")
        return [secret for name in names if (secret := self.environment.get(name, "").strip())]

    @property
    def traces(self) -> bool:
        """Whether OpenTelemetry's own variables ask for them. Its SDK reads the rest of those itself."""
        given = self.environment.get
        off = given("OTEL_SDK_DISABLED", "").lower() == "true" or given("OTEL_TRACES_EXPORTER") == "none"
        return bool(given("OTEL_EXPORTER_OTLP_ENDPOINT") or given("OTEL_EXPORTER_OTLP_TRACES_ENDPOINT")) and not off

    @property
    def public_environment(self) -> dict[str, str]:
        """What workers and remote models may be given."""
        public = {name: value for name, value in self.environment.items() if not name.startswith(("SUBMETER_", "PG"))}
        return public | clamp_hub_timeouts(public)

    def operator_key(self) -> str:
        """For the server, which makes one if there is none."""
        if not (key := self.environment.get("SUBMETER_ADMIN_KEY", "").strip()):
            if not (self.key_file.exists() and self.key_file.read_text().strip()):
                self.key_file.touch(0o600)
                self.key_file.write_text(f"sk-{secrets.token_hex(24)}\n")
            key = self.key_file.read_text().strip()
        if len(key) < 16:
            raise InvalidRequest(
                "The operator's key could be guessed. Give SUBMETER_ADMIN_KEY or admin.key at least 16 random "
                "characters, such as the output of `openssl rand -hex 24`."
            )
        return key

    def connection(self, url: str | None, key: str | None) -> tuple[str, str]:
        """For the CLI. The key in the data folder is sent only to that folder's own server."""
        local = self.url_file.read_text().strip() if self.url_file.exists() else None
        url = (url or self.environment.get("SUBMETER_URL") or local or "").rstrip("/").removesuffix("/v1")
        if not url:
            raise Unavailable(f"No server is running on {self.data_dir}. Start one, or give --data-dir or --url.")
        key = key or self.environment.get("SUBMETER_KEY") or self.environment.get("SUBMETER_ADMIN_KEY")
        if not key and url.replace("//localhost", "//127.0.0.1") == local and self.key_file.exists():
            key = self.key_file.read_text()
        if not key:
            raise InvalidRequest(f"Give a key for {url} in SUBMETER_KEY.")
        return url, key.strip()

    def _whole(self, name: str, default: int) -> int:
        if not (text := self.environment.get(name, str(default))).isdecimal():
            raise InvalidRequest(f"{name} must be a whole number.")
        return int(text)
