import re
import shutil
import textwrap

import pytest
from parts import ERP, PARTS, TO_GRAMS, change, declare_parts, in_grams, migrate
from things import HR, declare, declare_staff, deliver

from forge_dagster import ForgeError

LOCK = "ontology/versions.lock"


def build_parts(scratch):
    declare_parts(scratch).build()


@pytest.fixture
def parts(built):
    return built(build_parts)


def versions(scratch):
    return re.findall(r"^  (\d+):", (scratch.root / LOCK).read_text(), re.MULTILINE)


def test_the_newest_version_is_rewritten_until_it_is_built(scratch):
    declare(scratch, PARTS, erp=ERP)
    with pytest.raises(ForgeError, match="out of date for Part@1"):
        scratch.project.check(locked=True)
    scratch.project.check()
    change(scratch, "name: {type: text}", "name: {type: text, required: true}").build()
    assert versions(scratch) == ["1"]
    change(scratch, "  grade:", "  colour: {type: text}\n  grade:").project.check()
    change(scratch, "colour", "color").project.check()
    assert versions(scratch) == ["1", "2"]
    assert "colour" not in (scratch.root / LOCK).read_text()
    change(scratch, "  color: {type: text}\n", "").project.check()
    assert versions(scratch) == ["1"]
    assert not scratch.project.check(locked=True)


def test_the_store_restores_a_lock_that_is_lost_or_was_rewritten_elsewhere(parts, tmp_path):
    elsewhere = type(parts)(shutil.copytree(parts.root, tmp_path / "clone", ignore=shutil.ignore_patterns(".forge")))
    change(elsewhere, "  grade:", "  colour: {type: text}\n  grade:").project.check()
    assert versions(elsewhere) == ["1"]
    shutil.copytree(elsewhere.root / "ontology", parts.root / "ontology", dirs_exist_ok=True)
    parts.project.status()
    parts.build()
    written = (parts.root / LOCK).read_text()
    assert versions(parts) == ["1", "2"]
    parts.remove(LOCK).build()
    assert (parts.root / LOCK).read_text() == written
    assert parts.project.query('FROM objects."Part@1"').column_names == ["number", "name", "weight", "grade"]
    parts.write({LOCK: "<<<<<<< HEAD\nPart: {2: {}}\n"})
    assert "Restore the file" in parts.errors()[0]


@pytest.mark.parametrize(
    ("old", "new", "said"),
    [
        ("  name: {type: text}\n", "", "name is removed"),
        ("name: {type: text}", "name: {type: enum, values: [bolt, nut]}", "name is enum, and was text"),
        ("name: {type: text}", "name: {type: text, required: true}", "name has become required"),
        ("  grade:", "  code: {type: text, required: true, derived: name}\n  grade:", "code is new and required"),
        ("key: number", "key: name", "the key is name, and was number"),
        ("unit: kg", "unit: g", "weight is in g, and was in kg"),
        ("b: Good", "b: Scrap", "grade has a new meaning for b"),
    ],
)
def test_an_incompatible_change_is_named_with_a_migration_that_builds(parts, old, new, said):
    change(change(parts, old, new), "object: Part\nreads", "object: Part@1\nreads")
    [error] = parts.errors()
    assert f"Version 2 of Part needs a migration: {said}." in error
    assert versions(parts) == ["1"]
    migrate(parts, textwrap.dedent(error.partition("\n\n")[2])).build()
    assert parts.rows("weights") == [(1, 3), (2, 0.5)]
    assert parts.project.verify().ok


@pytest.mark.slow
def test_a_migration_carries_history_edits_and_what_stands_in_for_a_refused_row(parts):
    parts.project.act("weigh", 1, {"kg": 4}, valid_from="2022-01-01", reason="Weighed")
    before = deliver(parts, erp=ERP.replace("0.5", "-1")).build().report.run
    change(change(parts, "unit: kg", "unit: g"), "weight: kg", "weight: {column: kg, unit: kg}")
    migrate(parts, TO_GRAMS).build()
    weights = "SELECT weight FROM objects.Part ORDER BY number"
    assert parts.rows(weights) == [(4000,), (500,)]
    assert parts.rows(weights, valid_at="2020-06-01") == [(2000,), (500,)]
    assert parts.rows(weights, known_at=before) == [(4,), (0.5,)]
    edit = "SELECT value, reason, known_to IS NULL FROM statements.Part WHERE decision = 1 ORDER BY known_from"
    assert parts.rows(edit) == [("4.0", "Weighed", False), ("4000.0", "Weighed", True)]
    parts.project.act("weigh", 2, {"kg": 1})
    parts.build(full=True)
    assert parts.rows(weights) == [(4000,), (1000,)]


