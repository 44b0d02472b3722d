"""Properties with `many: true`."""

import json
from datetime import UTC, date, datetime
from decimal import Decimal
from unittest.mock import patch

import pytest
from contacts import ADAS, PEOPLE, SHOP, build_people

from forge_dagster import ForgeError


@pytest.fixture
def people(built):
    return built(build_people)


def emails(scratch, key, **moment):
    return scratch.value(f"SELECT emails FROM objects.Person WHERE number = '{key}'", **moment)


def in_force(scratch, key):
    return scratch.rows(
        f"SELECT value, record FROM statements.Person WHERE object = '{key}' AND property = 'emails' AND in_force "
        "ORDER BY ALL"
    )


def verified(scratch):
    return {each.status for each in scratch.project.verify().datasets} == {"equal"}


def test_an_object_has_the_values_of_all_its_rows_that_are_valid(people):
    expected = [
        ("P1", "Ada", ADAS, 4, ["x", "y", "z"]),
        ("P2", "Bo", ["d@x"], 1, ["x"]),
        ("P3", "Cy", [], 0, []),
    ]
    assert people.rows("FROM objects.Person ORDER BY 1") == expected
    assert emails(people, "P1", valid_at="2020-06-01") == ["a@x", *ADAS]
    assert emails(people, "P1", valid_at="2019-06-01") == ["c@y", "e@z", "f@z"]
    with patch("forge_dagster.ontology.objects.step.MIN_BULK_CLAIMS", 0):
        people.build(full=True)
    assert people.rows("FROM objects.Person ORDER BY 1") == expected


def test_a_bad_value_is_refused_without_its_row_unless_the_mapping_aborts(people):
    assert people.rows("SELECT record, property, value, reason FROM forge.rejects") == [
        ("crm:P2", "emails", "broken", "this does not match .+@.+")
    ]
    assert not people.build(full=True).check("objects.Person", "valid_crm").passed
    people.edit("ontology/mappings.yaml", "key: id", "key: id\non_invalid: abort").build(ok=False)
    people.edit("crm.csv", "broken", "mended@x").build()
    assert (emails(people, "P2"), people.rows("FROM forge.rejects")) == (["d@x", "mended@x"], [])


def test_each_value_is_a_statement_with_its_own_times(people):
    people.edit("crm.csv", "b@x;c@y", "b@x;g@y").build()
    assert people.rows(
        "SELECT value, record, year(valid_from), year(valid_to), known_from > min(known_from) OVER (), "
        "known_to IS NOT NULL, in_force FROM statements.Person WHERE object = 'P1' AND property = 'emails' ORDER BY ALL"
    ) == [
        ("a@x", "crm:P1", 2020, 2021, False, False, False),
        ("b@x", "crm:P1", 2020, None, False, False, True),
        ("c@y", "crm:P1", 2021, None, False, True, False),
        ("c@y", "shop:ada", None, None, False, False, True),
        ("e@z", "shop:ada", None, None, False, False, True),
        ("f@z", "shop:ada", None, None, False, False, True),
        ("g@y", "crm:P1", 2021, None, True, False, True),
    ]
    assert verified(people)


def test_show_and_trace_give_each_value_with_its_origins(people):
    def shown(key):
        rows = people.project.show("Person", key).properties
        return [(row["value"], row["record"]) for row in rows if row["property"] == "emails"]

    origins = [("b@x", "crm:P1"), ("c@y", "crm:P1"), ("c@y", "shop:ada"), ("e@z", "shop:ada"), ("f@z", "shop:ada")]
    assert (shown("P1"), shown("P3")) == (origins, [(None, None)])
    assert people.project.show("Person", "P1").losers == []
    trace = people.project.trace("Person", "P1", "emails")
    assert [(row["file"], row["line"]) for row in trace.origins] == [("crm.csv", 3), ("shop.csv", 2), ("shop.csv", 3)]
    assert trace.exact
    places = {each["value"]: [(row["file"], row["line"]) for row in each["origins"]] for each in trace.values}
    assert places == {
        "b@x": [("crm.csv", 3)],
        "c@y": [("crm.csv", 3), ("shop.csv", 2)],
        "e@z": [("shop.csv", 2)],
        "f@z": [("shop.csv", 3)],
    }
    assert "c@y    crm:P1, shop:ada  crm.csv:3, shop.csv:2" in people.forge("trace", "Person", "P1", "emails").stdout


