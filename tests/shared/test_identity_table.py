"""On every kind of store, the Iceberg table `identity.Type` has the rows that a query gives."""

import pytest
from addresses import assert_addresses_agree, rows_at_address, table_at_address

from forge_dagster.ontology.objects.identity_table import _IdentityTable

KINDS = ["embedded", *(pytest.param(kind, marks=pytest.mark.shared) for kind in ("sql", "rest"))]
pytestmark = pytest.mark.parametrize("scratch", KINDS, indirect=True)

PEOPLE = {
    "forge.yaml": "name: t\nsources:\n  crm: {path: data/*.csv, mode: snapshot, columns: {id: bigint, size: bigint}}\n",
    "ontology/t.yaml": """
        object: P
        key: number
        properties: {number: {type: text}, email: {type: text}, size: {type: number, unit: kg}}
        identity: {keys: [email]}
        ---
        {mapping: crm, object: P@1, reads: crm, key: id, properties: {number: number, email: email, size: size}}
        ---
        {action: add, object: P@1, creates: true, parameters: {email: text}, set: {email: $email}}
        """,
}
IN_GRAMS = "{migration: P, to: 2, forward: {size: size * 1000}, backward: {size: size / 1000}}"


def deliver(scratch, number, *lines):
    others = [f"{n},N{n},{n}@x,1" for n in range(10, 40)]
    return scratch.write({f"data/{number}.csv": "\n".join(["id,number,email,size", *others, *lines]) + "\n"})


def objects_of(scratch, *records):
    assert_addresses_agree(scratch, "identity.P")
    by_record = dict(list(rows_at_address(scratch, "identity.P")))
    return [by_record.get(record) for record in records]


def test_it_follows_merges_splits_new_keys_and_created_objects(scratch):
    deliver(scratch.write(PEOPLE), 1, "1,A,a@x,1", "2,B,b@x,1", "3,C,c@x,1").build()
    assert objects_of(scratch, "crm:1", "crm:2", "crm:3") == ["A", "B", "C"]
    first_file = table_at_address(scratch, "identity.P").scan().plan_files()[0].file.file_path

    deliver(scratch, 2, "1,A,a@x,7", "2,B,b@x,1", "3,C,c@x,1").build()
    assert len(table_at_address(scratch, "identity.P").snapshots()) == 1

    deliver(scratch, 3, "1,A,a@x,7", "2,B,a@x,1", "3,D,c@x,1").build()
    assert objects_of(scratch, "crm:1", "crm:2", "crm:3") == ["A", "A", "D"]

    scratch.project.reject_match("P", "crm:1", "crm:2")
    created = f"action:add:{scratch.project.act('add', 'E', {'email': 'e@x'}).decision}"
    deliver(scratch, 4, "1,A,a@x,7", "2,B,a@x,1").build()
    assert objects_of(scratch, "crm:1", "crm:2", "crm:3", created) == ["A", "B", None, "E"]

    assert first_file in {task.file.file_path for task in table_at_address(scratch, "identity.P").scan().plan_files()}
    assert scratch.project.verify().ok
    catalog = scratch.project.catalog()
    [identifier] = catalog.list_tables("identity")
    assert len(catalog.load_table(identifier).scan().to_arrow()) == 33


def test_it_follows_a_branch_a_migration_and_a_rollback(scratch):
    deliver(scratch.write(PEOPLE), 1, "1,A,a@x,1", "2,B,a@x,1").release().switch("apart", new=True)
    [on_branch], [in_production] = (each.project.tables("identity.P").tables for each in (scratch, scratch.main))
    assert on_branch.address != in_production.address
    scratch.edit("ontology/t.yaml", "unit: kg", "unit: g").edit("ontology/t.yaml", "{keys: [email]}", "{}")
    scratch.write({"ontology/migration.yaml": IN_GRAMS}).build()
    assert (objects_of(scratch, "crm:2"), objects_of(scratch.main, "crm:2")) == (["B"], ["A"])

    scratch.commit()
    scratch.switch("main").git("merge", "-q", "apart")
    assert objects_of(scratch.release(), "crm:2") == ["B"]
    scratch.project.rollback()
    assert objects_of(scratch, "crm:2") == ["A"]
    deliver(scratch, 2, "1,A,a@x,1", "2,B,a@x,1", "3,C,a@x,1").build()
    assert objects_of(scratch, "crm:3") == ["A"]


def test_verify_finds_a_table_that_has_fallen_behind_and_a_full_build_mends_it(scratch, monkeypatch):
    deliver(scratch.write(PEOPLE), 1, "1,A,a@x,1").build()
    with monkeypatch.context() as patch:
        patch.setattr(_IdentityTable, "update", lambda _table, _context, previous: previous)
        deliver(scratch, 2, "1,A,a@x,1", "2,B,b@x,1").build()
    differing = [(each.name, each.missing) for each in scratch.project.verify().datasets if each.status != "equal"]
    assert differing == [("identity.P", 1)]
    scratch.build(full=True)
    assert objects_of(scratch, "crm:2") == ["B"]
