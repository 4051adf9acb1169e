import itertools
import os
import shutil
import subprocess
import tempfile
import threading
from pathlib import Path

import psycopg
import pytest
from memory.calls import open_store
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
    """A server of our own, reached only through a socket in a temporary folder."""
    found = sorted(Path("/usr/lib/postgresql").glob("*/bin/pg_ctl"))
    if not found:
        pytest.skip("PostgreSQL's server is not installed: apt install postgresql")
    user = "postgres" if os.geteuid() == 0 else None  # it refuses to run as root
    with tempfile.TemporaryDirectory() as folder:
        if user:
            shutil.chown(folder, user)

        def pg_ctl(*arguments):
            command = [found[-1], "--silent", "-D", f"{folder}/data", *arguments]
            subprocess.run(command, user=user, cwd=folder, check=True)

        pg_ctl("init", "-o", "-U postgres -A trust -E UTF8 --no-locale --no-sync")
        pg_ctl("start", "-l", "log", "-o", f"-k {folder} -c listen_addresses='' -c fsync=off")
        yield f"host={folder} user=postgres"
        pg_ctl("stop", "-m", "immediate")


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
