"""Whatever goes wrong with one dataset, the unrelated ones are built."""

import asyncio
import io
import signal
from datetime import timedelta

import dagster as dg
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from projects import TOTAL, Built
from ticks import Ticks

from forge_dagster import ForgeError, load_definitions
from forge_dagster.build.publisher import Publisher
from forge_dagster.dagster import sensor
from forge_dagster.store import store
from forge_dagster.store.column_limits import MAX_NESTING
from forge_dagster.store.iceberg import mirror
from forge_dagster.store.iceberg.sql_catalog import SqlCatalog
from forge_dagster.store.records import now
from forge_dagster.transforms.sql_step import SqlStep

CLASH = 'SELECT 1 AS "a.b", {b: 2} AS a'
PLAIN = {"forge.yaml": "name: t", "transforms/plain.sql": "SELECT 1 AS n"}


def parquet(columns):
    pq.write_table(pa.table(columns), content := io.BytesIO())
    return content.getvalue()


def python(name, body):
    head = "import os, pyarrow as pa\nfrom forge_dagster import transform\n@transform(reads=[])\n"
    return {f"transforms/{name}.py": f"{head}def {name}():\n    {body}\n"}


def nested(levels, opening, closing):
    return f"SELECT {opening * levels}1{closing * levels} AS a"


def in_iceberg(scratch, name):
    return scratch.project.catalog().load_table(f"datasets.{name}").scan().to_arrow().to_pylist()


CLASHING_FILE = parquet({"a.b": [1], "a": [{"b": 2}]})
REFUSED = {
    "struct": ({"transforms/odd.sql": CLASH}, 'transforms/odd.sql:1: Iceberg cannot store both the column "a.b" and'),
    "list": ({"transforms/odd.sql": 'SELECT [1] AS a, 1 AS "a.element"'}, 'it calls each "a.element"'),
    "map": ({"transforms/odd.sql": 'SELECT MAP {1: 2} AS a, 1 AS "a.value"'}, 'it calls each "a.value"'),
    "inside": ({"transforms/odd.sql": "SELECT {'x.y': 1, x: {y: 2}} AS a"}, 'the nested field "a"."x"."y"'),
    "deep": ({"transforms/odd.sql": nested(MAX_NESTING + 1, "[", "]")}, "levels deep"),
    "reserved": ({"transforms/odd.sql": "SELECT {__duckdb_field_id: 1} AS a"}, "is reserved"),
    "type": ({"transforms/odd.sql": "SELECT INTERVAL 1 DAY AS a"}, "cannot store the type INTERVAL"),
    "empty": ({"transforms/odd.sql": "SELECT struct_pack() AS a"}, "at least one field"),
    "lookup": ({"transforms/odd.parquet": CLASHING_FILE}, "transforms/odd.parquet"),
    "source": ({"forge.yaml": "name: t\nsources: {odd: {path: o.parquet}}", "o.parquet": CLASHING_FILE}, "Rename"),
    "python": (python("odd", "return pa.table({'a.b': [1], 'a': [{'b': 2}]})"), "transforms/odd.py:4: Iceberg"),
    "no field": (python("odd", "return pa.table({'a': pa.array([{}], pa.struct([]))})"), "at least one field"),
    "same field": (python("odd", "return pa.table({'a': [{'b': 1, 'B': 2}]})"), "names that differ"),
}


@pytest.mark.parametrize(("files", "message"), REFUSED.values(), ids=REFUSED)
def test_columns_that_iceberg_cannot_hold_fail_their_dataset_alone(scratch, files, message):
    built = scratch.write({**PLAIN, **files}).build(ok=False)
    assert message in built["odd"].error
    assert (built["odd"].rows, built.having("built")) == (None, {"plain"})
    assert in_iceberg(scratch, "plain") == [{"n": 1}]
    assert not list(scratch.root.glob(".forge/warehouse/*/odd/data/*"))


@pytest.mark.parametrize(
    "query",
    ['SELECT 1 AS "a.b", [{b: 2}] AS a', nested(MAX_NESTING, "[", "]"), nested(MAX_NESTING, "{a: ", "}")],
    ids=["dots", "lists", "structs"],
)
def test_columns_just_within_the_rules_read_back(scratch, query):
    scratch.write({"forge.yaml": "name: t", "transforms/t.sql": query}).build()
    assert in_iceberg(scratch, "t") == scratch.project.query("FROM t").to_pylist()


@pytest.mark.parametrize("case", ["struct", "deep", "type", "empty", "lookup", "source"])
def test_check_refuses_such_columns_where_it_knows_them(scratch, case):
    files, message = REFUSED[case]
    [error] = scratch.write({**PLAIN, **files, "transforms/later.sql": "FROM odd"}).errors()
    assert message in error
    assert scratch.build(ok=False)["later"].status == "blocked"


