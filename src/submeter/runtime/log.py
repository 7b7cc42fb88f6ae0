"""The end of what some processes printed."""

import re
from collections.abc import Mapping

from rich.text import Text

SHOWN_CHARACTERS = 2**14
_KEPT_BYTES = 2**16
_SECRET_NAME = re.compile(r"KEY|TOKEN|SECRET|PASSWORD|CREDENTIAL", re.IGNORECASE)
_SHORTEST_SECRET = 8


class Log:
    def __init__(self, environment: Mapping[str, str]) -> None:
        """What looks like a credential in their `environment` is hidden."""
        named = (value for name, value in environment.items() if _SECRET_NAME.search(name))
        self._secrets = {value for value in named if len(value) >= _SHORTEST_SECRET}
        self._bytes = b""
        self._text: str | None = None

    def hide(self, secret: str) -> None:
        self._secrets.add(secret)

    def write(self, data: bytes) -> None:
        self._bytes, self._text = (self._bytes + data)[-_KEPT_BYTES:], None

    @property
    def text(self) -> str:
        if self._text is None:
            text = Text.from_ansi(self._bytes.decode(errors="replace").replace("\r\n", "\n")).plain
            for secret in self._secrets:
                text = text.replace(secret, "[secret]")
            self._text = text.strip()
        return self._text

    @property
    def tail(self) -> str:
        return self.text[-SHOWN_CHARACTERS:]