def test_required_means_at_least_one(scratch):
    scratch.write(PEOPLE).edit("ontology/person.yaml", "many: true, pattern", "many: true, required: true, pattern")
    scratch.build()
    assert scratch.rows("SELECT object, property FROM forge.rejects WHERE object IS NOT NULL") == [("P3", "emails")]
    with pytest.raises(ForgeError, match="needs a value for emails"):
        scratch.project.act("drop", "P2", {"email": "d@x"})


def test_each_element_is_converted_as_a_single_value_would_be(scratch):
    cases = {
        "sizes": ("type: integer, min: 0", "sizes", ["10", 9, " 9", "x", -1, 1.5, None], [9, 10]),
        "weights": ("type: number, scale: 1, unit: g", "{column: weights, unit: kg}", [1.5, "?"], [Decimal(1500)]),
        "ratios": ("type: number", "ratios", ["-0.0", "0", "inf"], [0.0]),
        "kinds": ("type: enum, values: [a, b]", "{column: kinds, values: {A: a, N: null}}", ["A", "N", "Z"], ["a"]),
        "days": ("type: date", "days", "2024-01-31", [date(2024, 1, 31)]),
        "times": (
            "type: timestamp",
            "{column: times, timezone: Europe/Berlin}",
            ["2024-01-01 13:00", "2024-03-31 02:30"],
            [datetime(2024, 1, 1, 12, tzinfo=UTC)],
        ),
        "flags": ("type: boolean", "flags", ["yes", "no"], [False, True]),
        "notes": ("type: text", "notes", ["a, 'b'", "NULL", '["c"]', " "], ["NULL", '["c"]', "a, 'b'"]),
        "draft": ("type: text", "draft", "[draft] one", ["[draft] one"]),
        "typed": ("type: text", "[typed, id]", [3, 2], ["1", "2", "3"]),
        "nested": ("type: integer", "{sql: '[[nested], [1, NULL], NULL]'}", 2, [1, 2]),
        "parsed": ("type: text", "{sql: 'parsed::JSON'}", ["x", 1], ["1", "x"]),
        "nothing": ("type: date", "{sql: '[]'}", 1, []),
        "null": ("type: date", "{sql: 'NULL'}", 1, []),
    }
    properties = ", ".join(f"'{name}': {{{case[0]}, many: true}}" for name, case in cases.items())
    fields = ", ".join(f"'{name}': {case[1]}" for name, case in cases.items())
    scratch.source(
        "path: s.jsonl, columns: {typed: 'integer[]'}",
        {
            "s.jsonl": json.dumps({"id": 1} | {name: case[2] for name, case in cases.items()}),
            "ontology/t.yaml": f"""
                {{object: T, key: id, properties: {{id: {{type: integer}}, {properties}}}}}
                ---
                {{mapping: m, object: T, reads: s, key: id, properties: {{id: id, {fields}}}}}
                """,
        },
    ).build()
    [found] = scratch.project.query("SELECT * EXCLUDE (id) FROM objects.T").to_pylist()
    assert found == {name: case[3] for name, case in cases.items()}
    assert str(found["ratios"]) == "[0.0]"
    assert scratch.rows("SELECT property, value, reason FROM forge.rejects ORDER BY ALL") == [
        ("kinds", "Z", "the mapping's values are A, N, but not this"),
        ("ratios", "inf", "this is not a valid number"),
        ("sizes", "-1", "this is below the minimum of 0"),
        ("sizes", "1.5", "this is not a valid integer"),
        ("sizes", "x", "this is not a valid integer"),
        ("times", "2024-03-31 02:30", "the clocks in Europe/Berlin skip this time"),
        ("weights", "?", "this is not a valid number"),
    ]
    typed = scratch.project.show("T", 1, typed=True).properties
    assert [row["value"] for row in typed if row["property"] == "sizes"] == [9, 10]