def test_a_source_refuses_only_the_file_with_such_columns(scratch):
    files = {"d/1.parquet": CLASHING_FILE, "d/2.parquet": parquet({"a.b": [5]})}
    assert scratch.source("path: d/*.parquet", files).build(ok=False)["s"].error.startswith("d/1.parquet: Iceberg")
    assert scratch.value('SELECT "a.b" FROM raw.s') == 5


def test_a_source_takes_a_clashing_column_as_text(scratch):
    scratch.source("path: s.parquet", {"s.parquet": CLASHING_FILE}).build(ok=False)
    scratch.source("path: s.parquet, columns: {a: text}").build()
    assert in_iceberg(scratch, "s") == [{"a.b": 1, "a": "{'b': 2}"}]


@pytest.mark.parametrize("query", [CLASH, nested(70, "{a: ", "}")], ids=["clash", "unreadable metadata"])
def test_a_store_that_already_holds_such_a_table_builds_on(scratch, monkeypatch, query):
    with monkeypatch.context() as patch:
        patch.setattr(store, "_require_storable", lambda *_: None)
        # No release has written Iceberg metadata with a clash, since pyiceberg refused it.
        if query != CLASH:
            patch.setattr(mirror, "require_storable", lambda *_: None)
        scratch.write({"forge.yaml": "name: t", "transforms/odd.sql": query}).project.build()
    assert scratch.write(PLAIN).build("plain").having("built") == {"plain"}
    assert in_iceberg(scratch, "plain") == [{"n": 1}]
    scratch.write({"transforms/odd.sql": "SELECT 2 AS a"}).build()
    assert in_iceberg(scratch, "odd") == [{"a": 2}]


@pytest.fixture
def refusing(monkeypatch):
    """The catalog fails each commit to the tables in this set, and counts the tries."""
    names, tries, commit = set(), [], SqlCatalog.commit

    def refuse(self, table, *rest):
        if ".".join(table.identifier) in names:
            tries.append(table.identifier)
            raise RuntimeError("Not this one")
        return commit(self, table, *rest)

    monkeypatch.setattr(SqlCatalog, "commit", refuse)
    return names, tries


@pytest.mark.parametrize("table", ["raw.orders", "datasets.orders"])
def test_a_failed_iceberg_commit_fails_its_dataset_alone(shop, refusing, table):
    names, tries = refusing
    names.add(table)
    built = shop.build(ok=False)
    assert (built.having("failed"), len(tries)) == ({"orders"}, 1)
    assert "could not follow: Not this one. The catalog itself answers" in built["orders"].error
    assert len(in_iceberg(shop, "towns")) == 2
    assert "Not this one" in shop.build("people").report.warnings[0]
    again = shop.build(ok=False)["orders"]
    assert (again.reason, again.error) == ("its Iceberg table is behind", built["orders"].error)
    names.clear()
    assert shop.build().having("built") == set()
    assert (
        len(shop.project._workspace.store.mirror.catalog.open_in_pyiceberg().load_table(table).scan().to_arrow()) == 3
    )


def test_a_table_that_is_behind_cannot_be_loaded(scratch, refusing):
    scratch.write({**PLAIN, "transforms/odd.sql": "SELECT 1 AS n"}).build()
    held = scratch.project.catalog()
    refusing[0].add("datasets.odd")
    scratch.write({"transforms/odd.sql": "SELECT 2 AS n"}).build(ok=False)
    with pytest.raises(ForgeError, match="could not follow: Not this one"):
        in_iceberg(scratch, "odd")
    with scratch.project._workspace.store.locked():
        for catalog in (held, scratch.project.catalog()):
            with pytest.raises(ForgeError, match="odd is behind"):
                catalog.load_table(("datasets", "odd"))
            assert len(catalog.load_table("datasets.plain").scan().to_arrow()) == 1
    refusing[0].clear()
    assert in_iceberg(scratch, "odd") == [{"n": 2}]


def test_the_sensor_retries_a_table_that_is_behind_every_few_minutes(scratch, refusing, monkeypatch):
    refusing[0].add("datasets.odd")
    scratch.write({**PLAIN, "transforms/odd.sql": "SELECT 1 AS n"}).build(ok=False)
    moment = now()
    monkeypatch.setattr(sensor, "now", lambda: moment)
    with dg.DagsterInstance.ephemeral() as instance:
        ticks = Ticks(load_definitions(scratch.root), instance)
        first, result = ticks.follow()
        assert (len(first.asset_selection), result.success) == (1, False)
        assert [each.run_key for each in ticks().run_requests] == [first.run_key]
        refusing[0].clear()
        moment += timedelta(minutes=5)
        second, result = ticks.follow()
        assert (second.run_key != first.run_key, result.success) == (True, True)
        assert ticks().skip_message == "Everything is current."


