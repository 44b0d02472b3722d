"""What a released FORGE has stored opens whole. tests/support/keep_store.py adds the store of a new release."""

import json
import tarfile

import pytest
from addresses import assert_addresses_agree
from keep_store import KEPT, texts
from projects import Scratch

from forge_dagster.build import corrections
from forge_dagster.store.records import CORRECTION_COUNT

RELEASES = sorted(path.name.removesuffix(".tar.xz") for path in KEPT.glob("*.tar.xz") if "-" not in path.name)


def unpack(scratch, name):
    """Returns what the release read from its store, after checking that the same is read now."""
    with tarfile.open(KEPT / f"{name}.tar.xz") as files:
        files.extractall(scratch.root, filter="data")
    expected = json.loads((scratch.root / "expected.json").read_text())
    assert_holds(scratch, expected["tables"])
    return expected


def assert_holds(scratch, tables, **moment):
    for table, columns in tables.items():
        assert texts(scratch, table, columns, **moment) == columns, table


def test_there_is_a_kept_store_and_every_correction_is_counted():
    assert "1c22f2b" in RELEASES
    assert len(corrections.ALL) == CORRECTION_COUNT


@pytest.mark.parametrize("release", RELEASES)
def test_a_released_store_is_current_and_builds_on(scratch, release):
    expected = unpack(scratch, release)
    assert_holds(scratch, {"objects.Person": expected["first_people"]}, known_at=expected["first_run"])
    assert scratch.status() == {}
    assert {(each.status, each.reason) for each in scratch.build().values()} == {("current", "up to date")}
    assert_addresses_agree(scratch, "identity.Person", "identity.Part", "objects.Person")
    assert (scratch.project.verify().ok, [each.name for each in scratch.project.branches()]) == (True, ["trial"])
    scratch.edit("crm.csv", "Bonn", "Born").write({"orders/4.jsonl": '{"id": 99, "part": 1, "price": 1.25}\n'})
    assert {each.mode for each in scratch.build().values() if each.name in ("orders", "sales")} == {"incremental"}
    # The age of P2 is the last accepted one, which only the store has.
    people = "SELECT town, age FROM objects.Person WHERE number LIKE 'P%' ORDER BY number"
    for full in (False, True):
        scratch.build(full=full)
        assert scratch.rows(people) == [("Born", 30), ("Kiel", 41), ("Aalen", 52)]
        assert_addresses_agree(scratch, "identity.Person")
    assert len(scratch.project.catalog().load_table("datasets.orders").scan().to_arrow()) == 21


@pytest.mark.slow
@pytest.mark.parametrize("release", RELEASES)
def test_a_released_store_rolls_back_across_its_migration(scratch, release):
    expected = unpack(scratch, release)
    assert scratch.project.rollback().commit == scratch.project.releases()[-1].commit
    assert_holds(scratch, expected["before_release"])
    assert_addresses_agree(scratch, "identity.Part", "objects.Part")
    assert (scratch.status(), scratch.project.verify().ok) == ({}, True)
    assert scratch.project.catalog().load_table("objects.Part").scan().to_arrow()["weight"].to_pylist() in (
        [2.0, 0.75],
        [0.75, 2.0],
    )


@pytest.mark.slow
@pytest.mark.parametrize("branch", ["main", "trial"])
def test_a_released_store_gains_identity_tables_and_keeps_its_objects(scratch, branch):
    unpack(scratch, "1c22f2b")
    scratch = Scratch(scratch.root, branch)
    ledger = scratch.project._workspace.store.ledger
    before = ledger.head()
    assert scratch.project.tables().ok
    assert_addresses_agree(scratch, "identity.Person", "identity.Part")
    after = ledger.head()
    assert after.in_force == before.in_force
    assert all(
        (state.version, state.files) == (after.states[name].version, after.states[name].files)
        for name, state in before.states.items()
    )
    assert scratch.project.tables().ok
    assert ledger.last_entry_id() == after.entry


@pytest.mark.slow
@pytest.mark.parametrize("rolls_back", [False, True])
def test_the_next_build_mends_the_wrong_results_of_the_first_release_and_says_why(scratch, rolls_back):
    unpack(scratch, "1c22f2b-faults")
    if rolls_back:
        scratch.project.rollback()
    causes = {
        **dict.fromkeys(("widened", "revived"), "left the effect of a withdrawn delivery"),
        **dict.fromkeys(("due", "angles"), "may have missed a change between equal values"),
        **dict.fromkeys(("births", "holidays", "objects.Person"), "may have misread a date"),
        "staff": "may have quoted marked values",
        "checked": "may have misjudged gx_day",
    }
    stale = scratch.status()
    assert stale.keys() == {*causes, "halves"}
    assert [
        name for name, cause in causes.items() if f"an earlier release of FORGE {cause}" not in stale[name][1]
    ] == []

    build = scratch.build(ok=False)
    assert (build.having("failed"), build["sound"].reason) == ({"revived", "holidays"}, "up to date")
    assert [name for name in build.having("built") - {"halves"} if causes[name] not in build[name].reason] == []
    assert "forge source withdraw revived 1" in build["revived"].error
    assert "before the year 1" in build["holidays"].error
    assert ("Overflow" in (said := build.check("staff", "fits").detail), "7312" in said) == (True, False)
    assert not build.check("checked", "gx_day").passed
    mended = {
        "widened": {"n": ["7"]},
        "halves": {"half": ["3"]},
        "(FROM due WHERE id = '1')": {"due": ["2024-03-01"]},
        "(FROM angles WHERE id = '1')": {"y": ["-0.0"]},
        "births": {"day": ["1990-10-17"]},
        "objects.Person": {"born": ["1990-10-17"]},
    }
    assert_holds(scratch, mended)
    assert {name: status for name, (status, _) in scratch.status().items()} == dict.fromkeys(
        ("revived", "holidays"), "failed"
    )


@pytest.mark.slow
def test_a_store_from_before_the_first_release_opens_whole_and_builds_on(scratch):
    expected = unpack(scratch, "format-1")
    assert_holds(scratch, {"objects.Person": expected["first"]}, known_at=expected["run"])
    assert (scratch.project.verify().ok, [each.name for each in scratch.project.branches()]) == (True, ["trial"])
    scratch.edit("crm.csv", "Kiel", "Kehl").build()
    assert scratch.rows("SELECT town, age FROM objects.Person WHERE number = 'P2'") == [("Kehl", 42)]
    assert len(scratch.project.catalog().load_table("objects.Person").scan().to_arrow()) == scratch.value(
        "SELECT count(*) FROM objects.Person"
    )
    assert scratch.project.rollback().commit == scratch.project.releases()[-1].commit
