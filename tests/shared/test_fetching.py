import secrets
from datetime import UTC, date, datetime, time
from decimal import Decimal
from uuid import UUID

import psycopg
import pytest
from erp import TWO_ORDERS, change, declare, failure, fetch, load
from projects import Scratch
from servers import MariaDb, MySql, PgBouncer, Postgres

from forge_dagster.ingest.fetching.extract import ExtractWriter

pytestmark = pytest.mark.shared

ID = "a0eebc99-9c0b-4ef8-bb6d-6bb9bd380a11"
INSTANT = datetime(2025, 5, 3, 4, 45, 0, 123456, UTC)
#: A column's type, a value in the database's SQL, and what has to arrive.
POSTGRES_VALUES = [
    ("smallint", "-32768", -32768),
    ("bigint", "9223372036854775807", 2**63 - 1),
    ("numeric(38,20)", "123456789012345678.12345678901234567891", Decimal("123456789012345678.12345678901234567891")),
    ("numeric", "0.1234567890123456789012345", Decimal("0.1234567890123456789012345")),
    ("numeric(50,2)", "1e45", "1" + "0" * 45 + ".00"),
    ("numeric(5,2)", "'NaN'", "nan"),
    ("money", "12.34", Decimal("12.34")),
    ("cents", "1.5", Decimal("1.50")),
    ("float8", "0.1", 0.1),
    ("text", "''", ""),
    ("char(3)", "'a'", "a"),
    ("bytea", r"'\x00ff'", b"\0\xff"),
    ("date", "'0001-01-01'", date.min),
    ("time", "'10:15:00.5'", time(10, 15, 0, 500000)),
    ("timestamptz", "'2025-05-03 10:15:00.123456+05:30'", INSTANT),
    ("interval", "'1 month 3 s'", "1 mon 00:00:03"),
    ("uuid", f"'{ID}'", UUID(ID)),
    ("json", """'{"b": 1.10,  "a": 1e400}'""", '{"b": 1.10,  "a": 1e400}'),
    ("jsonb", "'[12345678901234567890123]'", "[12345678901234567890123]"),
    ("int[]", "'{1,NULL}'", [1, None]),
    ("text[]", """'{"a,b",NULL,"NULL"}'""", ["a,b", None, "NULL"]),
    ("numeric(5,2)[]", "'{1.5}'", [Decimal("1.50")]),
    ("timestamptz[]", "'{2025-05-03 04:45:00.123456Z}'", [INSTANT]),
    ("uuid[]", "'{}'", []),
    ("mood[]", "'{ok}'", ["ok"]),
    ("mood", "'ok'", "ok"),
    ("inet", "'10.0.0.1/8'", "10.0.0.1/8"),
    ("int4range", "'[1,5)'", "[1,5)"),
    ("xml", "'<a/>'", "<a/>"),
]
MYSQL_VALUES = [
    ("bigint unsigned", "18446744073709551615", 2**64 - 1),
    ("decimal(38,20)", "123456789012345678.12345678901234567891", Decimal("123456789012345678.12345678901234567891")),
    ("decimal(65,0)", "1" + "0" * 60, "1" + "0" * 60),
    ("float", "1234567", 1234567.0),
    ("double", "0.1e0", 0.1),
    ("bit(10)", "b'1000000001'", 513),
    ("tinyint(1)", "7", 7),
    ("varchar(9) character set utf8mb4", "'ä😀%:'", "ä😀%:"),
    ("blob", "x'00ff'", b"\0\xff"),
    ("datetime(6)", "'2025-05-03 10:15:00.123456'", datetime(2025, 5, 3, 10, 15, 0, 123456)),
    ("timestamp(6) null", "'2025-05-03 10:15:00.123456'", INSTANT),
    ("date", "'0000-00-00'", "0000-00-00"),
    ("time", "'10:15:00'", time(10, 15)),
    ("time", "'-838:59:59'", "-838:59:59"),
    ("year", "2025", 2025),
    ("json", "'[18446744073709551615]'", "[18446744073709551615]"),
    ("set('a','b')", "'a,b'", "a,b"),
]


