import itertools
import threading

import psycopg
import pytest
from memory.calls import open_store
from memory.local_postgres import MISSING, PG_CTL, local_postgres
from memory.standin import KEY, GeniffyStandIn

databases = itertools.count()


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    """No test may touch the real default database."""
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path / "data"))
    return tmp_path


@pytest.fixture(scope="session")
def postgres_server():
    if not PG_CTL:
        pytest.skip(MISSING)
    with local_postgres() as conninfo:
        yield conninfo


@pytest.fixture
def postgres(postgres_server):
    name = f"memory_{next(databases)}"
    with psycopg.connect(postgres_server, autocommit=True) as db:
        db.execute(f"CREATE DATABASE {name}")
    return f"{postgres_server} dbname={name}"


@pytest.fixture
def sqlite(tmp_path):
    return str(tmp_path / "memory.sqlite3")


@pytest.fixture
def stand_in(monkeypatch):
    with GeniffyStandIn() as server:
        monkeypatch.setenv("GENIFFY_API_KEY", KEY)
        monkeypatch.setenv("GENIFFY_BASE_URL", server.url)
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


@pytest.fixture
def geniffy(stand_in):
    return stand_in.url


@pytest.fixture(params=["sqlite", "postgres", "geniffy"])
def place(request):
    """The arguments of `open_store`, for an empty store."""
    return request.param, request.getfixturevalue(request.param)


@pytest.fixture
async def store(place):
    async with open_store(*place) as store:
        yield store
