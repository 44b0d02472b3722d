from datetime import UTC, date, datetime, time, timedelta, timezone
from decimal import Decimal
from enum import Enum
from uuid import UUID

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from erp import failure, fetch, load

from forge_dagster import ErrorCode
from forge_dagster.ingest.fetching import state
from forge_dagster.ingest.fetching.extract import ExtractWriter
from forge_dagster.ingest.fetching.reader import FetchError
from forge_dagster.ingest.fetching.values import to_array

ID = UUID(int=5)
NOON = datetime(2025, 5, 3, 12)


def function(scratch, body, settings="", imports=""):
    code = f"{imports}\ndef rows(state):\n" + "".join(f"    {line}\n" for line in body.splitlines())
    return scratch.source(f"python: 'connectors.desk:rows', {settings}", {"connectors/desk.py": code.lstrip()})


@pytest.mark.slow
def test_the_state_is_kept_only_if_the_whole_fetch_succeeds(scratch):
    count_up = "for n in range(state.get('next', 0), {}):\n    yield {{'id': 6 // (3 - n)}}\n    state['next'] = n + 1"
    assert load(function(scratch, count_up.format(2))) == [(2,), (3,)]
    result = fetch(function(scratch, count_up.format(4)), "failed")
    assert result.error.startswith("connectors/desk.py:3: ZeroDivisionError")
    assert result.problems[0].code is ErrorCode.FETCH_FAILED
    assert load(function(scratch, count_up.format(3))) == [(2,), (3,), (6,)]
    fetch(scratch, "unchanged")
    assert load(function(scratch, count_up.format(1)), full=True) == [(2,)]


def test_a_new_state_is_kept_without_a_delivery(scratch):
    function(scratch, "state['n'] = state.get('n', 0) + 1\nif state['n'] != 2:\n    yield {'n': state['n']}")
    load(scratch)
    fetch(scratch, "unchanged")
    assert scratch.status() == {}
    assert load(scratch) == [(1,), (3,)]


def test_equal_events_count_again_only_with_another_state(scratch):
    function(scratch, "yield {'kind': 'ping'}\nstate['n'] = min(state.get('n', 0) + 1, 2)")
    fetch(scratch)
    fetch(scratch)
    fetch(scratch, "unchanged")
    assert not scratch.build()["s"].warnings
    assert scratch.value("SELECT count(*) FROM s") == 2


@pytest.mark.slow
def test_with_a_key_the_later_row_wins_and_known_rows_are_no_news(scratch):
    function(scratch, "yield [{'id': 1, 'v': 'a'}, {'id': 2, 'v': 'a'}, {'id': 1, 'v': 'b'}]", "key: id")
    assert load(scratch) == [(1, "b"), (2, "a")]
    fetch(function(scratch, "yield {'id': 2, 'v': 'a'}", "key: id"), "unchanged")
    assert load(function(scratch, "yield {'id': 1, 'v': 'a'}", "key: id")) == [(1, "a"), (2, "a")]


def test_a_row_may_lack_a_column_that_is_in_use(scratch):
    function(scratch, "yield {'id': 1, 'note': 'a'}", "key: id").write({"transforms/n.sql": "SELECT note FROM s"})
    load(scratch)
    assert load(function(scratch, "yield {'id': 2}", "key: id")) == [(1, "a"), (2, None)]


def test_a_snapshot_gets_no_state_and_may_not_be_empty(scratch):
    function(scratch, "yield {'seen': len(state)}\nstate['a'] = 1", "mode: snapshot")
    assert load(scratch) == [(0,)]
    fetch(scratch, "unchanged")
    fetch(function(scratch, "return []", "mode: snapshot"))
    assert "may_be_empty" in scratch.build(ok=False)["s"].error


def test_rows_come_in_any_mixture_of_forms(scratch):
    imports = "import dataclasses, pandas, polars, pyarrow as pa, pydantic"
    body = """
        row = {'id': 1}
        yield row
        row['id'] = 2
        yield [row]
        yield pa.table({'id': [3], 'note': ['c']})
        yield pa.record_batch({'id': pa.array([4], pa.int8())})
        yield pandas.DataFrame({'id': [5]}, index=[9])
        yield polars.DataFrame({'id': [6], 'note': ['f']})
        yield dataclasses.make_dataclass('Row', ['id'])(7)
        yield pydantic.create_model('Row', id=int)(id=8)
        """
    rows = load(function(scratch, "\n".join(line.strip() for line in body.splitlines()), imports=imports))
    assert rows == [(n, {3: "c", 6: "f"}.get(n)) for n in range(1, 9)]


