"""Search, retention and the schema in the two SQL stores, and what is particular to each."""

import socket
import sqlite3
import stat
import struct
import threading
from contextlib import closing, suppress
from datetime import UTC, datetime, timedelta

import psycopg
import pytest
import trio
from memory.calls import ADA, BOB, agent_with, open_store, small_talk, texts

from pipeflow.memory import CallerMemory, SQLiteStore, Turn
from pipeflow.memory import postgres as postgres_module
from pipeflow.memory import sqlite as sqlite_module
from pipeflow.memory.postgres import PostgresStore
from pipeflow.memory.sql import BATCH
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
    await store.save(BOB, [old(str(n)) for n in range(BATCH + 1)])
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
        await store.save(ADA, [Turn("caller", f"biscuit {n}") for n in range(BATCH + 1)])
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


def run_sql(place, sql):
    kind, where = place
    with closing((sqlite3 if kind == "sqlite" else psycopg).connect(where)) as db:
        cursor = db.execute(sql)
        rows = cursor.fetchall() if cursor.description else None
        db.commit()
        return rows


async def test_a_save_that_is_retried_is_stored_once(store, place):
    turns = [Turn("caller", "Yes"), Turn("caller", "Yes", datetime.now(UTC) + timedelta(seconds=1))]
    await store.save(ADA, turns[:1])
    await store.save(ADA, turns)
    await store.save(BOB, turns[:1])
    assert run_sql(place, "SELECT count(*) FROM pipeflow_turns") == [(3,)]


async def test_forgetting_holds_against_another_processes_late_save_and_call(store, place):
    late, began = Turn("caller", "Late"), datetime.now(UTC)
    await store.forget(ADA)
    async with open_store(*place) as other:
        await other.save(ADA, [late, Turn("caller", "Same call", call_began=began)])
        await other.save(ADA, [Turn("caller", "Next call")])
        await other.save(BOB, [late])
    assert (await texts(store), await texts(store, BOB)) == (["Next call"], ["Late"])


async def test_forgetting_waits_for_a_save_that_has_yet_to_commit(postgres):
    class Slow(PostgresStore):
        def _insert(self, *args):
            super()._insert(*args)
            inserted.set()
            may_commit.wait(10)

    inserted, may_commit = threading.Event(), threading.Event()
    waiting = "SELECT 1 FROM pg_locks WHERE NOT granted"
    async with Slow(postgres) as slow, PostgresStore(postgres) as store:
        async with trio.open_nursery() as nursery:
            nursery.start_soon(slow.save, ADA, [Turn("caller", "Private")])
            await trio.to_thread.run_sync(inserted.wait, 10)
            nursery.start_soon(store.forget, ADA)
            with trio.fail_after(10):
                while not run_sql(("postgres", postgres), waiting):
                    await trio.sleep(0.01)
            may_commit.set()
        assert await texts(store) == []


async def test_a_database_from_before_the_notes_of_forgetting_opens_whole(store, place):
    await store.save(ADA, [Turn("caller", "Oslo")])
    run_sql(place, "DROP TABLE pipeflow_forgotten")
    async with open_store(*place) as reopened:
        await reopened.forget(BOB)
        await reopened.save(ADA, [Turn("caller", "Bergen")])
        assert await texts(reopened) == ["Oslo", "Bergen"]


async def test_a_long_call_sees_what_other_calls_add_and_what_is_deleted(store):
    async def recalled():
        await store.save(ADA, small_talk(3, call="long"))
        return await texts(store, except_call="long")

    assert await recalled() == await recalled() == []
    await store.save(ADA, [Turn("caller", str(n), call="other") for n in range(25)])
    assert await recalled() == await recalled() == [str(n) for n in range(5, 25)]
    await store.forget(ADA)
    await store.save(ADA, [Turn("caller", str(n), call="new") for n in range(60)])
    assert await recalled() == [str(n) for n in range(40, 60)]


async def test_a_turn_is_no_more_work_for_sqlite_in_a_call_ten_times_as_long(sqlite):
    class Counting(SQLiteStore):
        def _connect(self):
            db = super()._connect()
            db.set_progress_handler(lambda: steps.append(1), 1)
            return db

    async def work_of_a_turn(caller, length):
        await store.save(caller, [*small_talk(call="old"), *small_talk(length, call="now")])
        await store.recall(caller, "", except_call="now")
        steps.clear()
        await store.save(caller, [Turn("caller", "", call="now")])
        await store.recall(caller, "", except_call="now")
        return len(steps)

    steps = []
    async with Counting(sqlite) as store:
        assert 1.5 * await work_of_a_turn(ADA, 100) > await work_of_a_turn(BOB, 1000)


def in_files(store):
    return b"".join(file.read_bytes() for file in store.path.parent.glob("memory.*"))


async def test_expired_text_leaves_sqlites_log(sqlite):
    async with SQLiteStore(sqlite, retention=MONTH) as store:
        await store.save(ADA, [old("biscuit")])
        await store.expire()
        assert b"biscuit" not in in_files(store)


async def test_forgetting_says_when_a_reader_keeps_the_text_in_the_log(sqlite, monkeypatch):
    monkeypatch.setattr(sqlite_module, "LOG_WAIT", 0.001)
    async with SQLiteStore(sqlite) as store:
        await store.save(ADA, [Turn("caller", "biscuit")])
        with closing(sqlite3.connect(sqlite)) as backup:
            backup.execute("BEGIN").execute("SELECT * FROM pipeflow_turns").fetchall()
            with pytest.raises(TimeoutError, match="-wal"):
                await store.forget(ADA)
        await store.save(BOB, [Turn("caller", "Hi")])
        assert b"biscuit" not in in_files(store)


async def test_a_stalled_postgres_takes_few_threads_and_keeps_no_connection(monkeypatch):
    async def log_in_and_stall(stream):
        await stream.receive_some()
        for kind, body in (b"R", bytes(4)), (b"S", b"client_encoding\0UTF8\0"), (b"Z", b"I"):
            await stream.send_all(kind + struct.pack("!I", len(body) + 4) + body)
        connections.append(closed := trio.Event())
        async for _ in stream:
            pass
        closed.set()

    async def give_up_on(job, *args):
        with trio.move_on_after(0.05), suppress(TimeoutError):
            await job(*args)

    connections = []
    listener = trio.SocketListener(
        trio.socket.from_stdlib_socket(socket.create_server(("127.0.0.1", 0)))
    )
    port = listener.socket.getsockname()[1]
    store = PostgresStore(f"host=127.0.0.1 port={port} sslmode=disable gssencmode=disable")
    monkeypatch.setattr(postgres_module, "DATABASE_TIMEOUT", 0.7)
    async with trio.open_nursery() as server:
        server.start_soon(trio.serve_listeners, log_in_and_stall, [listener])
        for _ in range(6):
            async with trio.open_nursery() as calls:
                for _ in range(8):
                    calls.start_soon(give_up_on, store.recall, ADA, "")
                    calls.start_soon(give_up_on, store.save, ADA, small_talk(1))
        assert trio.to_thread.current_default_thread_limiter().borrowed_tokens == 0
        assert sum(not closed.is_set() for closed in connections) <= 8
        with trio.fail_after(20):
            with pytest.raises(TimeoutError, match="no answer"):
                await store.recall(ADA, "")
            for closed in connections:
                await closed.wait()
        server.cancel_scope.cancel()
