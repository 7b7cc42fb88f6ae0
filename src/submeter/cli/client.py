"""The CLI's side of HTTP. It uses the standard library, which starts faster than any client package."""

import json
import re
import secrets
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any
from urllib.parse import quote, urlencode

import typer

from submeter.core.errors import SubmeterError
from submeter.core.jobs import MAX_FILE_BYTES
from submeter.settings import Settings

if TYPE_CHECKING:
    from http.client import HTTPResponse

DataDir = Annotated[Path | None, typer.Option(help="The server's data folder. Also SUBMETER_DATA_DIR.")]
DatabaseUrl = Annotated[
    str | None, typer.Option(help="postgresql://... in place of SQLite. Also SUBMETER_DATABASE_URL.")
]
FilesUrl = Annotated[str | None, typer.Option(help="s3://BUCKET/PREFIX or a folder. Also SUBMETER_FILES_URL.")]


@dataclass(frozen=True)
class Options:
    data_dir: Path | None
    url: str | None
    key: str | None

    @staticmethod
    def remember(
        context: typer.Context,
        data_dir: DataDir = None,
        url: Annotated[str | None, typer.Option(help="A server on another machine. Also SUBMETER_URL.")] = None,
        key: Annotated[str | None, typer.Option(help="By default the operator's. Also SUBMETER_KEY.")] = None,
    ) -> None:
        context.obj = Options(data_dir, url, key)


class Client:
    def __init__(self, context: typer.Context) -> None:
        options: Options = context.obj
        self._url, self._key = Settings.read(options.data_dir).connection(options.url, options.key)
        if not self._url.lower().startswith(("http://", "https://")):
            raise SubmeterError(f"Begin the server's address with http:// or https://, as in http://{self._url}.")

    def call(self, method: str, *path: str, body: object = None, **query: object) -> Any:
        with self.open(method, *path, body=body, **query) as response:
            return self._read(response)

    def open(self, method: str, *path: str, body: object = None, **query: object) -> HTTPResponse:
        given = urlencode({name: value for name, value in query.items() if value is not None})
        route = "/".join(quote(part, safe="") for part in path) + f"?{given}" * bool(given)
        data = None if body is None else json.dumps(body, default=str).encode()
        return self._send(method, route, data, {"Content-Type": "application/json"})

    def upload(self, route: str, fields: dict[str, str], files: dict[str, Path], filename: str | None = None) -> Any:
        if (size := sum(path.stat().st_size for path in files.values())) > MAX_FILE_BYTES:
            raise SubmeterError(f"This is {size / 2**20:,.0f} MB, and an upload may have {MAX_FILE_BYTES >> 20} MB.")
        boundary = secrets.token_hex(16)
        opening = f"--{boundary}\r\nContent-Disposition: form-data; name="
        parts: list[str | Path] = [f'{opening}"{name}"\r\n\r\n{value}\r\n' for name, value in fields.items()]
        for name, path in files.items():
            called = re.sub(r'["\\\r\n]', "_", filename or path.name)
            parts += [f'{opening}"{name}"; filename="{called}"\r\n\r\n', path, "\r\n"]

        def data() -> Iterator[bytes]:
            for part in (*parts, f"--{boundary}--\r\n"):
                if isinstance(part, str):
                    yield part.encode(errors="replace")
                    continue
                with part.open("rb") as file:
                    yield from iter(lambda: file.read(2**20), b"")

        with self._send(
            "POST", route, data(), {"Content-Type": f"multipart/form-data; boundary={boundary}"}
        ) as response:
            return self._read(response)

    def _read(self, response: HTTPResponse) -> Any:
        from http.client import HTTPException

        try:
            return json.load(response)
        except HTTPException, ValueError:
            raise SubmeterError(f"{self._url} sent no whole JSON answer. Is it a Submeter server?") from None

    def _send(self, method: str, route: str, data: Any, headers: dict[str, str]) -> HTTPResponse:
        from http.client import HTTPException
        from urllib import error, request

        try:
            call = request.Request(f"{self._url}/{route}", data, headers, method=method)
            call.add_unredirected_header("Authorization", f"Bearer {self._key}")
            response: HTTPResponse = request.build_opener(request.ProxyHandler({})).open(call)
        except error.HTTPError as refusal:
            if refusal.headers.get_content_type() == "application/json" and "error" in (answer := json.load(refusal)):
                raise SubmeterError(answer["error"]["message"]) from None
            raise SubmeterError(f"{self._url} answered {refusal.code}. Is it a Submeter server?") from None
        except (OSError, HTTPException, ValueError) as cause:
            reason = getattr(cause, "reason", cause)
            if getattr(reason, "filename", None):  # An upload's file is opened only as it is sent.
                raise reason from None
            raise SubmeterError(f"Cannot reach {self._url}: {reason}. Check the address and the server.") from None
        return response