@pytest.mark.parametrize(
    ("reference", "body", "message"),
    [
        ("conectors.desk:rows", "pass", "forge.yaml:3: There is no file conectors/desk.py"),
        ("connectors.desk:row", "pass", 'connectors.desk has no "row". Did you mean "rows"?'),
        ("connectors.desk:rows", "yield (", "connectors/desk.py:2: This is not valid Python"),
        ("connectors.desk:rows", "yield (1, 2)", "gave a int where a row was expected"),
        ("connectors.desk:rows", "yield {'a': object()}", 'Column "a" has a object'),
        ("connectors.desk:rows", "state['a'] = object()", "The state holds a object"),
        ("connectors.desk:rows", "raise SystemExit(3)", "SystemExit: 3"),
    ],
)
def test_a_mistake_in_the_function_is_named(scratch, reference, body, message):
    assert message in failure(function(scratch, body).edit("forge.yaml", "connectors.desk:rows", reference))


def test_an_error_does_not_quote_marked_values(scratch):
    function(scratch, "yield {'n': int('Ada Lovelace')}", "columns: {name: text}")
    scratch.write({"transforms/s.yaml": "markings: {name: [personal]}"})
    assert "Ada" not in failure(scratch)
    assert "forge fetch s --unmask" in failure(scratch)
    assert "Ada" in failure(scratch, unmask=True)


@pytest.mark.parametrize(
    ("values", "type_", "stored"),
    [
        ([1, 0.5], pa.float64(), [1.0, 0.5]),
        ([2**53 + 1, 0.5], pa.string(), ["9007199254740993", "0.5"]),
        ([2**64, 1], pa.decimal128(20, 0), [2**64, 1]),
        ([10**40], pa.string(), [str(10**40)]),
        ([Decimal("-0.10"), 3, Decimal("1E+3")], pa.decimal128(20, 2), [Decimal("-0.1"), 3, 1000]),
        ([Decimal("0.1"), 0.1], pa.string(), ["0.1", "0.1"]),
        ([Decimal("NaN")], pa.string(), ["NaN"]),
        ([True, 1], pa.string(), ["true", "1"]),
        (
            [NOON.replace(tzinfo=timezone(timedelta(hours=2)))],
            pa.timestamp("us", "UTC"),
            [NOON.replace(hour=10, tzinfo=UTC)],
        ),
        ([NOON, NOON.replace(tzinfo=UTC)], pa.string(), ["2025-05-03T12:00:00", "2025-05-03T12:00:00+00:00"]),
        ([NOON, NOON.date()], pa.string(), ["2025-05-03T12:00:00", "2025-05-03"]),
        ([time(1, tzinfo=UTC)], pa.string(), ["01:00:00+00:00"]),
        ([timedelta(hours=-30, microseconds=5)], pa.string(), ["-29:59:59.999995"]),
        ([ID], pa.uuid(), [ID]),
        ([b"\xff", "ä"], pa.binary(), [b"\xff", "ä".encode()]),
        ([np.int64(1), Enum("Size", {"S": 2}).S], pa.int64(), [1, 2]),
        ([{"on": NOON.date(), 1: (None, "ä")}], pa.string(), ['{"on":"2025-05-03","1":[null,"ä"]}']),
    ],
)
def test_no_value_is_changed_to_fit_a_type(values, type_, stored):
    array = to_array("c", [*values, None])
    assert (array.type, array.to_pylist()) == (type_, [*stored, None])


@pytest.mark.parametrize(
    ("batches", "stored"),
    [
        ([[None], [1], [0.5]], [None, 1.0, 0.5]),
        ([[Decimal("0.1")], [7], [Decimal("0.125")]], [Decimal("0.1"), 7, Decimal("0.125")]),
        ([[Decimal("0.1")], [0.25]], ["0.1", "0.25"]),
        ([[ID], ["x"], [1]], [str(ID), "x", "1"]),
        ([[NOON], [NOON.replace(tzinfo=UTC)]], ["2025-05-03T12:00:00", "2025-05-03T12:00:00+00:00"]),
        ([[2**53 + 1], [0.5]], FetchError),
    ],
)
def test_a_later_batch_may_widen_a_column(tmp_path, batches, stored):
    with ExtractWriter(tmp_path) as writer:
        for values in batches:
            writer.add(pa.table({"c": to_array("c", values)}))
        if stored is FetchError:
            with pytest.raises(FetchError, match="neither holds both"):
                writer.finish()
        else:
            assert pq.read_table(writer.finish().path)["c"].to_pylist() == stored


def test_a_state_comes_back_with_its_types():
    original = {"a": [NOON, date.min, Decimal("1.10"), ID, b"\0"], "b": {1: (2, {3})}, "c": {"$date": "x"}}
    assert repr(state.from_json(state.to_json(original))) == repr(original)


def test_nested_values_are_json_text_unless_they_are_declared(scratch):
    body = "yield {'a': {'zip': '01067', 'n': Decimal('1.10')}, 'b': {'zip': '01067'}, 'c': ['x']}"
    function(scratch, body, "columns: {b: 'struct(zip text)', c: 'text[]'}", "from decimal import Decimal")
    assert load(scratch) == [('{"zip":"01067","n":1.10}', {"zip": "01067"}, ["x"])]
