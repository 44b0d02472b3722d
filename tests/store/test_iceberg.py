import shutil
import sqlite3
import sys
from collections import Counter

import pytest
from projects import MORE, ORDERS, SHOP, Scratch
from pyiceberg.table import StaticTable

from forge_dagster import ForgeError
from forge_dagster.sql.writer import MAX_SMALL_FILES
from forge_dagster.store import store
from forge_dagster.store.iceberg import mirror
from forge_dagster.store.iceberg.mirror import KEPT_SNAPSHOTS, IcebergMirror
from forge_dagster.store.ledger.ledger import Ledger
from forge_dagster.store.warehouse.base import Warehouse


def assert_iceberg_agrees(scratch, *tables):
    catalog = scratch.project.catalog()
    for table in tables:
        iceberg = catalog.load_table(table if "." in table else f"datasets.{table}")
        theirs, ours = iceberg.scan().to_arrow(), scratch.project.query(f"FROM {table}")
        assert theirs.column_names == ours.column_names
        assert Counter(map(str, theirs.to_pylist())) == Counter(map(str, ours.to_pylist()))
        summary = iceberg.current_snapshot().summary
        assert int(summary["total-records"]) - int(summary["total-position-deletes"]) == len(ours)


def many_orders(shop):
    return shop.write({"data/orders/0.csv": ORDERS + "".join(f"{i},1,1.00,paid\n" for i in range(10, 300))})


def test_every_type_reads_back_through_pyiceberg(scratch):
    query = """
        SELECT 1::TINYINT AS small, 18446744073709551615::UBIGINT AS huge, sum(9007199254740993) AS total,
            1.5::FLOAT AS f,
            DATE '2024-01-01' AS d, TIME '10:00' AS t, TIMESTAMP_NS '2024-01-01 10:00:00.123456' AS ns, 'x'::BLOB AS b,
            '{"a": 1}'::JSON AS j, 'a'::ENUM('a') AS e, NULL AS nothing, [1, 2]::INT[2] AS l, 7 AS "file_index",
            {'a b': [{'c': 1::HUGEINT}], 'z': MAP {'k': 1.5}} AS s, true AS "odd ""name"" ä"
        """
    scratch.write({"forge.yaml": "name: t", "transforms/t.sql": query}).build()
    assert scratch.rows("SELECT huge, total, s.z['k'] FROM t") == [(18446744073709551615, 9007199254740993, 1.5)]
    assert_iceberg_agrees(scratch, "t")
    assert "microseconds" in scratch.edit("transforms/t.sql", ".123456", ".123456789").build(ok=False)["t"].error


@pytest.mark.parametrize(
    "value",
    [
        "if(r % 2 = 0, 2147483647 - r, r - 2147483648)::INTEGER",
        "[if(r % 2 = 0, 2147483647 - r, r - 2147483648)::INTEGER]",
        "if(r % 2 = 0, 9223372036854775807 - r, r - 9223372036854775807)::BIGINT",
        "(if(r % 2 = 0, 1, -1) * (999999999 - r))::DECIMAL(9, 0)",
    ],
)
def test_values_that_lie_far_apart_read_back_through_pyiceberg(scratch, value):
    scratch.write({"forge.yaml": "name: t", "transforms/t.sql": f"SELECT {value} AS v FROM range(70000) t(r)"}).build()
    assert_iceberg_agrees(scratch, "t")


@pytest.mark.slow
def test_schema_changes_and_empty_results(shop):
    for query in (
        "SELECT 1 AS a, 'x' AS b",
        "SELECT 'y' AS a, 2 AS c",
        "SELECT 1 AS a WHERE false",
        "SELECT 3 AS a, 'z' AS b",
    ):
        shop.write({"transforms/t.sql": query}).build("t")
        assert_iceberg_agrees(shop, "t")


@pytest.mark.slow
def test_many_small_changes_keep_files_and_snapshots_few(shop):
    many_orders(shop).build("orders")
    for number in range(2, MAX_SMALL_FILES + 6):
        shop.write({f"data/orders/{number}.csv": ORDERS + f"{number + 10},2,{number}.00,paid\n"}).build("orders")
        if number in (2, MAX_SMALL_FILES + 2):
            assert_iceberg_agrees(shop, "orders")
    assert_iceberg_agrees(shop, "orders", "raw.orders")
    table = shop.project.catalog().load_table("datasets.orders")
    summary = table.current_snapshot().summary
    assert 0 < int(summary["total-delete-files"]) <= MAX_SMALL_FILES
    assert int(summary["total-data-files"]) <= MAX_SMALL_FILES
    assert len(table.snapshots()) == KEPT_SNAPSHOTS
    first = shop.value("SELECT arg_min(run, started_at) FROM forge.runs")
    assert shop.value("SELECT count(*) FROM orders WHERE customer = 2", known_at=first) == 2


