"""The kinds of value in records, and how a fault in one is explained."""

from decimal import Decimal
from typing import Annotated, Any, Literal
from urllib.parse import urlsplit
from zoneinfo import ZoneInfo

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, PlainSerializer, ValidationError

from submeter.core.errors import InvalidRequest

MONTH = r"^[0-9]{4}-(0[1-9]|1[0-2])$"
_FAULTS = {
    "extra_forbidden": "unknown field",
    **dict.fromkeys(("dict_type", "model_type", "model_attributes_type"), "not a mapping; write {name: value}"),
    **dict.fromkeys(("date_from_datetime_parsing", "date_from_datetime_inexact"), "write a day like 2030-01-31"),
    **dict.fromkeys(("datetime_from_date_parsing", "timezone_aware"), "write a time and zone like 2030-01-31T00:00Z"),
}
"""By Pydantic's names for them, where its own words give no example."""


def _known_zone(name: str) -> str:
    try:
        return ZoneInfo(name).key
    except (LookupError, ValueError, OSError):
        raise ValueError("not a time zone; write one like Europe/Paris") from None


def _base_url(url: str) -> str:
    parts = urlsplit(url)
    if parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0 or parts.query or parts.fragment:
        raise ValueError("not a base URL; write one like http://127.0.0.1:8001/v1")
    if parts.username or parts.password:
        raise ValueError("must not hold a password; name a variable in `api_key_env`")
    return url.rstrip("/")


def plain(amount: Decimal) -> str:
    """With no exponent and no trailing zeros."""
    digits = f"{amount:f}"
    return digits.rstrip("0").removesuffix(".") if "." in digits else digits


def _whole(value: object) -> object:
    if isinstance(value, bool) or (isinstance(value, str) and "." in value):  # 20.000 is twenty thousand to some.
        raise ValueError("not a whole number; write digits alone")
    return value


WHOLE = BeforeValidator(_whole)
"""It goes after the bounds. Those that follow a validator are not given their JSON Schema names."""
Whole = Annotated[int, WHOLE]
Name = Annotated[str, Field(pattern=r"^[A-Za-z0-9][A-Za-z0-9._-]*$", max_length=100)]
ModelName = Annotated[str, Field(pattern=r"^[A-Za-z0-9][A-Za-z0-9._:@/-]*$", max_length=200)]
Text = Annotated[str, Field(pattern=r"^[^\x00-\x1f\x7f]+$", max_length=1000)]
Positive = Annotated[int, Field(ge=1, le=2**31), WHOLE]
Role = Literal["user", "manager"]
ModelKind = Literal["chat", "embedding"]
Zone = Annotated[Text, AfterValidator(_known_zone)]
BaseUrl = Annotated[Text, AfterValidator(_base_url)]
Amount = Annotated[Decimal, Field(ge=0, max_digits=20, decimal_places=10), PlainSerializer(plain, when_used="json")]
"""Written as a string, so that it stays exact."""


class Part(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)


def validate[Valid: BaseModel](kind: type[Valid], fields: object, where: str = "") -> Valid:
    try:
        return kind.model_validate(fields)
    except ValidationError as error:
        raise explain(list(error.errors()), where) from None


def explain(problems: list[Any], where: str = "") -> InvalidRequest:
    """Pydantic's findings as one error."""
    problems = problems[:10]
    fields = [".".join(map(str, problem["loc"])) for problem in problems]
    texts = list(map(_in_words, problems))
    lines = [
        (f"`{field}`: " if field else "") + text.removeprefix("Value error, ")
        for field, text in zip(fields, texts, strict=True)
    ]
    return InvalidRequest(f"{where}{'; '.join(lines)}.", param=fields[0] or None)


def _in_words(problem: dict[str, Any]) -> str:
    pattern = problem["ctx"]["pattern"] if problem["type"] == "string_pattern_mismatch" else ""
    if pattern == MONTH:
        return "write a month like 2030-01"
    if "A-Z" in pattern:
        signs = pattern.rpartition("0-9")[2].removesuffix("]*$")
        return f"must start with a letter or digit, and hold only those and {signs}"
    return _FAULTS.get(problem["type"], str(problem["msg"]))