@pytest.mark.parametrize(
    ("old", "new", "said"),
    [
        ("number: {type: text}", "number: {type: text, many: true}", "person.yaml:4: number is the key"),
        ("many: true, pattern", "many: true, resolve: latest, pattern", "person.yaml:6: With many: true it holds"),
        ("name: {type: text}", "name: {type: geometry, many: true}", "person.yaml:5: A geometry cannot have many"),
        ("name: {type: text}", "name: {type: reference, to: Person, many: true}", "cardinality: many_to_many"),
        ("derived: len(emails)", "derived: emails", "person.yaml:7: This gives a list, but count holds one value"),
        ("many: true, pattern", "pattern", "mappings.yaml:9: Several columns need a property with many: true"),
        ("rules:", "identity: {match: {compare: {emails: email}}}\nrules:", "person.yaml:9: emails has many: true"),
    ],
)
def test_what_makes_no_sense_is_refused_with_its_line(scratch, old, new, said):
    assert any(said in error for error in scratch.write(PEOPLE).edit("ontology/person.yaml", old, new).errors())


def test_a_list_for_a_text_without_many_is_a_warning(scratch):
    scratch.write(PEOPLE).edit("ontology/mappings.yaml", "name: name", "name: {sql: \"string_split(name, ' ')\"}")
    scratch.build("crm")
    assert "mappings.yaml:6: This gives a list, which name stores as one text" in str(*scratch.project.check())


@pytest.mark.slow
def test_an_action_adds_and_removes_single_values_and_the_others_follow_their_sources(people):
    project = people.project
    added = project.act("add", "P1", {"email": 'it\'s, "new"@x'}).decision
    dropped = project.act("drop", "P1", {"email": "c@y"}).decision
    project.act("add", "P1", {"email": "h@x"})
    project.act("add", "P3", {"email": "i@x"})
    project.act("clear", "P2")
    project.act("register", "P4", {"email": "j@x"})
    with pytest.raises(ForgeError, match="does not hold"):
        project.act("add", "P1", {"email": "h@x"})
    with pytest.raises(ForgeError, match="the new emails does not fit, since this does not match"):
        project.act("add", "P1", {"email": "broken"})
    with pytest.raises(ForgeError, match="the rule few"):
        project.act("add", "P1", {"email": "sixth@x"})

    people.build()
    assert people.rows("SELECT emails, count FROM objects.Person ORDER BY number") == [
        (["b@x", "e@z", "f@z", "h@x", 'it\'s, "new"@x'], 5),
        ([], 0),
        (["i@x"], 1),
        (["j@x"], 1),
    ]
    assert in_force(people, "P1")[:4] == [
        ("b@x", "crm:P1"),
        ("e@z", "shop:ada"),
        ("f@z", "shop:ada"),
        ("h@x", "action:add:3"),
    ]
    assert [row["value"] for row in project.show("Person", "P1").losers] == ["c@y", "c@y"]
    assert [edit["decision"] for edit in project.trace("Person", "P1", "emails").edits] == [1, 2, 3]
    assert emails(people, "P1", valid_at="2022-01-01") == ADAS

    project.undo(added)
    people.write({"shop.csv": SHOP + "ada,P1,c@y,k@z\nbo,P2,d@x,l@z\n"}).build()
    assert (emails(people, "P1"), emails(people, "P2")) == (["b@x", "h@x", "k@z"], ["l@z"])
    project.undo(dropped)
    project.act("add", "P2", {"email": "d@x"})
    people.build()
    assert (emails(people, "P1"), emails(people, "P2")) == (["b@x", "c@y", "h@x", "k@z"], ["d@x", "l@z"])
    assert verified(people)