def test_a_migration_keeps_the_order_in_which_values_arrived(scratch):
    ontology = """
        {object: P, key: k, properties: {k: {type: text}, name: {type: text}}}
        ---
        {mapping: a, object: P, reads: a, key: k, properties: {k: k, name: n}}
        ---
        {mapping: b, object: P, reads: b, key: k, properties: {k: k, name: n}}
        """
    declare(scratch, ontology, a="k,n 1,old", b="k,n 2,other").build()
    deliver(scratch, b="k,n 1,new").build()
    migrate(
        change(scratch, "name:", "label:"), "{migration: P, to: 2, forward: {label: name}, backward: {name: label}}"
    )
    scratch.build()
    assert scratch.rows("FROM objects.P") == [("1", "new")]


@pytest.mark.slow
def test_old_versions_follow_todays_data_over_several_steps_also_into_transforms(parts):
    in_grams(parts).write({"transforms/old.sql": 'SELECT sum(weight) AS kg FROM objects."Part@1"'}).build()
    change(parts, "  weight: {type: number, unit: g, min: 0}", "  grams: {type: integer}")
    migrate(parts, TO_GRAMS, "{migration: Part, to: 3, forward: {grams: weight}, backward: {weight: grams}}").build()
    build = deliver(parts, erp=f"{ERP} 3,pin,0.25,a,2020-01-01 4,dust,0.0001,a,2020-01-01").build()
    assert parts.rows("SELECT grams FROM objects.Part ORDER BY number") == [(3000,), (500,), (250,)]
    assert build.check("objects.Part", "valid_erp").sample[0]["reason"] == "this is not a valid integer"
    assert parts.rows("weights") == [(1, 3), (2, 0.5), (3, 0.25)]
    assert parts.value("FROM old") == 3.75
    assert parts.value("""SELECT weight FROM objects."Part@2"(valid_at := '2020-06-01') WHERE number = 1""") == 2000
    assert parts.project.trace("Part", 3, "grams").origins == [{"source": "erp", "file": "erp.csv", "line": 5}]
    assert parts.project.impact("erp.kg").queries == ["weights"]


@pytest.mark.parametrize(
    ("old", "new", "migration", "said"),
    [
        ("unit: kg, min: 0", "unit: g, max: 2500", TO_GRAMS, "1 record, such as erp:1 (weight 3000.0): this is above"),
        ("unit: kg", "unit: g", TO_GRAMS, "The mapping erp still gives weight in its old form"),
        (
            "name: {type: text}",
            "name: {type: text, required: true}",
            """{migration: Part, to: 2, forward: {name: "nullif(name, 'nut')"}}""",
            "1 object, such as 2 (name): name is required",
        ),
        (
            "key: number",
            "key: name",
            """{migration: Part, to: 2, forward: {name: "'x'"}}""",
            "another one gets the same key",
        ),
        (
            "name: {type: text}",
            "name: {type: text, description: x}",
            "{migration: Part, to: 2, backward: {weight: name}}",
            "Part@1 cannot be read after the migration",
        ),
    ],
)
def test_a_failed_migration_changes_nothing(parts, old, new, migration, said):
    before = parts.rows("FROM objects.Part ORDER BY 1"), parts.rows("FROM statements.Part ORDER BY ALL")
    build = migrate(change(parts, old, new), migration).build(ok=False)
    assert said in build["objects.Part"].error
    assert (parts.rows("FROM objects.Part ORDER BY 1"), parts.rows("FROM statements.Part ORDER BY ALL")) == before
    change(parts, new, old).remove("ontology/migrations.yaml").build()
    assert versions(parts) == ["1"]
    assert parts.rows("FROM statements.Part ORDER BY ALL") == before[1]


def test_a_migration_that_an_edit_does_not_survive_fails(parts):
    parts.project.act("weigh", 1, {"kg": 50})
    change(in_grams(parts), "unit: g, min: 0", "unit: g, max: 9000")
    assert "that decision 1 set no longer fits" in parts.build(ok=False)["objects.Part"].error
    parts.project.undo(1)
    parts.build()


NAMES = """
    object: P
    key: k
    properties: {k: {type: integer}, first: {type: text}, last: {type: text}, vat: {type: text}}
    identity: {keys: vat}
    ---
    {mapping: a, object: P@1, reads: a, key: k, properties: {k: k, first: first, last: last, vat: vat}}
    ---
    {action: first, object: P@1, parameters: {to: text}, set: {first: $to}}
    ---
    {action: last, object: P@1, parameters: {to: text}, set: {last: $to}}
    """
JOINED = """
    migration: P
    to: 2
    forward: {name: "first || ' ' || last"}
    backward: {first: "split_part(name, ' ', 1)", last: "split_part(name, ' ', 2)"}
    """


