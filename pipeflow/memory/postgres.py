"""A store in PostgreSQL, for agents that run on several machines."""

from collections.abc import Sequence
from contextlib import ExitStack
from datetime import timedelta
from hashlib import sha256
from typing import Any

from pipeflow.extras import needs_extra
from pipeflow.memory.search import HITS_PER_TERM, index_keys, terms_of
from pipeflow.memory.sql import DATABASE_TIMEOUT, SCHEMA_VERSION, SQLStore, check_version
from pipeflow.memory.store import Turn

with needs_extra("postgres"):
    import psycopg
    from psycopg.conninfo import conninfo_to_dict, make_conninfo

Connection = psycopg.Connection[tuple[Any, ...]]

# The terms have a B-tree: a GIN index can't give the latest matches without visiting them all.
_SCHEMA = f"""
SELECT pg_advisory_xact_lock(hashtext('pipeflow_schema'));
CREATE TABLE IF NOT EXISTS pipeflow_schema AS SELECT {SCHEMA_VERSION} AS version;
CREATE TABLE IF NOT EXISTS pipeflow_turns (
    id bigint GENERATED ALWAYS AS IDENTITY, caller text COLLATE "C", call text NOT NULL,
    speaker text NOT NULL, said_at double precision NOT NULL, text text NOT NULL,
    terms bigint[] NOT NULL, PRIMARY KEY (caller, id)
);
CREATE INDEX IF NOT EXISTS pipeflow_turns_by_age ON pipeflow_turns (said_at);
CREATE TABLE IF NOT EXISTS pipeflow_terms (term bigint, turn bigint, PRIMARY KEY (term, turn));
"""
_INSERT = """
WITH added AS (
    INSERT INTO pipeflow_turns (caller, call, speaker, said_at, text, terms)
    VALUES (%s, %s, %s, %s, %s, %s::bigint[]) RETURNING id, terms
)
INSERT INTO pipeflow_terms SELECT unnest(terms), id FROM added
"""
_HITS = f"""
SELECT ARRAY(
    SELECT turn FROM pipeflow_terms WHERE term = wanted AND turn < ?
    ORDER BY turn DESC LIMIT {HITS_PER_TERM}
) FROM unnest(?::bigint[]) AS wanted
"""
_DELETE = """
WITH gone AS (
    DELETE FROM pipeflow_turns WHERE (caller, id) IN ({batch}) RETURNING id, terms
), unindexed AS (
    DELETE FROM pipeflow_terms WHERE (term, turn) IN (SELECT unnest(terms), id FROM gone)
)
SELECT count(*) FROM gone
"""


class PostgresStore(SQLStore[Connection]):
    """`conninfo` is a URL or a libpq string. What it leaves out comes from the PG* variables."""

    _WRITERS = 4

    def __init__(self, conninfo: str = "", *, retention: timedelta | None = None) -> None:
        super().__init__(retention=retention)
        limits = {"connect_timeout": DATABASE_TIMEOUT, "tcp_user_timeout": DATABASE_TIMEOUT * 1000}
        self._conninfo = make_conninfo("", **(limits | conninfo_to_dict(conninfo)))

    def _connect(self) -> Connection:
        with ExitStack() as on_failure:
            db = psycopg.connect(self._conninfo, autocommit=True, client_encoding="utf8")
            on_failure.callback(db.close)
            db.execute(f"SET statement_timeout = '{DATABASE_TIMEOUT}s'")
            if self._query(db, "SELECT to_regclass('pipeflow_schema')") == [(None,)]:
                with db.transaction():
                    db.execute(_SCHEMA)
            [(version,)] = self._query(db, "SELECT version FROM pipeflow_schema")
            check_version(version, f"the database {db.info.dbname}")
            on_failure.pop_all()
        return db

    def _is_alive(self, db: Connection) -> bool:
        try:
            db.execute("")
        except psycopg.Error:
            return False
        return True

    def _query(self, db: Connection, sql: str, *values: object) -> list[Any]:
        return db.execute(sql.replace("?", "%s"), values).fetchall()

    def _insert(self, db: Connection, caller: str, turns: Sequence[Turn]) -> None:
        def row(turn: Turn) -> tuple[object, ...]:
            terms = _keys(terms_of(turn.text), caller)
            return caller, turn.call, turn.speaker, turn.said_at.timestamp(), turn.text, terms

        with db.transaction(), db.cursor() as cursor:
            cursor.executemany(_INSERT, map(row, turns))

    def _search(
        self, db: Connection, caller: str, terms: list[str], before: int
    ) -> list[list[int]]:
        return [ids for (ids,) in self._query(db, _HITS, before, _keys(terms, caller))]

    def _delete(self, db: Connection, batch: str, value: object) -> bool:
        return self._query(db, _DELETE.format(batch=batch), value) != [(0,)]


def _keys(terms: list[str], caller: str) -> list[int]:
    return index_keys(terms, salt=sha256(caller.encode()).digest())
