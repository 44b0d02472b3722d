import json
import shutil
import sqlite3
from contextlib import closing

import pytest
from parts import declare_parts
from projects import ORDERS, SHOP, TOTAL, Scratch
from things import deliver

from forge_dagster import ForgeError
from forge_dagster.store.iceberg.mirror import KEPT_SNAPSHOTS
from forge_dagster.store.ledger import migrations


def grown(shop, builds):
    shop.write({"data/orders/0.csv": ORDERS + "".join(f"{n},1,1.00,paid\n" for n in range(10, 300))})
    runs = [
        shop.write({f"data/orders/{n}.csv": ORDERS + f"{n + 10},2,{n}.00,paid\n"}).build().report.run
        for n in range(2, builds + 2)
    ]
    return {run: shop.rows("FROM sales ORDER BY ALL", known_at=run) for run in runs}


def grown_twice(scratch):
    grown(scratch.write(SHOP), 2)


def stored(scratch, pattern):
    return sorted((scratch.root / ".forge/warehouse").glob(pattern))


@pytest.mark.slow
def test_maintain_keeps_every_state_and_removes_only_leftovers(shop):
    known = grown(shop, KEPT_SNAPSHOTS + 2)
    shop.release().switch("trial", new=True).write({"transforms/own.sql": "FROM towns"}).build()
    tables = set(stored(shop, "**/*.parquet"))
    leftovers = [
        stored(shop, f"{top}/data")[0] / f"{'0' * 20}.parquet" for top in ("datasets/sales", "branches/*/*/own")
    ]
    foreign = leftovers[0].with_name("mine.parquet")
    for path in (*leftovers, foreign):
        path.write_text("x")
    metadata = len(stored(shop, "datasets/sales/metadata/*"))
    report = json.loads(shop.forge("maintain", "--json").stdout)
    assert set(report["compacted"]) == {"raw.orders", "orders", "sales"}
    assert tables | {foreign} <= set(stored(shop, "**/*.parquet"))
    assert not any(path.exists() for path in leftovers)
    assert len(stored(shop, "datasets/sales/metadata/*")) < metadata
    main = shop.switch("main")
    assert {run: main.rows("FROM sales ORDER BY ALL", known_at=run) for run in known} == known
    assert not main.build().having("built")
    table = main.project.catalog().load_table("datasets.sales")
    summary = table.current_snapshot().summary
    assert (summary["total-data-files"], summary["total-delete-files"], summary["forge.run"]) == (
        "1",
        "0",
        [*known][-1],
    )
    assert {len(table.scan(snapshot_id=each.snapshot_id).to_arrow()) for each in table.snapshots()} == {292}
    again = main.project.maintain()
    assert (again.compacted, again.removed_files) == ((), 0)
    assert main.write({"data/orders/99.csv": ORDERS + "12,2,0.00,open\n"}).build()["towns"].mode == "incremental"
    assert main.project.verify().ok


@pytest.mark.slow
def test_compacted_objects_keep_their_history_and_can_be_rolled_back(scratch):
    parts, rows = declare_parts(scratch), "id,name,kg,grade,since " + " ".join(f"{n},p,1,a," for n in range(40))
    rows = rows.replace("a,", "a,2020-01-01")
    deliver(parts, erp=rows).release()
    for weight in (2, 3):
        deliver(parts, erp=rows.replace(" 1,p,1", f" 1,p,{weight}")).build()
    stated = parts.rows("FROM statements.Part ORDER BY ALL")
    assert {"objects.Part", "records.Part"} <= set(parts.project.maintain().compacted)
    assert (parts.status(), parts.rows("FROM statements.Part ORDER BY ALL")) == ({}, stated)
    assert parts.project.trace("Part", 1, "weight").origins[0]["line"] == 3
    parts.edit("ontology/t.yaml", "weight: kg,", "weight: {sql: kg::INT * 2},").release().project.rollback()
    deliver(parts, erp=rows).build()
    assert (parts.value("SELECT sum(weight) FROM objects.Part"), parts.project.verify().ok) == (40, True)


@pytest.mark.parametrize("folder", ["raw/orders", "datasets/sales"])
@pytest.mark.parametrize("fault", ["missing", "damaged"])
def test_verify_finds_a_bad_file_and_a_full_build_replaces_it(built_shop, folder, fault):
    shop = built_shop
    [file] = stored(shop, f"{folder}/data/*")
    content = bytearray(file.read_bytes())
    content[30] ^= 1
    if fault == "missing":
        file.unlink()
    else:
        file.write_bytes(content)
    assert f"{fault}: {folder}/data/{file.name}" in shop.forge("verify", status=1).stdout
    assert shop.project.verify("people").ok
    if fault == "missing":
        assert "forge verify" in shop.forge("query", "FROM sales, orders", status=1).stderr
    shop.build(full=True)
    assert (shop.value(TOTAL), shop.project.verify("orders", "sales").ok) == (24, True)
    assert [each.current for each in shop.project.verify().files] == [False]