def test_a_masked_set_shows_neither_its_values_nor_their_number(scratch):
    scratch.write(PEOPLE | {"ontology/role.yaml": "{role: guest, objects: [Person@1]}"})
    scratch.edit("ontology/person.yaml", "many: true, pattern", "many: true, markings: [pii], pattern").build()
    assert set(scratch.rows("SELECT emails, count, domains FROM objects.Person", role="guest")) == {(None,) * 3}
    reports = [scratch.project.show("Person", key, role="guest") for key in ("P1", "P3")]
    assert len(reports[0].properties) == len(reports[1].properties)
    assert "@" not in repr([reports, scratch.rows("FROM statements.Person", role="guest")])
    assert "broken" not in repr(scratch.rows("FROM forge.rejects", role="guest"))


# Versions

CONTACTS = {
    "forge.yaml": "name: t\nsources:\n  shop: {path: shop.csv, mode: snapshot}",
    "shop.csv": SHOP + "ada,P1,a@x,w@x\nada2,P1,b@x,\nbo,P2,c@x,\ncy,P3,,\n",
    "ontology/person.yaml": "{object: Person, key: number, properties: {number: {type: text}, email: {type: text}}}",
    "ontology/shop.yaml": "{mapping: shop, object: Person, reads: shop, key: login, "
    "properties: {number: number, email: email}}",
    "ontology/actions.yaml": "{action: change, object: Person@1, parameters: {to: text}, set: {email: $to}}",
}
TO_MANY = "{migration: Person, to: 2, forward: {emails: '[email]'}, backward: {email: 'emails[1]'}}"
ADD = "{action: add, object: Person@2, parameters: {email: text}, set: {emails: 'list_append(emails, $email)'}}"


def build_contacts(scratch):
    scratch.write(CONTACTS).build()
    scratch.project.act("change", "P2", {"to": "d@x"})
    scratch.build()


@pytest.fixture
def contacts(built):
    return built(build_contacts)


def with_many(scratch):
    scratch.edit("ontology/person.yaml", "email: {type: text}", "emails: {type: text, many: true, pattern: '.+@.+'}")
    return scratch.write({"ontology/2.yaml": TO_MANY, "ontology/add.yaml": ADD})


def test_switching_many_needs_a_migration_and_the_draft_works(contacts):
    contacts.edit("ontology/person.yaml", "email: {type: text}", "email: {type: text, many: true}")
    [error] = contacts.errors()
    assert "email holds several values, and held one value" in error
    contacts.write({"ontology/2.yaml": error.partition("This is a start:\n")[2]}).build()
    assert contacts.rows("FROM objects.Person ORDER BY 1") == [("P1", ["a@x", "b@x"]), ("P2", ["d@x"]), ("P3", [])]

    contacts.edit("ontology/person.yaml", ", many: true", "")
    [error] = contacts.errors()
    assert "email holds one value, and held several values" in error
    contacts.write({"ontology/3.yaml": error.partition("This is a start:\n")[2]}).build()
    assert contacts.rows("FROM objects.Person ORDER BY 1") == [("P1", "a@x"), ("P2", "d@x"), ("P3", None)]
    assert contacts.rows('SELECT email FROM objects."Person@2" ORDER BY number') == [(["a@x"],), (["d@x"],), ([],)]
    assert verified(contacts)


