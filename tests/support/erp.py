"""A project whose source `s` is fetched from the SQLite file erp.db."""

import sqlite3
from contextlib import closing

ORDERS = "CREATE TABLE orders (id INTEGER PRIMARY KEY, cents INTEGER, changed INTEGER);"
TWO_ORDERS = ORDERS + "INSERT INTO orders VALUES (1, 100, 1), (2, 200, 5);"


def change(scratch, script):
    with closing(sqlite3.connect(scratch.root / "erp.db")) as database:
        database.executescript(script)
    return scratch


def declare(scratch, database="table: orders, cursor: changed", settings="key: id"):
    return scratch.source(f"database: {{url: 'sqlite:///erp.db', {database}}}, {settings}")


def fetch(scratch, status="fetched", **options):
    [result] = scratch.project.fetch(**options).sources
    assert result.status == status, result
    return result


def failure(scratch, **options):
    return fetch(scratch, "failed", **options).error


def load(scratch, **options):
    """Fetch something new, build it, and return the source's rows."""
    fetch(scratch, **options)
    scratch.build()
    return scratch.rows("FROM s ORDER BY ALL")
