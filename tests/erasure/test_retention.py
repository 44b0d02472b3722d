"""The setting `keep`: what `forge maintain` removes, and what it has to leave."""

import pytest
from addresses import table_at_address
from planted import TWO_PEOPLE, holders
from projects import ORDERS, SHOP, TOTAL, TOWN

from forge_dagster import ForgeError
from forge_dagster.services.session import open_session


def keep(scratch, period="0s"):
    return scratch.edit("forge.yaml", "name: shop", f"name: shop\nkeep: {{states: {period}}}")


def deliver(scratch, number):
    files = {
        f"data/orders/{number:03}x.csv": ORDERS + f"1,1,{number}.00,paid\n",
        "transforms/parameters.yaml": f"rate: {number}\nunused: 5\n",
    }
    return scratch.write(files).build().report.run


def shop_with_history(scratch):
    scratch.write({**SHOP, "ontology/town.yaml": TOWN}).remove("data/orders/1.csv")
    for number in range(1, 5):
        deliver(scratch, number)


def runs(scratch):
    return [run for (run,) in scratch.rows("SELECT run FROM forge.runs GROUP BY run ORDER BY min(started_at)")]


@pytest.mark.slow
def test_nothing_goes_without_the_setting_or_within_its_period(built):
    scratch = built(shop_with_history)
    assert scratch.project.maintain().expired_states == 0
    assert keep(scratch, "1d").project.maintain().expired_states == 0
    assert scratch.value(TOTAL, known_at=runs(scratch)[0]) == 1


@pytest.mark.slow
def test_earlier_states_of_datasets_go_and_the_history_of_objects_stays(built):
    scratch = keep(built(shop_with_history))
    first = runs(scratch)[0]
    report = scratch.project.maintain()
    [towns] = [each for each in report.sizes if each.name == "towns"]
    assert (towns.states, towns.earlier_bytes) == (1, 0)
    assert towns.current_bytes > 0
    with pytest.raises(ForgeError, match="forge maintain has removed"):
        scratch.value(TOTAL, known_at=first)
    assert scratch.value("SELECT total FROM objects.Town", known_at=first) == 1
    assert scratch.value("SELECT count(*) FROM raw.orders", known_at=first) == 1
    assert scratch.value("SELECT count(*) FROM history.orders") == 4
    assert "004x.csv" in scratch.forge("trace", "Town", "Bonn", "total").stdout
    scratch.forge("show", "Town", "Bonn")
    table = table_at_address(scratch, "towns")
    assert [table.scan(snapshot_id=each.snapshot_id).to_arrow().num_rows for each in table.snapshots()] == [1]
    assert scratch.status() == {}
    scratch.forge("verify")
    deliver(scratch, 5)
    assert scratch.value(TOTAL) == 25


@pytest.mark.slow
def test_a_stale_dataset_keeps_what_it_was_built_from(built):
    scratch = keep(built(shop_with_history))
    for number in (7, 8):
        scratch.write({f"data/orders/00{number}x.csv": ORDERS + f"1,1,{number}.00,paid\n"}).build("sales")
    scratch.project.maintain()
    assert "004x.csv" in scratch.forge("trace", "Town", "Bonn", "total").stdout
    scratch.forge("verify")
    scratch.build()
    assert scratch.value(TOTAL) == 32


@pytest.mark.slow
def test_a_running_reader_keeps_its_files(built):
    scratch = keep(built(shop_with_history))
    with open_session(scratch.project._workspace, None) as session:
        query = session.tables.queries["towns"]()
        deliver(scratch, 5)
        assert "still reading" in scratch.forge("maintain").stderr
        assert session.engine.value(f"SELECT total FROM ({query})") == 16
    assert scratch.project.maintain().removed_files > 0


@pytest.mark.slow
def test_a_rollback_and_a_branch_keep_theirs(scratch):
    keep(scratch.write({**SHOP, ".gitignore": ".forge\ndata\n"})).release()
    scratch.edit("transforms/parameters.yaml", "rate: 1", "rate: 2").release()
    scratch.switch("idea", new=True).write({"transforms/more.sql": "FROM towns"}).commit()
    scratch.build()
    scratch.switch("main")
    for number in (2, 3):
        scratch.write({f"data/orders/{number}.csv": ORDERS + f"1,1,{number}.00,paid\n"}).build()
    assert scratch.project.maintain().expired_states > 0
    assert scratch.switch("idea").value(TOTAL) == 48
    scratch.switch("main").forge("rollback")
    assert scratch.value(TOTAL) == 24


def test_an_erasure_works_after_states_have_expired(scratch):
    files = {**TWO_PEOPLE, "data/1.csv": TWO_PEOPLE["data/1.csv"] + "3,Wobblecombe\n"}
    scratch.source("path: data/*.csv, mode: snapshot", files).edit("forge.yaml", "name: t", "name: shop").build()
    keep(scratch).write({"data/2.csv": "id,name\n1,Quillfeather\n2,Voss-Ott\n"}).build()
    assert scratch.project.maintain().expired_states > 0
    assert scratch.project.erase("Person", "1", reason="Request").warnings == ()
    assert holders(scratch.root / ".forge", "Quillfeather") == []
    assert "raw rows may stay" in scratch.project.erase("Person", "3", dry_run=True).warnings[0]
    scratch.forge("verify")