@pytest.fixture(scope="module", params=[Postgres, MySql, MariaDb])
def server(request):
    """These are stopped at times, so they are not shared with other tests."""
    with request.param() as server:
        yield server


@pytest.fixture
def project(tmp_path):
    return Scratch(tmp_path / "project")


@pytest.fixture
def connect(project, monkeypatch):
    """Declares the source `s`, whose table gets a name of its own. Returns that."""

    def declare_on(server, database="table: TABLE", settings=""):
        table = f"t{secrets.token_hex(4)}"
        monkeypatch.setenv("ERP_URL", server.url().replace("forge@", f"forge:{server.secret}@"))
        project.source(f"database: {{url_env: ERP_URL, {database.replace('TABLE', table)}}}, {settings}")
        return table

    return declare_on


@pytest.mark.parametrize("database", ["table: TABLE", "query: SELECT * FROM TABLE"])
def test_values_arrive_exactly(project, connect, server, database):
    table = connect(server, database)
    if isinstance(server, Postgres):
        values = POSTGRES_VALUES
        prepare = "DROP TYPE IF EXISTS mood, cents CASCADE; CREATE TYPE mood AS ENUM ('ok');"
        prepare += "CREATE DOMAIN cents AS numeric(9,2)"
    else:
        values, prepare = MYSQL_VALUES, "SET sql_mode = ''"
    columns = ", ".join(f"c{n} {type_}" for n, (type_, _, _) in enumerate(values))
    rows = f"({', '.join(sql for _, sql, _ in values)}), ({', '.join(['NULL'] * len(values))})"
    server.run(f"{prepare}; CREATE TABLE {table} ({columns}); INSERT INTO {table} VALUES {rows}")
    arrived, nulls = load(project)
    assert [
        (type_, str(value) if type_ == "uuid" else value) for (type_, _, _), value in zip(values, arrived, strict=True)
    ] == [(type_, ID if type_ == "uuid" else value) for type_, _, value in values]
    assert set(nulls) == {None}
    fetch(project, "unchanged")
    assert not any(server.secret.encode() in file.read_bytes() for file in project.root.rglob("*") if file.is_file())


def test_a_cursor_of_instants_finds_late_rows_once(project, connect, server):
    table = connect(
        server, "query: \"SELECT id, at FROM TABLE WHERE 'a:b' LIKE 'a:%' -- all\", cursor: AT, lookback: 10m"
    )
    instant = "timestamptz" if isinstance(server, Postgres) else "timestamp(6)"
    server.run(f"CREATE TABLE {table} (id int, at {instant}); INSERT INTO {table} VALUES (1, '2025-05-03 10:15:00.5')")
    fetch(project)
    server.run(f"INSERT INTO {table} VALUES (2, '2025-05-03 10:05:00.5'), (3, '2025-05-03 10:05:00.4')")
    assert [id_ for id_, _ in load(project)] == [1, 2]
    fetch(project, "unchanged")


def large_table(server, table):
    digits = "(" + " UNION ALL ".join(f"SELECT {digit} AS d" for digit in range(10)) + ")"
    number = " + ".join(f"d{place}.d * {10**place}" for place in range(5))
    tables = ", ".join(f"{digits} d{place}" for place in range(5))
    server.run(f"CREATE TABLE {table} AS SELECT {number} AS id, 0 AS v, repeat('x', 999) AS pad FROM {tables}")


def after_the_first_rows(monkeypatch, action):
    add, actions = ExtractWriter.add, [action]

    def add_and_act(writer, batch):
        add(writer, batch)
        if batch.num_rows and actions:
            actions.pop()()

    monkeypatch.setattr(ExtractWriter, "add", add_and_act)


