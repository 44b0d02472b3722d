"""A read with a role takes its rules from a cache, and never sees more than it would after compiling."""

import json

import pytest

from forge_dagster import ForgeError
from forge_dagster.build import compiler

STAFF = {
    "forge.yaml": "name: t\nsources:\n  staff: {path: staff/*.csv, columns: {id: bigint, pay: bigint}}\n",
    "staff/1.csv": "id,name,pay\n1,Ada,100\n",
    "transforms/staff.yaml": "markings: {pay: [hr]}",
    "transforms/yearly.sql": "SELECT id, name, pay * 12 AS amount FROM staff",
    "ontology/roles.yaml": "role: clerk\n---\nrole: manager\nmarkings: [hr]\n",
}
MASKED, VISIBLE = [(1, "Ada", None)], [(1, "Ada", 1200)]


def build_staff(scratch):
    scratch.write(STAFF).build()


@pytest.fixture
def staff(built):
    return built(build_staff)


@pytest.fixture
def compilations(monkeypatch):
    """Gains an item whenever a project is compiled."""
    calls, compile_project = [], compiler.compile_project

    def count(*arguments, **options):
        calls.append(arguments)
        return compile_project(*arguments, **options)

    monkeypatch.setattr(compiler, "compile_project", count)
    return calls


def seen_by(role, scratch, table="yearly", **moment):
    return scratch.rows(f"FROM {table} ORDER BY 1", role=role, **moment)


def test_after_a_build_no_role_compiles(staff, compilations):
    assert (seen_by("manager", staff), seen_by("clerk", staff), compilations) == (VISIBLE, MASKED, [])


def test_a_project_without_markings_compiles_for_the_first_read_only(scratch, compilations):
    scratch.write(STAFF).remove("transforms/staff.yaml").build()
    compilations.clear()
    assert ([seen_by("clerk", scratch) for _ in range(2)], len(compilations)) == ([VISIBLE, VISIBLE], 1)


def test_a_new_marking_and_a_withdrawn_right_count_before_any_build(staff):
    assert seen_by("manager", staff) == VISIBLE
    assert seen_by("manager", staff.edit("ontology/roles.yaml", "[hr]", "[  ]")) == MASKED
    assert seen_by("clerk", staff.write({"transforms/yearly.yaml": "markings: {name: [hr]}"})) == [(1, None, None)]


def test_a_removed_role_and_a_broken_project_are_refused(staff):
    assert seen_by("clerk", staff) == MASKED
    with pytest.raises(ForgeError, match='There is no role "clerk"'):
        seen_by("clerk", staff.edit("ontology/roles.yaml", "clerk", "other"))
    with pytest.raises(ForgeError, match="not valid SQL"):
        seen_by("other", staff.write({"transforms/new.sql": "SELEC 1"}))


def test_old_rules_do_not_cover_a_table_with_other_columns(staff, compilations):
    """As when another machine has built into a shared store."""
    staff.write({"transforms/joined.sql": "SELECT id, concat(*COLUMNS('^(name|bonus)$')) AS text FROM staff"}).build()
    cache = staff.root / ".forge/cache/access.json"
    old_rules = cache.read_bytes()
    staff.write({"staff/2.csv": "id,name,pay,bonus\n2,Bo,200,7\n"}).build()
    cache.write_bytes(old_rules)
    compilations.clear()
    assert (seen_by("clerk", staff, "joined"), len(compilations)) == ([(1, "Ada"), (2, "Bo7")], 1)


def test_rows_of_earlier_code_stay_masked(staff, compilations):
    first_run = staff.value("SELECT run FROM forge.runs LIMIT 1")
    staff.edit("transforms/yearly.sql", "pay * 12", "id * 12").project.check()
    compilations.clear()
    assert (seen_by("clerk", staff), compilations) == (MASKED, [])
    staff.build()
    assert (seen_by("clerk", staff), seen_by("clerk", staff, known_at=first_run)) == ([(1, "Ada", 12)], MASKED)


def test_production_keeps_the_rules_of_its_release(staff):
    staff.release()
    assert seen_by("clerk", staff) == MASKED
    staff.edit("ontology/roles.yaml", "role: clerk", "role: clerk\nmarkings: [hr]").project.check()
    assert seen_by("clerk", staff) == MASKED


@pytest.mark.parametrize("damage", ["cut off", "incomplete", "of another FORGE"])
def test_a_cache_that_cannot_be_trusted_is_made_again(staff, damage):
    cache = staff.root / ".forge/cache/access.json"
    content = json.loads(cache.read_text())
    if damage == "incomplete":
        del content["rules"]["marks"]
    elif damage == "of another FORGE":
        content = {"code": "other", "rules": content["rules"] | {"marks": []}}
    cache.write_text(json.dumps(content)[: 50 if damage == "cut off" else None])
    assert seen_by("clerk", staff) == MASKED


def test_no_cache_keeps_the_text_of_a_roles_query(staff):
    assert staff.rows("FROM yearly WHERE name = 'Zora'", role="clerk") == []
    assert [file.name for file in (staff.root / ".forge/cache").glob("*.json") if "Zora" in file.read_text()] == []