def test_a_table_whose_commit_failed_leaves_the_catalog_with_its_dataset(scratch, refusing):
    refusing[0].add("datasets.odd")
    scratch.write({**PLAIN, "transforms/odd.sql": "SELECT 1"}).build(ok=False)
    scratch.remove("transforms/odd.sql").build()
    assert scratch.project.catalog().list_tables("datasets") == [("datasets", "plain")]


def test_a_failed_iceberg_commit_fails_the_dagster_run_after_the_other_assets(shop, refusing):
    refusing[0].add("datasets.orders")
    result = load_definitions(shop.root).resolve_job_def("forge_build").execute_in_process(raise_on_error=False)
    assert (result.success, shop.value(TOTAL)) == (False, 24)


@pytest.mark.parametrize("pattern", ["*.metadata.json", "snap-*.avro", "*-m0.avro"])
def test_a_table_with_damaged_metadata_is_made_anew(scratch, pattern):
    scratch.write(PLAIN).build()
    for file in scratch.root.glob(f".forge/warehouse/datasets/plain/metadata/{pattern}"):
        file.write_bytes(file.read_bytes()[:-30])
    scratch.edit("transforms/plain.sql", "1", "2").forge("build")
    assert in_iceberg(scratch, "plain") == [{"n": 2}]


@pytest.mark.parametrize("marked", [False, True])
def test_an_unexpected_exception_fails_its_dataset_alone(shop, monkeypatch, marked):
    stage = SqlStep.stage

    def faulty(self, work):
        if self.name == "a":
            raise KeyError("Ada")
        return stage(self, work)

    monkeypatch.setattr(SqlStep, "stage", faulty)
    shop.write({"transforms/a.sql": "FROM people", "transforms/b.sql": "FROM a"})
    built = shop.write({"transforms/people.yaml": "markings: {name: [pii]}"} if marked else {}).build(ok=False)
    assert built["a"].error.startswith("transforms/a.sql:1: a failed unexpectedly with KeyError")
    assert ("Ada" in built["a"].error) != marked
    assert (built["b"].status, built["towns"].status) == ("blocked", "built")
    assert "Ada" in Built(shop.project.build("a", unmask=True))["a"].error
    assert ("Ada" in shop.status()["a"][1]) != marked


@pytest.mark.parametrize("error", ["asyncio.CancelledError", "GeneratorExit", "BaseException"])
def test_a_transform_that_raises_a_base_exception_fails_alone(scratch, error):
    built = scratch.write({**PLAIN, **python("a", f"import asyncio; raise {error}")}).build(ok=False)
    assert built["a"].error == f"transforms/a.py:5: {error.removeprefix('asyncio.')}."
    assert built["plain"].status == "built"


def test_a_base_exception_outside_the_transform_fails_its_dataset_alone(scratch, monkeypatch):
    def cancelled(*_):
        raise asyncio.CancelledError

    monkeypatch.setattr(SqlStep, "stage", cancelled)
    built = scratch.write({**PLAIN, **python("z", "return pa.table({'n': [1]})")}).build(ok=False)
    assert (built.having("failed"), built.having("built")) == ({"plain"}, {"z"})


@pytest.mark.parametrize("error", ["KeyboardInterrupt", "dagster.DagsterExecutionInterruptedError"])
def test_an_interrupt_stops_the_build_and_fails_no_dataset(scratch, error):
    scratch.write({**PLAIN, **python("a", f"import dagster; raise {error}")})
    with pytest.raises((KeyboardInterrupt, dg.DagsterExecutionInterruptedError)):
        scratch.build()
    assert {status for status, _ in scratch.status().values()} == {"stale"}


def test_an_unexpected_exception_in_a_check_fails_its_dataset_alone(built_shop, monkeypatch):
    shop = built_shop
    monkeypatch.setattr(Publisher, "recheck", lambda *_, **__: 1 / 0)
    shop.edit("transforms/sales.yaml", "min: 0", "min: 1").edit("transforms/parameters.yaml", "rate: 1", "rate: 2")
    built = shop.build(ok=False)
    assert (built.having("failed"), built.having("built")) == ({"sales"}, {"towns"})


def test_a_step_that_breaks_the_engine_leaves_the_next_a_new_one(scratch, monkeypatch):
    stage = SqlStep.stage

    def fatal(self, work):
        if self.name == "odd":
            work.engine.connection.close()
        return stage(self, work)

    monkeypatch.setattr(SqlStep, "stage", fatal)
    built = scratch.write({**PLAIN, "transforms/odd.sql": "SELECT 1"}).build(ok=False)
    assert [(each.name, each.status) for each in built.values()] == [("odd", "failed"), ("plain", "built")]


@pytest.mark.slow
def test_two_transforms_that_kill_the_process_both_go_last(scratch):
    scratch.write({"forge.yaml": "name: t", **python("a", "os.abort()"), **python("b", "os.abort()")})
    scratch.write(python("c", "return pa.table({'n': [1]})"))
    for _ in range(3):
        scratch.forge("build", status=-signal.SIGABRT)
    assert scratch.value("FROM c") == 1
