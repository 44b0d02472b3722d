"""What every kind of store must do alike."""

import shutil
import subprocess
from collections import Counter

import pytest
from projects import BIN, MANY, MORE, ORDERS, TOTAL, TOWN, Scratch

from forge_dagster import ForgeError

KINDS = ["embedded", *(pytest.param(kind, marks=pytest.mark.shared) for kind in ("sql", "rest"))]
pytestmark = pytest.mark.parametrize("scratch", KINDS, indirect=True)


def assert_iceberg_agrees(project, *tables):
    catalog = project.project.catalog()
    for table in tables:
        [name] = (each for each in catalog.list_tables(table.split(".")[0]) if ".".join(each).lower() == table.lower())
        both = (
            catalog.load_table(name).scan().to_arrow(),
            project.project.query(f"FROM {table.removeprefix('datasets.')}"),
        )
        assert Counter(map(str, both[0].to_pylist())) == Counter(map(str, both[1].to_pylist()))


def test_deliveries_decisions_and_both_time_axes(shop):
    first = shop.write({**MANY, "ontology/town.yaml": TOWN, "transforms/areas.csv": "town\nBonn\n"}).build().report.run
    assert shop.build().having("built") == set()
    decision = shop.write(MORE).project.act("note", "Bonn").decision
    assert shop.status().keys() == {"orders", "sales", "towns", "objects.Town"}
    assert shop.build()["sales"].mode == "incremental"
    assert shop.rows("SELECT name, total, note FROM objects.Town ORDER BY 1") == [
        ("Bonn", 5, "seen"),
        ("Kiel", 5, None),
    ]
    assert shop.value(TOTAL, known_at=first) == 24
    assert "data/orders/2.csv" in str(shop.project.trace("Town", "Kiel", "total"))
    shop.project.undo(decision)
    shop.project.withdraw("orders", "data/orders/2.csv")
    shop.edit("forge.yaml", "decimal(12,2)", "decimal(14,3)").edit("transforms/sales.sql", "id,", "id, status,").build()
    assert shop.rows("SELECT sum(total), max(note) FROM objects.Town") == [(24, None)]
    assert_iceberg_agrees(shop, "raw.orders", "datasets.orders", "datasets.sales", "objects.Town")
    assert shop.project.verify().ok


def test_steps_side_by_side(shop, monkeypatch):
    monkeypatch.setattr("forge_dagster.build.scheduler.MIN_BYTES", 0)
    copies = {f"transforms/{name}.sql": "FROM sales" for name in "abc"}
    shop.write({**MANY, **copies}).build()
    assert shop.write(MORE).build().having("built") >= set("abc")
    assert [shop.rows(f"FROM {name} ORDER BY ALL") for name in "abc"] == [shop.rows("FROM sales ORDER BY ALL")] * 3
    assert_iceberg_agrees(shop, "datasets.a", "datasets.c")
    assert shop.project.verify().ok


def test_a_bad_file_and_an_abort_leave_the_last_state(shop):
    shop.build()
    error = shop.write({"data/orders/2.csv": ORDERS + "5,1,a\0b,paid\n"}).build(ok=False)["orders"].error
    assert "data/orders/2.csv" in error
    assert shop.status()["orders"][0] == "failed"
    assert (
        "rejected by range"
        in shop.write({"data/orders/2.csv": ORDERS + "5,1,-1,paid\n"}).build(ok=False)["sales"].error
    )
    assert shop.value(TOTAL) == 24
    shop.write({"data/orders/2.csv": ORDERS + "5,1,1,paid\n"}).build()
    assert shop.rows(f"SELECT ({TOTAL}), count(*), count(error) FROM forge.deliveries") == [(25, 5, 1)]


def test_a_branch_a_release_and_a_rollback(shop):
    shop.write(MANY).release().switch("double", new=True).edit(
        "transforms/parameters.yaml", "rate: 1", "rate: 2"
    ).commit()
    assert [each.name for each in shop.project.diff().datasets] == ["towns"]
    assert (shop.value(TOTAL), shop.main.value(TOTAL)) == (48, 24)
    assert_iceberg_agrees(shop, "datasets.towns")
    assert_iceberg_agrees(shop.main, "datasets.towns")
    [branch] = shop.project.branches()
    assert branch.bytes > 0
    shop.switch("main").git("merge", "-q", "double")
    shop.release().project.delete_branch("double")
    shutil.rmtree(shop.root / ".forge/cache")
    shop.write(MORE).build()
    assert shop.value(TOTAL) == 20
    shop.project.rollback()
    assert shop.value(TOTAL) == 24
    shop.build()
    assert (shop.value(TOTAL), len(shop.project.releases())) == (10, 3)
    assert_iceberg_agrees(shop, "datasets.towns", "datasets.sales")


def test_upkeep_and_a_backup_that_is_an_embedded_store(shop, tmp_path):
    first = shop.write(MANY).build().report.run
    shop.write(MORE).build()
    warehouse, orphan = shop.project._workspace.store.warehouse, f"datasets/sales/data/{'0' * 20}.parquet"
    (warehouse.folder / "draft").write_text("x")
    warehouse.publish_as(warehouse.folder / "draft", orphan)
    assert "sales" in shop.project.maintain().compacted
    assert warehouse.size(orphan) is None
    assert_iceberg_agrees(shop, "datasets.sales")
    assert (
        shop.project.backup(tmp_path / "restored/.forge").copied
        > shop.project.backup(tmp_path / "restored/.forge").copied
    )
    restored = Scratch(tmp_path / "restored").write({"forge.yaml": "name: shop"})
    assert (restored.value(TOTAL), restored.value(TOTAL, known_at=first)) == (10, 24)
    [file] = shop.project._workspace.store.ledger.head().states["towns"].files
    warehouse.remove([file.path])
    assert [(each.fault, each.holds) for each in shop.project.verify("towns").files] == [("missing", "towns")]
    with pytest.raises(ForgeError, match="Run forge verify"):
        shop.value(TOTAL)
    shop.build("towns", full=True)
    assert shop.value(TOTAL) == 10


def test_two_first_builds_at_once_take_each_file_once(shop, tmp_path):
    other = shutil.copytree(shop.root, tmp_path / "other") if hasattr(shop, "site") else shop.root
    builds = [
        subprocess.Popen([BIN / "forge", "build"], cwd=each, stdout=subprocess.DEVNULL) for each in (shop.root, other)
    ]
    assert [each.wait(200) for each in builds] == [0, 0]
    assert shop.rows(f"SELECT ({TOTAL}), count(*), count(DISTINCT run) FROM forge.runs") == [(24, 6, 1)]
    assert shop.value("SELECT count(*) FROM raw.orders") == 3
