"""Which gateway has a batch or a conversation in hand."""

from sqlalchemy import ColumnElement, Connection, Select, delete, exists, insert, select

from submeter.store.schema import claims, gateways


def claimed(gateway: str | None = None) -> Select[str]:
    """By that gateway, or else by any that is alive."""
    return select(claims.c.name).where(claims.c.gateway.in_([gateway] if gateway else select(gateways.c.id)))


def take(connection: Connection, name: str, gateway: str) -> bool:
    """False if another has it. Hold the lock of that name."""
    if connection.scalar(claimed().where(claims.c.name == name, claims.c.gateway != gateway)):
        return False
    revoke(connection, name)
    connection.execute(insert(claims), {"name": name, "gateway": gateway})
    return True


def holds(connection: Connection, name: str, gateway: str) -> bool:
    return bool(connection.scalar(select(exists().where(_own(name, gateway)))))


def release(connection: Connection, name: str, gateway: str) -> None:
    connection.execute(delete(claims).where(_own(name, gateway)))


def revoke(connection: Connection, name: str) -> None:
    connection.execute(delete(claims).where(claims.c.name == name))


def _own(name: str, gateway: str) -> ColumnElement[bool]:
    return (claims.c.name == name) & (claims.c.gateway == gateway)
