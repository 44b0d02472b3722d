"""Follows a query through states of its inputs, and compares each result with plain DuckDB's."""

from collections import Counter
from pathlib import Path
from tempfile import TemporaryDirectory

import duckdb

from forge_dagster.pipeline.context import BuildContext
from forge_dagster.sql.engine import Engine
from forge_dagster.sql.tree import parse
from forge_dagster.sql.writer import TableWriter
from forge_dagster.store.store import Store
from forge_dagster.transforms.query import stage_query

COLUMNS = ("a", "b", "c")


def values(rows):
    listed = ", ".join(f"({', '.join('NULL' if v is None else str(v) for v in row)})" for row in [(0, 0, 0), *rows])
    picks = ", ".join(f"{name}::BIGINT AS {name}" for name in COLUMNS)
    return f"SELECT {picks} FROM (VALUES {listed}) v({', '.join(COLUMNS)}) OFFSET 1"


def comparable(rows):
    return Counter(
        str(
            [
                round(v, 9) + 0.0 if isinstance(v, float) else int(v) if hasattr(v, "as_tuple") and v == int(v) else v
                for v in row
            ]
        )
        for row in rows
    )


def follow(query, history, stages=True, checks_first=True):
    """`history` holds each state as rows by table. Returns the cause of each full build after the first.

    Without `stages`, the first build keeps no intermediate results, as where they would be too large.
    Without `checks_first`, its result may be any of several right ones.
    """
    causes = []
    with (
        TemporaryDirectory() as folder,
        Engine(Store(Path(folder)).warehouse, {"threads": 1}) as engine,
        duckdb.connect() as plain,
    ):
        states, since = {}, None
        for number, tables in enumerate(history):
            for name, rows in tables.items():
                states[name] = TableWriter(engine, name).rewrite(values(rows), states.get(name))
                plain.execute(f"CREATE OR REPLACE TABLE {name} AS {values(rows)}")
            with engine.scratch():
                context = BuildContext(
                    engine, Store(Path(folder)), states, since, always_incremental=stages or number > 0
                )
                staged = stage_query(
                    context, "result", query, list(tables), has_dynamic_pivot=parse(engine, query) is None
                )
            states["result"], since = staged.tables["result"], dict(states)
            causes += [staged.full_build_cause] if number and not staged.incremental else []
            found, expected = engine.rows(engine.scan(states["result"])), plain.execute(query).fetchall()
            assert list(states["result"].columns) == [column[0] for column in plain.description]
            if number or checks_first:
                assert comparable(found) == comparable(expected), f"state {number} of {query}\n{history}"
    return causes