def test_the_catalog_follows_after_a_crash_behind_the_commit(shop, monkeypatch):
    shop.build()
    with monkeypatch.context() as patch:
        patch.setattr(IcebergMirror, "update_table", lambda *_: (_ for _ in ()).throw(KeyboardInterrupt))
        with pytest.raises(KeyboardInterrupt):
            shop.edit("transforms/parameters.yaml", "rate: 1", "rate: 2").build()
    assert shop.value("SELECT sum(total) FROM towns") == 48
    assert_iceberg_agrees(shop, "towns")


@pytest.mark.slow
def test_a_copied_project_stands_alone(shop, tmp_path):
    many_orders(shop).build()
    shop.write({"data/orders/2.csv": ORDERS + "1,1,5.00,paid\n"}).build()
    copy = Scratch(shutil.copytree(shop.root, tmp_path / "it's a [copy] ä"))
    shutil.rmtree(shop.root)
    assert copy.build().having("built") == set()
    copy.write({"data/orders/3.csv": ORDERS + "2,2,6.00,paid\n"}).build()
    assert_iceberg_agrees(copy, "orders", "towns")
    assert not shop.root.exists()


def rows_for_other_readers(scratch, table):
    """Counted by pyiceberg with its own FileIO, from the metadata file alone."""
    metadata = scratch.project._workspace.store.mirror.catalog.open_in_pyiceberg().load_table(table).metadata_location
    return len(StaticTable.from_metadata(metadata).scan().to_arrow())


@pytest.mark.parametrize("folder", ["a#b", "a?b", "a%23b c"])
def test_other_readers_take_uri_characters_in_paths_and_names(tmp_path, folder):
    shop = many_orders(Scratch(tmp_path / folder).write({**SHOP, f"transforms/{folder}.sql": "FROM orders"}))
    shop.build(folder)
    shop.write(MORE).build(folder)
    summary = shop.project.catalog().load_table(f"datasets.{folder}").current_snapshot().summary
    assert (summary["total-position-deletes"], rows_for_other_readers(shop, f"datasets.{folder}")) == ("1", 294)
    assert [each.name for each in tmp_path.iterdir()] == [folder]


def test_other_readers_take_a_branch_with_uri_characters(shop):
    many_orders(shop).commit()
    shop.build("orders")
    shop.switch("fix/#1%20", new=True).write(MORE).build("orders")
    shop.project.catalog()
    assert rows_for_other_readers(shop, "datasets.orders") == 294


def test_a_table_that_the_ledger_never_noted_does_not_keep_its_old_address(shop, tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(Ledger, "record_mirrored_table", lambda *_: None)
        shop.build("people")
    copy = Scratch(shutil.copytree(shop.root, tmp_path / "copy"))
    assert str(copy.root) in copy.project.catalog().load_table("datasets.people").metadata_location


@pytest.mark.slow
def test_tables_that_were_written_with_a_misread_address_are_mended(tmp_path, monkeypatch):
    shop = many_orders(Scratch(tmp_path / "a#b").write(SHOP))
    with monkeypatch.context() as patch:
        patch.setattr(Warehouse, "location", Warehouse.url)
        shop.build("orders")
        shop.write(MORE).build("orders")
    built = shop.build("orders")
    assert (built.having("built"), rows_for_other_readers(shop, "datasets.orders")) == (set(), 294)
    assert "written anew with plain paths" in built.report.warnings[0]
    assert shop.write({"data/orders/3.csv": ORDERS + "2,2,6.00,paid\n"}).build("orders").report.warnings == ()
    assert rows_for_other_readers(shop, "datasets.orders") == 294


@pytest.mark.slow
def test_garbage_collection_is_turned_off_also_for_older_tables(shop, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(mirror, "_NO_GC", {})
        patch.setattr(store, "_REVISION", "")
        shop.build("orders")
    catalog = shop.project._workspace.store.mirror.catalog.open_in_pyiceberg()
    old = catalog.load_table("datasets.orders")
    assert "gc.enabled" not in old.properties
    assert shop.build().having("built") == {"people", "sales", "towns"}
    names = [name for space in catalog.list_namespaces() for name in catalog.list_tables(space)]
    assert [catalog.load_table(name).properties["gc.enabled"] for name in names] == ["false"] * 6
    assert catalog.load_table("datasets.orders").snapshots() == old.snapshots()
    idle = (
        "import sys, forge_dagster as f; f.Project.open('.').build(); print({'duckdb', 'pyiceberg'} & {*sys.modules})"
    )
    assert shop.shell(sys.executable, "-c", idle).stdout == "set()\n"


def test_a_newer_format_is_refused(built_shop):
    shop = built_shop
    with sqlite3.connect(shop.root / ".forge/ledger.db") as ledger:
        ledger.execute("INSERT INTO formats VALUES (99)")
    with pytest.raises(ForgeError, match=r"format 99.*Upgrade FORGE"):
        shop.build()