@pytest.mark.slow
def test_a_property_made_from_several_takes_the_edits_in_force_and_the_latest_sources(scratch):
    declare(scratch, NAMES, a="k,first,last,vat 1,Ada,Love, 2,Al,Old,").build()
    for action, key, value in (("first", 1, "Wrong"), ("last", 1, "Byron"), ("first", 2, "Bo")):
        scratch.project.act(action, key, {"to": value})
    scratch.project.undo(1)
    deliver(scratch, a="k,first,last,vat 1,Ada,Love, 2,Al,New,").build()
    migrate(change(scratch, "first: {type: text}, last:", "name:"), JOINED).build()
    assert scratch.rows("SELECT name FROM objects.P ORDER BY k") == [("Ada Byron",), ("Bo New",)]
    scratch.project.undo(2)
    scratch.build()
    assert scratch.value("SELECT name FROM objects.P WHERE k = 1") == "Ada Love"


@pytest.mark.slow
def test_a_merged_object_keeps_its_name_and_edit_under_a_new_key_whatever_becomes_of_its_records(scratch):
    declare(scratch, NAMES, a="k,first,last,vat 9,Ada,Love,V 10,Ada,Love,V").build()
    scratch.project.act("last", 9, {"to": "Byron"})
    change(scratch, "k: {type: integer}", "k: {type: text}")
    migrate(scratch, """{migration: P, to: 2, forward: {k: "'P' || k"}, backward: {k: "k[2:]"}}""").build()
    assert scratch.rows("SELECT k, last FROM objects.P") == [("P9", "Byron")]
    deliver(scratch, a="k,first,last,vat 9,Ada,Love,V")
    change(scratch, "mapping: a", "mapping: b").build()
    assert scratch.rows("SELECT k, last FROM objects.P") == [("P9", "Byron")]
    assert scratch.project.verify().ok


@pytest.mark.parametrize(
    ("mapped", "forward", "said"),
    [
        ("", "weight", "no mapping gives this, so it would be lost"),
        (", mass: kg", "weight * 1000", "The mapping erp still gives mass in its old form"),
    ],
)
def test_a_renamed_property_is_neither_lost_nor_left_unconverted(parts, mapped, forward, said):
    change(change(parts, "weight: {type", "mass: {type"), ", weight: kg", mapped)
    migrate(parts, f"{{migration: Part, to: 2, forward: {{mass: {forward}}}, backward: {{weight: mass}}}}")
    assert said in parts.build(ok=False)["objects.Part"].error


def test_a_migration_that_would_change_which_value_wins_is_refused(scratch):
    ontology = """
        {object: P, key: k, properties: {k: {type: text}, tier: {type: text, resolve: {leading: [a, b]}}}}
        ---
        {mapping: a, object: P@1, reads: a, key: k, properties: {k: k, tier: tier}}
        ---
        {mapping: b, object: P@1, reads: b, key: k, properties: {k: k, tier: tier}}
        """
    declare(scratch, ontology, a="k,tier 1,", b="k,tier 1,gold").build()
    change(scratch, "resolve:", "required: true, resolve:")
    migrate(scratch, """{migration: P, to: 2, forward: {tier: "coalesce(tier, 'basic')"}}""")
    assert "such as 1 (tier gold): its records, which migrate one by one" in scratch.build(ok=False)["objects.P"].error


def test_a_printed_migration_does_not_round(parts):
    change(change(parts, "weight: {type: number, unit: kg", "weight: {type: integer"), "Part\nreads", "Part@1\nreads")
    build = migrate(parts, textwrap.dedent(parts.errors()[0].partition("\n\n")[2])).build(ok=False)
    assert "(weight 0.5): this is not a valid integer" in build["objects.Part"].error


def test_a_later_object_that_backward_fails_on_fails_a_check(parts):
    change(parts, "number: {type: integer}", "number: {type: text}")
    migrate(parts, "{migration: Part, to: 2, forward: {number: number}, backward: {number: number}}").build()
    build = deliver(parts, erp=f"{ERP} AB1,pin,1,a,2020-01-01").build()
    assert build.check("objects.Part", "readable_1").sample == [{"object": "AB1"}]
    with pytest.raises(ForgeError, match="backward may fail"):
        parts.rows("weights")