@pytest.mark.slow
def test_old_readers_actions_and_mappings_go_on_after_the_migration(contacts):
    with_many(contacts).edit("ontology/shop.yaml", "object: Person", "object: Person@1").build()
    contacts.project.act("change", "P1", {"to": "a2@x"})
    contacts.project.act("add", "P3", {"email": "e@x"})
    contacts.edit("shop.csv", "cy,P3,,", "cy,P3,,\ndi,P4,broken,").build()
    assert contacts.rows("SELECT emails FROM objects.Person ORDER BY number") == [
        (["a2@x", "b@x"],),
        (["d@x"],),
        (["e@x"],),
        ([],),
    ]
    assert contacts.value('SELECT list(email ORDER BY number) FROM objects."Person@1"') == ["a2@x", "d@x", "e@x", None]
    assert contacts.rows("SELECT record, property, value FROM forge.rejects") == [("shop:di", "emails", "broken")]
    assert in_force(contacts, "P2") == [("d@x", "action:change:1")]
    assert verified(contacts)


def test_a_migration_is_refused_if_a_stored_value_does_not_fit_the_set(contacts):
    with_many(contacts).edit("ontology/shop.yaml", "email: email", "emails: email")
    built = contacts.edit("ontology/person.yaml", ".+@.+", "[^b]@.+").build(ok=False)
    assert "(emails b@x): this does not match" in " ".join(each.error or "" for each in built.values())


@pytest.mark.slow
def test_diff_release_and_rollback_across_the_migration(contacts):
    contacts.release()
    with_many(contacts.switch("several", new=True)).edit(
        "ontology/shop.yaml", "email: email", "emails: [email, work_email]"
    )
    contacts.project.check()
    contacts.commit()
    assert "w@x" in contacts.forge("diff").stdout
    contacts.switch("main").git("merge", "several")
    contacts.release()
    contacts.project.act("add", "P3", {"email": "e@x"})
    contacts.build()
    assert emails(contacts, "P1") == ["a@x", "b@x", "w@x"]
    contacts.project.rollback()
    contacts.build()
    assert contacts.rows("FROM objects.Person ORDER BY 1") == [("P1", "a@x"), ("P2", "d@x"), ("P3", "e@x")]


# With other features


@pytest.mark.slow
def test_any_shared_value_joins_records_and_their_edits_follow(scratch):
    scratch.write(PEOPLE | {"shop.csv": SHOP + "ada,,c@y,e@z\nada2,,e@z,g@z\nbo,,h@x,i@x\n"})
    scratch.edit("ontology/person.yaml", "rules:", "identity: {keys: [emails]}\nrules:").build()
    objects = "SELECT number, emails FROM objects.Person WHERE len(emails) > 0 ORDER BY 1"
    assert scratch.rows(objects) == [("P1", ["b@x", "c@y", "e@z", "g@z"]), ("P2", ["d@x"]), ("shop:bo", ["h@x", "i@x"])]

    scratch.project.act("drop", "shop:bo", {"email": "i@x"})
    scratch.edit("shop.csv", "h@x", "d@x").edit("shop.csv", "c@y,e@z", "c@y,").build()
    assert scratch.rows(objects) == [("P1", ["b@x", "c@y"]), ("P2", ["d@x"]), ("shop:ada2", ["e@z", "g@z"])]
    assert verified(scratch)


def test_records_that_share_several_values_are_one_merge(scratch):
    scratch.write(PEOPLE | {"shop.csv": SHOP + "ada,,b@x,c@y\n"})
    scratch.edit("ontology/person.yaml", "rules:", "identity: {keys: [emails], match: {compare: {name: name}}}\nrules:")
    scratch.build()
    assert scratch.rows("SELECT left_record, right_record, method FROM forge.merges") == [("crm:P1", "shop:ada", "key")]
    assert verified(scratch)


def test_iceberg_has_a_list_and_lineage_has_every_column(people):
    table = people.project.catalog().load_table("objects.Person")
    assert str(table.schema().find_field("emails").field_type) == "list<string>"
    assert sorted(table.scan().to_arrow()["emails"].to_pylist()) == [[], ADAS, ["d@x"]]
    lineage = people.forge("lineage", "Person.domains").stdout
    assert all(column in lineage for column in ("crm.emails", "shop.email", "shop.work_email"))


