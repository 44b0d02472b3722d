"""Finding the files and the column by which a table's rows with some keys are read fastest."""

import pytest

from forge_dagster.sql.engine import FILE_INDEX, ROW_POSITION, Engine
from forge_dagster.sql.selectivity import most_selective, scan_files_with_keys
from forge_dagster.sql.writer import TableWriter
from forge_dagster.store.store import Store


@pytest.fixture
def writing(tmp_path):
    with Engine(Store(tmp_path).warehouse, {"threads": 1}) as engine:
        yield engine, TableWriter(engine, "t")


@pytest.mark.parametrize(
    ("keys", "found", "unread"),
    [
        ("VALUES (21), (23)", [(21, 2, 1)], [0, 1, 3]),
        ("VALUES (5), (12)", [(5, 0, 5), (12, 1, 2)], [2, 3]),
        ("VALUES (21), (NULL)", [(21, 2, 1), (None, 3, 0)], [0, 1]),
        ("VALUES (99)", [], [0, 1, 2, 3]),
    ],
)
def test_files_without_the_keys_are_not_opened(writing, keys, found, unread):
    engine, writer = writing
    state = writer.rewrite("SELECT range AS id FROM range(10)", None)
    for rows in ("FROM range(10, 20) t(id)", "FROM range(20, 30) t(id)", "SELECT NULL::BIGINT AS id"):
        state = writer.append(state, rows)
    state = writer.replace_keys(state, "(SELECT 23 AS id)", ["id"], "SELECT 0 AS id WHERE false")
    for index in unread:
        (engine.warehouse.folder / state.files[index].path).unlink()
    scan = scan_files_with_keys(engine, state, "id", keys)
    rows = f"FROM ({scan}) SEMI JOIN ({keys}) k(key) ON id IS NOT DISTINCT FROM key"
    assert engine.rows(f"SELECT id, {FILE_INDEX}, {ROW_POSITION} {rows} ORDER BY ALL") == found


def test_the_column_with_the_most_keys_need_not_be_the_most_selective(writing):
    engine, writer = writing
    state = writer.rewrite("SELECT range // 20 AS ticket, range % 100 AS item FROM range(100000)", None)
    keys = engine.materialize(f"FROM ({engine.scan(state)}) WHERE ticket < 3")
    assert most_selective(engine, state, keys, {"item": "item", "ticket": "ticket"}) == ("ticket", 60 / 30_000)
