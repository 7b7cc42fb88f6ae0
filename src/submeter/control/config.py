"""Applies a config file: it creates what is missing, and sets the fields that changed in the file since last time."""

from collections.abc import Iterator
from typing import Any

from submeter.control.draft import Draft
from submeter.core.errors import InvalidRequest
from submeter.core.fields import validate
from submeter.core.records import CONFIGURED, Cluster, Record, Shape, Tenant
from submeter.core.specs import DEFAULT_SHAPE

type Fields = dict[str, Any]


def apply_config(draft: Draft, config: Fields, *, prune: bool = False) -> list[Fields]:
    """Returns what changed. `prune` also deletes what the file does not name."""
    sections = {f"{kind.noun}s": kind for kind in CONFIGURED}
    if unknown := config.keys() - sections.keys():
        raise InvalidRequest(f"The config has the unknown section `{min(unknown)}`. Use {', '.join(sections)}.")
    if prune and not any(config.values()):
        raise InvalidRequest("The config is empty, so `prune` would delete everything. Check the file.")
    named: set[str] = set()
    for section, kind in sections.items():
        for given in _entries(kind, config.get(section) or []):
            fields = draft.placed(kind, given, in_file=True)
            if (record := draft.catalog.find(kind, fields["name"], fields.get("tenant"))) is None:
                record = draft.create(kind, fields, applied=fields)
            elif record.id in named:
                raise InvalidRequest(f"The config names the {kind.noun} `{record.name}` twice. Remove one.")
            else:
                draft.update(record, _edits(kind, record.applied or {}, fields), applied=fields)
            named.add(record.id)
    for kind in reversed(CONFIGURED) if prune else ():
        for record in draft.catalog.all(kind):
            if record.id not in named and not _stays(record, draft, named):
                draft.delete(record)
    described = (change.describe() for change in draft.changes)
    return [change for change in described if change["fields"] or change["action"] != "update"]


def _stays(record: Record, draft: Draft, named: set[str]) -> bool:
    """What a tenant made for itself was never the file's, and goes only with the tenant. Nor was a job's cluster."""
    if record.owner and record.applied is None:
        return draft.catalog.get(Tenant, record.owner).id in named
    if isinstance(record, Cluster):
        return record.temporary
    return isinstance(record, Shape) and record.name == DEFAULT_SHAPE


def _entries(kind: type[Record], section: object) -> Iterator[Fields]:
    if not isinstance(section, list):
        raise InvalidRequest(f"`{kind.noun}s` must be a list. Start each entry with `- name: ...`.")
    for number, entry in enumerate(section, start=1):
        spec = validate(kind.spec, entry, f"In entry {number} of `{kind.noun}s`, ")
        yield spec.model_dump(mode="json", exclude_unset=True)


def _edits(kind: type[Record], last: Fields, fields: Fields) -> Fields:
    """A field that left the file goes back to its default."""
    defaults = {name: kind.spec.model_fields[name].get_default() for name in last.keys() - fields.keys()}
    return defaults | {name: value for name, value in fields.items() if name not in last or last[name] != value}
