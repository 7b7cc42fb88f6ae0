from alembic import command
from alembic.script import ScriptDirectory
from sqlalchemy import JSON, insert, select

from submeter.store.backup.tables import migrations, reflect, transaction

SAMPLES = {str: "x", int: 7, float: 0.5, bool: True, bytes: b'{"role": "user", "content": "x"}'}
REWRITTEN = {"messages": ("id", "body"), "conversations": ("bytes",)}
"""What a migration changes on purpose. Each has a test of its own."""


def sample(table):
    return {each.name: [] if isinstance(each.type, JSON) else SAMPLES[each.type.python_type] for each in table.c}


def test_a_row_in_every_table_of_every_version_survives_the_upgrade(database_url):
    stored = {}
    with transaction(database_url, writing=True) as connection:
        config = migrations(connection, "0001", "")
        for script in reversed(list(ScriptDirectory.from_config(config).walk_revisions())):
            command.upgrade(config, script.revision)
            for name, table in reflect(connection).items():
                if not connection.execute(select(table)).first():
                    connection.execute(insert(table).values(stored.setdefault(name, sample(table))))
    assert {"records", "ledger", "replies", "messages", "answers", "holdings", "tuning_events"} <= stored.keys()

    with transaction(database_url, writing=False) as connection:
        for name, row in stored.items():
            kept = {column: value for column, value in row.items() if column not in REWRITTEN.get(name, ())}
            (found,) = connection.execute(select(reflect(connection)[name])).mappings()
            assert {column: found[column] for column in kept} == kept