def test_one_fetch_sees_one_snapshot(project, connect, server, monkeypatch):
    large_table(server, table := connect(server))
    after_the_first_rows(monkeypatch, lambda: server.run(f"UPDATE {table} SET v = 1"))
    fetch(project)
    project.build()
    assert project.rows("SELECT v, count(*) FROM s GROUP BY v") == [(0, 100_000)]


def test_a_server_that_dies_midway_loses_no_row(project, connect, server, monkeypatch):
    large_table(server, connect(server, "table: TABLE, cursor: id"))
    after_the_first_rows(monkeypatch, server.stop)
    try:
        assert "failed while it was read" in failure(project)
        assert "cannot be reached" in failure(project)
    finally:
        server.start()
    fetch(project)
    project.build()
    assert project.rows("SELECT count(*), count(DISTINCT id) FROM raw.s") == [(100_000, 100_000)]


def test_a_wrong_password_or_table_is_named(project, connect, server, monkeypatch):
    server.run(f"CREATE TABLE {connect(server, 'table: TABLEx')} (id int)")
    assert "Did you mean" in failure(project)
    monkeypatch.setenv("ERP_URL", server.url().replace("forge@", "forge:hunter2@"))
    assert "The database in ERP_URL cannot be reached" in failure(project)
    assert "hunter2" not in failure(project)


def test_a_query_cannot_write(project, connect, postgres):
    sequence = connect(postgres, "query: SELECT nextval('TABLE')")
    postgres.run(f"CREATE SEQUENCE {sequence}")
    assert "read-only" in failure(project)


def test_infinity_stays_infinity_and_is_no_position(project, connect, postgres):
    table = connect(postgres, "table: TABLE, cursor: at")
    postgres.run(
        f"CREATE TABLE {table} AS SELECT v::timestamptz AS at, v::date AS day "
        "FROM unnest('{infinity,-infinity,2025-05-03}'::text[]) v"
    )
    fetch(project)
    postgres.run(f"INSERT INTO {table} VALUES ('2025-05-04', '2025-05-04')")
    assert fetch(project).rows == 1
    project.build()
    infinite = project.rows('SELECT "at"::TEXT, day::TEXT FROM s WHERE isinf(day) ORDER BY day')
    assert infinite == [("-infinity", "-infinity"), ("infinity", "infinity")]


def test_lookback_finds_a_transaction_that_was_open_during_a_fetch(project, connect, postgres):
    table = connect(postgres, "table: public.TABLE, cursor: at, lookback: 1h")
    postgres.run(f"CREATE TABLE {table} (id int, at timestamptz DEFAULT now())")
    with psycopg.connect(postgres.url(), password=postgres.secret) as slow:
        slow.execute(f"INSERT INTO {table} VALUES (1)")
        postgres.run(f"INSERT INTO {table} VALUES (2)")
        assert fetch(project).rows == 1
    assert [id_ for id_, _ in load(project)] == [1, 2]


def test_a_pooler_may_stand_in_between(project, connect, postgres):
    with PgBouncer(postgres, pool_mode="transaction") as pooler:
        connect(pooler, "query: SELECT 1 AS n")
        assert load(project) == [(1,)]


def test_machines_that_share_a_store_share_the_cursor(scratch, tmp_path):
    fetch(change(declare(scratch, settings=""), TWO_ORDERS))
    other = change(declare(type(scratch)(tmp_path / "other", scratch.site), settings=""), TWO_ORDERS)
    assert fetch(change(other, "INSERT INTO orders VALUES (3, 400, 5)")).rows == 1
    scratch.build()
    assert scratch.value("SELECT sum(cents) FROM s") == 700
    assert scratch.project.verify().ok


def test_an_array_of_arrays_is_not_flattened(project, connect, postgres):
    query = "query: 'SELECT ARRAY[[1, 2], [3, 4]] AS a'"
    connect(postgres, query)
    assert "several dimensions" in failure(project)
    connect(postgres, query, "columns: {a: 'integer[][]'}")
    assert load(project) == [([[1, 2], [3, 4]],)]
