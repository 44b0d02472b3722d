"""A store of each released format opens whole. `python tests/store/test_kept.py FOLDER` keeps one of today's.

Run that once, when a format is released, and never for an older one.
"""

import json
import shutil
import sys
import tarfile
from pathlib import Path

import pytest

KEPT = Path(__file__).with_name("kept")
TABLES = (
    *("raw.crm", "history.teams", "signups", "objects.Person", "statements.Person", "identity.Person", "links.staff"),
    *(f"forge.{name}" for name in ("runs", "deliveries", "quarantine", "rejects", "reviews", "merges", "decisions")),
)


def texts(project, table, columns=None, **moment):
    picks = ", ".join(f'"{name}"' for name in columns) if columns else "*"
    return project.project.query(f"SELECT COLUMNS(*)::TEXT FROM (SELECT {picks} FROM {table}) ORDER BY ALL", **moment)


@pytest.mark.parametrize("archive", sorted(KEPT.glob("*.tar.xz")), ids=lambda each: each.name)
def test_a_kept_store_opens_whole_and_builds_on(scratch, archive):
    with tarfile.open(archive) as files:
        files.extractall(scratch.root, filter="data")
    expected = json.loads((scratch.root / "expected.json").read_text())
    for table, columns in expected["tables"].items():
        assert texts(scratch, table, columns).to_pydict() == columns, table
    assert (
        texts(scratch, "objects.Person", expected["first"], known_at=expected["run"]).to_pydict() == expected["first"]
    )
    assert (scratch.project.verify().ok, [each.name for each in scratch.project.branches()]) == (True, ["trial"])
    scratch.edit("crm.csv", "Kiel", "Kehl").build()
    assert scratch.rows("SELECT town, age FROM objects.Person WHERE number = 'P2'") == [("Kehl", 42)]
    assert len(scratch.project.catalog().load_table("objects.Person").scan().to_arrow()) == scratch.value(
        "SELECT count(*) FROM objects.Person"
    )
    assert scratch.project.rollback().commit == scratch.project.releases()[-1].commit


def keep(folder):
    from office import OFFICE
    from projects import Scratch

    from forge_dagster.store import migrations

    office = (
        Scratch(folder).write(OFFICE).edit("forge.yaml", "teams.csv, mode", "teams.csv, key: [code], mode").release()
    )
    run = office.value("SELECT min(run) FROM forge.runs")
    office.project.act("birthday", "P2", {"age": 42}, reason="She called")
    office.project.undo(office.project.confirm_match("Person", "crm:2", "web:1"))
    office.project.resolve_conflict(office.value("SELECT id FROM forge.conflicts"), choose="T2", reason="Moved")
    office.edit("teams.csv", "Sales", "Trade").edit("crm.csv", "Ulm", "Aalen").edit(
        "transforms/signups.sql", "99", "98"
    )
    office.release().switch("trial", new=True).write({"transforms/t.sql": "SELECT 1 AS n"}).build()
    office.remove("transforms/t.sql").switch("main")
    tables = {table: texts(office, table).to_pydict() for table in TABLES}
    first = texts(office, "objects.Person", known_at=run).to_pydict()
    office.write({"expected.json": json.dumps({"tables": tables, "run": run, "first": first})})
    for derived in (".git", ".forge/cache"):
        shutil.rmtree(office.root / derived)
    KEPT.mkdir(exist_ok=True)
    with tarfile.open(KEPT / f"format-{migrations.present()}.tar.xz", "w:xz") as archive:
        archive.add(office.root, ".")


if __name__ == "__main__":
    sys.path.insert(0, str(Path(__file__).parents[1]))
    keep(Path(sys.argv[1]))