@pytest.mark.slow
def test_a_new_key_keeps_edits_and_decided_conflicts(scratch):
    staff = declare_staff(scratch)
    staff.write({"ontology/a.yaml": "{action: seat, object: Employee@1, parameters: {desk: text}, set: {desk: $desk}}"})
    deliver(staff, hr=f"{HR} a,1,n,t,,D1 b,2,n,t,a,D2 c,3,n,t,a, c,3,n,t,b,").build()
    staff.project.resolve_conflict(staff.value("SELECT id FROM forge.conflicts"), choose=2, reason="Moved")
    staff.project.act("seat", 1, {"desk": "D3"})
    staff.build()
    change(
        change(staff, "number: {type: integer}", "number: {type: text}"),
        "{number: no,",
        """{number: {sql: "'E' || no"},""",
    )
    assert len(staff.errors()) == 3
    step = """{migration: %s, to: 2, forward: {%s}, backward: {%s}}"""

    def renumbered(type_, *names):
        ways = (", ".join(f'{name}: "{sql % name}"' for name in names) for sql in ("'E' || %s", "%s[2:]"))
        return step % (type_, *ways)

    migrate(
        staff, renumbered("Employee", "number", "boss"), renumbered("Team", "lead"), renumbered("advises", "from_key")
    )
    staff.build()
    assert staff.rows("SELECT number, boss, desk FROM objects.Employee ORDER BY 1") == [
        ("E1", None, "D3"),
        ("E2", "E1", "D2"),
        ("E3", "E2", None),
    ]
    assert not staff.rows("FROM forge.conflicts")
    assert staff.rows('SELECT lead FROM objects."Team@1"') == [(1,)]
    assert staff.project.act("seat", 3, {"desk": "D1"}).key == "3"


@pytest.mark.parametrize("how", ["by name", "by leaving backward out"])
def test_a_version_that_something_names_cannot_be_retired(parts, how):
    in_grams(parts).write(
        {"transforms/old.sql": 'FROM objects."Part@1"', "ontology/r.yaml": "{role: r, objects: [Part@1]}"}
    )
    parts.build()
    if how == "by name":
        change(parts, "key: number", "key: number\nretired: [1]")
    else:
        migrate(parts, "{migration: Part, to: 2, forward: {weight: weight * 1000}}")
    [error] = parts.errors()
    users = (
        "Part@1 cannot be retired",
        "transforms/old.sql:1",
        "mapping erp",
        "action weigh",
        "query weights",
        "role r",
    )
    assert all(each in error for each in users)
    parts.remove("transforms/old.sql", "ontology/r.yaml")
    change(change(parts, "Part@1", "Part@2"), "weight: kg", "weight: {column: kg, unit: kg}").build()
    assert versions(parts) == ["1", "2"]
    with pytest.raises(ForgeError, match=r"Part@1 is retired\. Choose from: Part@2"):
        parts.rows('FROM objects."Part@1"')


def test_a_role_reads_the_version_that_it_names_and_a_marking_survives_a_rename(parts):
    change(parts, "name: {type: text}", "name: {type: text, markings: secret}")
    parts.write({"ontology/r.yaml": "{role: r, objects: [Part@2]}"}).build()
    change(change(parts, "name: {type: text, markings: secret}", "label: {type: text}"), "name: name", "label: name")
    migrate(parts, "{migration: Part, to: 3, forward: {label: name}, backward: {name: label}}").build()
    assert parts.rows("SELECT DISTINCT name FROM objects.Part", role="r") == [(None,)]
    assert not parts.rows(
        "FROM statements.Part WHERE value = 'nut' UNION ALL BY NAME FROM erp WHERE name = 'nut'", role="r"
    )
    with pytest.raises(ForgeError, match=r"may not read objects\.Part@3"):
        parts.rows('FROM objects."Part@3"', role="r")


@pytest.mark.parametrize(
    ("document", "said"),
    [
        ("{query: q, sql: FROM objects.Part}", "This has to name a version of Part. Write Part@1."),
        ("{role: r, objects: [Part]}", "This has to name a version of Part."),
        ("{action: a, object: Part@2, set: {name: name}}", 'Part has no version "2". The newest is Part@1.'),
        ("{action: a, object: Prat@1, set: {name: name}}", 'There is no object type "Prat". Did you mean "Part"?'),
        ("{action: a, object: Part@1, set: {number: 1}}", "number is the key, so no action can set it."),
        ("{action: a, object: Part@1, when: nme = 'x', set: {name: name}}", 'no column "nme". Did you mean "name"?'),
        ("{action: a, object: Part@1, parameters: {n: text}, set: {name: $m}}", 'The action has no parameter "m"'),
        ("{action: a, object: Part@1, notify: 'file:///x'}", "This is not a web address."),
        ("""{query: q, sql: 'SELECT wieght FROM objects."Part@1"'}""", 'Did you mean "weight"?'),
        ("{query: weights, sql: FROM erp}", "already declares the query weights"),
        ("{migration: Part, to: 2}", "Part is at version 1, so there is none to migrate to. Change the type first."),
        ("{migration: Prt, to: 2}", 'There is no type "Prt". Did you mean "Part"?'),
    ],
)
def test_a_mistake_in_a_consumer_or_migration_is_reported_with_its_line(scratch, document, said):
    [error] = declare(scratch, PARTS, erp=ERP).write({"ontology/z.yaml": document}).errors()
    assert error.startswith("ontology/z.yaml:1: ")
    assert said in error