def test_a_link_has_the_values_of_all_its_rows(scratch):
    knows = """
        {link: knows, between: [Person, Person], cardinality: many_to_many,
         properties: {years: {type: integer, many: true}}}
        ---
        {mapping: met, link: knows, reads: met, key: [a, b], properties: {from_key: a, to_key: b, years: year}}
        """
    met = "SELECT * FROM (VALUES ('P1', 'P2', 2021), ('P1', 'P2', 2019), ('P2', 'P3', NULL)) t(a, b, year)"
    scratch.write(PEOPLE | {"ontology/knows.yaml": knows, "transforms/met.sql": met}).build()
    assert scratch.rows("FROM links.knows ORDER BY ALL") == [("P1", "P2", [2019, 2021]), ("P2", "P3", [])]
    assert scratch.project.show("Person", "P1").links[0]["first"][0]["properties"] == {"years": "2019; 2021"}


@pytest.mark.slow
def test_a_transform_that_reads_the_list_is_traced_to_the_rows(scratch):
    files = {
        "transforms/addresses.sql": "SELECT number, unnest(emails) AS email FROM objects.Person",
        "ontology/inbox.yaml": """
            {object: Inbox, key: email, properties: {email: {type: text}}}
            ---
            {mapping: addresses, object: Inbox, reads: addresses, key: email, properties: {email: email}}
            """,
    }
    scratch.write(PEOPLE | files).build()
    scratch.edit("crm.csv", "P3,Cy,,", "P3,Cy,g@x,").build()
    assert scratch.project.trace("Inbox", "g@x", "email").origins == [{"source": "crm", "file": "crm.csv", "line": 5}]
    assert verified(scratch)


def test_a_new_optional_set_and_a_new_unit_for_each_value(contacts):
    sizes = "email: {type: text}, sizes: {type: number, many: true, unit: kg}"
    contacts.edit("ontology/person.yaml", "email: {type: text}", sizes).build()
    assert contacts.rows("SELECT DISTINCT sizes FROM objects.Person") == [([],)]
    weigh = "{action: weigh, object: Person@2, set: {sizes: 'list_append(list_filter(sizes, lambda x: x > 1), 3)'}}"
    contacts.edit("ontology/shop.yaml", "email: email", "email: email, sizes: {sql: '[1, 2]'}")
    contacts.write({"ontology/weigh.yaml": weigh}).build()
    contacts.project.act("weigh", "P1")

    [error] = contacts.edit("ontology/person.yaml", "unit: kg", "unit: g").errors()
    contacts.write({"ontology/3.yaml": error.partition("This is a start:\n")[2]})
    assert "still gives sizes in its old form" in contacts.build(ok=False)["objects.Person"].error
    contacts.edit("ontology/shop.yaml", "'[1, 2]'", "'[1, 2, 4]', unit: kg").build()
    assert contacts.value("SELECT sizes FROM objects.Person WHERE number = 'P1'") == [2000, 3000, 4000]
    assert contacts.value("SELECT sizes FROM objects.\"Person@2\" WHERE number = 'P2'") == [1, 2, 4]


def test_only_the_values_that_an_edit_added_have_to_fit_a_later_version(people):
    people.project.act("add", "P2", {"email": "g@x"})
    people.edit("crm.csv", "d@x", "h@x").build()
    people.write({"ontology/2.yaml": "{migration: Person, to: 2}"})
    refused = people.edit("ontology/person.yaml", ".+@.+", "[^dg]@.+").build(ok=False)["objects.Person"]
    assert "g@x" in refused.error
    people.edit("ontology/person.yaml", "[^dg]", "[^d]").build()
    assert emails(people, "P2") == ["g@x", "h@x"]