def test_damage_is_neither_compacted_nor_backed_up(built, tmp_path):
    shop = built(grown_twice)
    [kept, *_] = stored(shop, "deliveries/*/*")
    kept.write_text("other")
    for file in stored(shop, "datasets/sales/data/*"):
        file.write_bytes(file.read_bytes().replace(b"DuckDB", b"DuckDb"))
    assert shop.project.maintain().skipped == ("sales",)
    assert any(each.holds.startswith("the delivery data/") for each in shop.project.verify().files)
    with pytest.raises(ForgeError, match="missing or damaged, so the copy is not made"):
        shop.project.backup(tmp_path / "backup")


@pytest.mark.slow
def test_a_backup_restores_everything_but_branches(scratch, tmp_path):
    parts, backup = declare_parts(scratch).release(), tmp_path / "backup"
    first = parts.project.releases()[0].run
    parts.switch("trial", new=True).write({"transforms/own.sql": "FROM erp"}).build()
    parts.remove("transforms/own.sql").switch("main").forge("backup", str(backup))
    parts.project.act("weigh", 1, {"kg": 4})
    parts.build()
    report = parts.project.backup(backup)
    assert 0 < report.copied < report.files
    stated = parts.rows("FROM statements.Part ORDER BY ALL")
    shutil.rmtree(parts.root / ".forge")
    shutil.copytree(backup, parts.root / ".forge")
    assert not parts.remove("erp.csv").build().having("built")
    assert (parts.rows("FROM statements.Part ORDER BY ALL"), parts.project.branches()) == (stated, ())
    assert parts.rows("weights", known_at=first) == [(1, 3), (2, 0.5)]
    assert len(parts.project.catalog().load_table("objects.Part").scan().to_arrow()) == 2
    assert parts.project.verify().ok
    other = Scratch(tmp_path / "other").source("path: s.csv", {"s.csv": "v\n1\n"})
    other.build()
    for folder, said in (
        (backup, "another store"),
        (parts.root, "something else"),
        (parts.root / ".forge", "something else"),
    ):
        with pytest.raises(ForgeError, match=said):
            other.project.backup(folder)


def test_a_lost_ledger_is_not_replaced_by_an_empty_one(built_shop):
    shop = built_shop
    shop.remove(".forge/ledger.db")
    assert "ledger.db is missing" in shop.forge("build", status=1).stderr


def test_a_lost_or_damaged_catalog_is_made_again(shop):
    shop.build()
    shop.write({".forge/catalog.db": "no database" * 99, "data/orders/2.csv": ORDERS + "4,1,1.00,paid\n"})
    assert "delete it" in shop.forge("build", status=1).stderr
    shop.remove(".forge/catalog.db").build()
    shutil.rmtree(stored(shop, "datasets/towns/metadata")[0])
    shop.write({"data/orders/3.csv": ORDERS + "5,1,1.00,paid\n"}).build()
    catalog = shop.project.catalog()
    assert [len(catalog.load_table(f"datasets.{name}").scan().to_arrow()) for name in ("people", "towns")] == [2, 2]


def test_a_copy_never_writes_into_the_original(built, tmp_path):
    def files():
        return {path: path.stat().st_mtime_ns for path in shop.root.rglob("*")}

    shop = built(grown_twice).release()
    before, copy = files(), Scratch(shutil.copytree(shop.root, tmp_path / "copy"))
    copy.project.maintain()
    copy.write({"data/orders/9.csv": ORDERS + "1,1,5.00,paid\n"}).edit(
        "transforms/parameters.yaml", "rate: 1", "rate: 2"
    )
    copy.release().project.rollback()
    copy.build()
    copy.project.maintain()
    assert files() == before
    shutil.rmtree(shop.root)
    assert len(copy.project.catalog().load_table("datasets.sales").scan().to_arrow()) == 292


def test_an_older_format_is_migrated_whole_or_not_at_all(built_shop, monkeypatch):
    def widen(connection):
        connection.exec_driver_sql("ALTER TABLE runs ADD COLUMN note TEXT")

    def formats(name):
        with closing(sqlite3.connect(shop.root / ".forge" / name)) as ledger:
            return [version for (version,) in ledger.execute("SELECT version FROM formats")]

    shop = built_shop
    steps, start = migrations.STEPS, formats("ledger.db")
    monkeypatch.setattr(migrations, "STEPS", [*steps, widen, widen])
    with pytest.raises(ForgeError, match="duplicate column"):
        shop.value(TOTAL)
    assert formats("ledger.db") == start
    monkeypatch.setattr(migrations, "STEPS", [*steps, widen])
    assert not shop.build().having("built")
    assert (formats("ledger.db"), formats(f"ledger.format-{start[0]}.db")) == ([*start, start[0] + 1], start)
    monkeypatch.undo()
    for command in ("build", "maintain", "status"):
        assert "Upgrade FORGE" in shop.forge(command, status=2).stderr
