import contextlib

import pytest

from submeter.store.database import Database
from tests.support.services import postgres  # noqa: F401


@pytest.fixture(params=["sqlite", "postgresql"])
def database_url(request, tmp_path):
    return f"sqlite:///{tmp_path}/db" if request.param == "sqlite" else request.getfixturevalue("postgres").fresh()


@pytest.fixture
def database(database_url):
    with contextlib.closing(Database(database_url)) as opened:
        yield opened
