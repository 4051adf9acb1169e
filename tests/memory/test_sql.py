"""Search, retention and the schema in the two SQL stores, and what is particular to each."""

import sqlite3
import stat
from contextlib import closing
from datetime import UTC, datetime, timedelta

import psycopg
import pytest
import trio
from memory.calls import ADA, BOB, agent_with, open_store, small_talk, texts

from pipeflow.memory import CallerMemory, SQLiteStore, Turn
from pipeflow.memory.postgres import PostgresStore
from pipeflow.memory.sql import DELETE_BATCH
from pipeflow.testing import ScriptedLLM, simulate_call

MONTH = timedelta(days=30)


@pytest.fixture(params=["sqlite", "postgres"])
def place(request):
    return request.param, request.getfixturevalue(request.param)


def old(text):
    return Turn("caller", text, datetime.now(UTC) - 2 * MONTH)


@pytest.mark.parametrize(
    ("said", "query"),
    [
        ("I am allergic to nuts", "any allergy?"),
        ("I have two dogs", "dog"),
        ("Meet at the Café", "CAFE"),
        ("У меня есть собака", "собаку"),
        ("我有一只猫", "猫叫什么名字"),
        ("東京に住んでいます", "東京の天気"),
        ("서울에서 살아요", "서울은"),
        ("ฉันชอบกาแฟมาก", "กาแฟ"),
        ("أسكن في القاهرة", "القاهرة"),
    ],
)
async def test_a_word_is_found_in_another_form(store, said, query):
    await store.save(ADA, [Turn("caller", said), *small_talk()])
    assert said in await texts(store, query=query)


async def test_a_rare_word_outweighs_common_ones(store):
    common = [Turn("caller", f"what is my number {n}") for n in range(200)]
    await store.save(ADA, [Turn("caller", "Passport expired"), *common])
    assert "Passport expired" in await texts(store, query="what is my passport number")


async def test_a_match_brings_its_answer(store):
    await store.save(ADA, [Turn("agent", "And your dog's name?")])
    await store.save(BOB, [Turn("caller", "Rex")])
    await store.save(ADA, [Turn("caller", "Biscuit"), *small_talk()])
    assert (await texts(store, query="dog"))[:2] == ["And your dog's name?", "Biscuit"]


async def test_expired_turns_are_hidden_at_once_and_deleted_by_expire(store, place):
    await store.save(ADA, [old("Stale"), Turn("caller", "Fresh")])
    await store.save(BOB, [old(str(n)) for n in range(DELETE_BATCH + 1)])
    async with open_store(*place, retention=MONTH) as strict:
        assert await texts(strict, query="stale") == ["Fresh"]
        assert await texts(store) == ["Stale", "Fresh"]
        await strict.expire()
    assert (await texts(store), await texts(store, BOB)) == (["Fresh"], [])


async def test_any_call_expires_old_turns(store, place):
    await store.save(BOB, [old("Stale")])
    async with open_store(*place, retention=MONTH) as strict:
        await simulate_call(agent_with(CallerMemory(strict), ScriptedLLM(["Hello."])), ["Hi"])
    assert await texts(store, BOB) == []


@pytest.mark.parametrize("retention", [30, timedelta(0)])
def test_a_bad_retention_is_refused(retention):
    with pytest.raises((TypeError, ValueError), match="retention"):
        SQLiteStore(retention=retention)


async def test_another_schema_version_is_refused(store, place):
    await store.save(ADA, small_talk(1))
    kind, where = place
    if kind == "sqlite":
        with closing(sqlite3.connect(where)) as db:
            db.execute("PRAGMA user_version = 2")
    else:
        with psycopg.connect(where) as db:
            db.execute("UPDATE pipeflow_schema SET version = 2")
    with pytest.raises(RuntimeError, match="schema version 2"):
        await texts(open_store(*place))


async def test_the_default_database_is_private(home):
    async with SQLiteStore() as store:
        await store.save(ADA, small_talk(1))
        folder = store.path.parent
        assert folder.is_relative_to(home)
        assert stat.S_IMODE(folder.stat().st_mode) == 0o700
        assert [stat.S_IMODE(file.stat().st_mode) for file in folder.iterdir()] == [0o600] * 3


def test_sqlite_needs_a_file():
    with pytest.raises(ValueError, match="path of a file"):
        SQLiteStore(":memory:")


async def test_a_forgotten_caller_leaves_no_trace_in_sqlites_files(sqlite):
    async with SQLiteStore(sqlite) as store:
        await store.save(BOB, [Turn("caller", "Kept")])
        await store.save(ADA, [Turn("caller", f"biscuit {n}") for n in range(DELETE_BATCH + 1)])
        await store.forget(ADA)
        stored = b"".join(file.read_bytes() for file in store.path.parent.glob("memory.*"))
    assert b"Kept" in stored
    assert b"biscuit" not in stored
    assert ADA.encode() not in stored
    with closing(sqlite3.connect(sqlite)) as db:
        db.execute(
            "INSERT INTO pipeflow_terms (pipeflow_terms, rank) VALUES ('integrity-check', 1)"
        )


async def test_a_locked_sqlite_file_holds_up_neither_the_loop_nor_a_recall(sqlite):
    async with SQLiteStore(sqlite) as store:
        await store.save(ADA, [Turn("caller", "One")])
        async with trio.open_nursery() as nursery:
            with closing(sqlite3.connect(sqlite)) as other:
                other.execute("BEGIN IMMEDIATE")
                nursery.start_soon(store.save, ADA, [Turn("caller", "Two")])
                await trio.sleep(0.05)
                assert await texts(store) == ["One"]
        assert await texts(store) == ["One", "Two"]


async def test_postgres_drops_a_forgotten_callers_terms(postgres):
    async with PostgresStore(postgres) as store:
        await store.save(ADA, small_talk())
        await store.save(BOB, [Turn("caller", "Hi")])
        await store.forget(ADA)
    with psycopg.connect(postgres) as db:
        assert db.execute("SELECT count(*) FROM pipeflow_terms").fetchone() == (1,)


async def test_postgres_replaces_a_connection_that_the_server_closed(postgres):
    async with PostgresStore(f"{postgres} application_name=agent") as store:
        await store.save(ADA, [Turn("caller", "Hi")])
        with psycopg.connect(postgres) as db:
            ours = "FROM pg_stat_activity WHERE application_name = 'agent'"
            assert db.execute(f"SELECT pg_terminate_backend(pid, 5000) {ours}").fetchone()[0]
        assert await texts(store) == ["Hi"]
