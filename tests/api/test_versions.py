"""History, traces and the properties of links, in each version of a type."""

import pytest
from club import api_of

SOURCES = "name: post\nsources: {post: {path: post.csv, mode: snapshot}, follows: {path: follows.csv, mode: snapshot}}"
FIRST = """
    object: Parcel
    key: id
    properties:
      id: {type: text}
      grams: {type: integer}
      price: {type: number, scale: 2}
      label: {type: text}
      tags: {type: text, many: true}
      note: {type: text, markings: [personal]}
    ---
    {mapping: post, object: Parcel@1, reads: post, key: id,
     properties: {id: id, grams: grams, price: price, label: label, tags: {sql: "string_split(tags, ';')"}, note: note}}
    ---
    {link: follows, between: [Parcel, Parcel], cardinality: many_to_many, properties: {hours: {type: integer}}}
    ---
    {mapping: follows, link: follows@1, reads: follows, key: [a, b], properties: {from_key: a, to_key: b, hours: hours}}
    ---
    {action: weigh, object: Parcel@1, parameters: {grams: integer}, set: {grams: $grams}}
    ---
    {role: old, objects: [Parcel@1], actions: [weigh]}
    """
#: A new name with a new unit, the same name with a new unit, one property split in two, and a renamed set.
CHANGES = {
    "grams: {type: integer}": "kilograms: {type: number, scale: 3}",
    "price: {type: number, scale: 2}": "price: {type: integer}",
    "label: {type: text}": "town: {type: text}\n  street: {type: text}",
    "tags: {type: text,": "labels: {type: text,",
    "note: {type: text,": "remark: {type: text,",
    "properties: {hours: {type: integer}}": "properties: {minutes: {type: integer}}",
}
MIGRATIONS = """
    migration: Parcel
    to: 2
    forward: {kilograms: grams / 1000, price: price * 100, town: "split_part(label, ',', 1)",
              street: "split_part(label, ',', 2)", labels: tags, remark: note}
    backward: {grams: kilograms * 1000, price: price / 100, label: "town || ',' || street", tags: labels, note: remark}
    ---
    {migration: follows, to: 2, forward: {minutes: hours * 60}, backward: {hours: minutes // 60}}
    ---
    {action: move, object: Parcel@2, parameters: {street: text}, set: {street: $street, labels: "['moved']"}}
    ---
    {role: new, objects: [Parcel@2], actions: [move], markings: [personal]}
    """
POST = 'id,grams,price,label,tags,note\n1,{},0.10,"Bonn,Markt",a;b,hush\n2,,,,,\n'


def build_first(scratch):
    files = {"post.csv": POST.format(1100), "follows.csv": "a,b,hours\n1,2,3\n", "ontology/parcel.yaml": FIRST}
    scratch.write({"forge.yaml": SOURCES, **files}).build()
    scratch.write({"post.csv": POST.format(1200)}).build()
    scratch.project.act("weigh", "2", {"grams": 500})
    scratch.build()


def migrate(scratch):
    for old, new in CHANGES.items():
        scratch.edit("ontology/parcel.yaml", old, new)
    scratch.write({"ontology/migrations.yaml": MIGRATIONS}).build()


def history(api, type_, key, *fields):
    rows = api.get(f"/objects/{type_}/{key}/history")["items"]
    return [tuple(row[name] for name in fields) for row in rows] if fields else rows


@pytest.fixture
def parcels(built):
    return built(build_first)


def test_a_migration_changes_nothing_that_a_reader_of_the_old_version_sees(parcels):
    def everything(api):
        traces = [api.get(f"/objects/Parcel@1/1/trace/{name}") for name in ("grams", "price", "label", "tags")]
        return (
            [history(api, "Parcel@1", key) for key in "12"],
            [(each["property"], each["value"], each["origins"], each["values"], each["exact"]) for each in traces],
            api.get("/objects/Parcel@1/1/links/follows@1"),
        )

    with api_of(parcels, "old") as api:
        before = everything(api)
        migrate(parcels)
        assert everything(api) == before
        assert before[-1]["items"][0]["link"] == {"hours": 3}
        assert history(api, "Parcel", "1", "property", "value", "in_force") == [
            *(("grams", 1100, False), ("grams", 1200, True), ("id", "1", True), ("label", "Bonn,Markt", True)),
            *(("price", "0.10", True), ("tags", "a", True), ("tags", "b", True)),
        ]


def test_each_version_sees_what_was_stated_in_the_other(parcels):
    migrate(parcels)
    with api_of(parcels, "new") as api:
        api.act("move", "1", street="Ufer")
        assert api.get("/objects/Parcel/1/links/follows")["items"][0]["link"] == {"minutes": 180}
        stated = history(api, "Parcel@2", "1", "property", "value", "in_force")
        assert [row[1:] for row in stated if row[0] == "kilograms"] == [("1.100", False), ("1.200", True)]
        assert [row[1:] for row in stated if row[0] in ("price", "remark")] == [(10, True), ("hush", True)]
        assert ("kilograms", "0.500", True) in history(api, "Parcel@2", "2", "property", "value", "in_force")

        stated = history(api, "Parcel@1", "1", "property", "value", "decision", "in_force")
        assert [row[1:] for row in stated if row[0] == "label"] == [("Bonn,Markt", None, False), ("Bonn,Ufer", 2, True)]
        assert {row[1:] for row in stated if row[0] == "tags"} == {
            *(("a", None, False), ("b", None, False), ("moved", 2, True), (None, 2, False))
        }
        trace = api.get("/objects/Parcel@1/1/trace/label")
        assert (trace["value"], trace["counts"], trace["edits"][0]["decision"]) == ("Bonn,Ufer", {"post": 1}, 2)


def test_a_history_goes_back_beyond_a_change_of_the_key(parcels):
    parcels.edit("ontology/parcel.yaml", "id: {type: text}", "id: {type: integer}")
    migrations = """
        {migration: Parcel, to: 2, forward: {id: id::INTEGER + 1}, backward: {id: id - 1}}
        ---
        {migration: follows, to: 2, forward: {from_key: from_key::INTEGER + 1, to_key: to_key::INTEGER + 1},
         backward: {from_key: from_key - 1, to_key: to_key - 1}}
        ---
        {role: new, objects: [Parcel@2]}
        """
    parcels.write({"ontology/migrations.yaml": migrations}).build()
    with api_of(parcels, "new") as api:
        for type_, key in (("Parcel@1", "1"), ("Parcel@2", 2)):
            stated = history(api, type_, key, "property", "value")
            assert stated[:3] == [("grams", 1100), ("grams", 1200), ("id", key)]
            assert api.get(f"/objects/{type_}/{key}/trace/id")["key"] == str(key)
        [linked] = api.get("/objects/Parcel@1/1/links/follows@1", version=1)["items"]
        assert (linked["key"], linked["link"]) == ("2", {"hours": 3})


PEOPLE = """
    object: P
    key: id
    properties: {id: {type: text}, email: {type: text}, name: {type: text}}
    identity: {keys: [email], match: {compare: {name: name}}}
    ---
    {mapping: a, object: P@1, reads: s, key: id, properties: {id: id, email: email, name: name}}
    ---
    {action: drop, object: P@1, removes: true}
    ---
    {role: old, objects: [P@1], actions: [drop]}
    """


def build_people(scratch):
    rows = "id,email,name,family\n1,a@x,Ann,Lee\n2,b@x,Bo,Ott\n3,a@x,Ann,Lee\n"
    scratch.source("path: s.csv, mode: snapshot", {"s.csv": rows, "ontology/p.yaml": PEOPLE}).build()


@pytest.fixture
def people(built):
    return built(build_people)


@pytest.mark.parametrize(("old", "new", "value"), [("email", "mail", "b@x"), ("name", "called", "Bo")])
def test_a_role_on_the_old_version_still_matches_by_a_renamed_property(people, old, new, value):
    people.edit("ontology/p.yaml", f"{old}: {{type", f"{new}: {{type")
    people.edit(
        "ontology/p.yaml", *(("[email]", "[mail]") if old == "email" else ("compare: {name", "compare: {called"))
    )
    people.write({"ontology/m.yaml": f"{{migration: P, to: 2, forward: {{{new}: {old}}}, backward: {{{old}: {new}}}}}"})
    people.build()
    with api_of(people, "old") as api:
        assert api.post("/match/P", properties={old: value})["items"][0]["key"] == "2"


def test_an_old_key_still_finds_an_alias_and_an_object_that_is_gone(people):
    with api_of(people, "old") as api:
        api.act("drop", "2")
        people.build()
        before = history(api, "P", "2")
        people.edit("ontology/p.yaml", "id: {type: text}", "id: {type: text, pattern: C.+}")
        people.write(
            {"ontology/m.yaml": """{migration: P, to: 2, forward: {id: "'C' || id"}, backward: {id: "id[2:]"}}"""}
        )
        people.build()
        assert api.get("/objects/P/3")["key"] == "1"
        api.get("/objects/P/2", 404)
        assert history(api, "P", "2") == before


def test_history_invents_nothing_from_a_part_of_a_value(people):
    people.edit(
        "ontology/p.yaml",
        "email: {type: text}, name:",
        "emails: {type: text, many: true}, family: {type: text}, given:",
    )
    people.edit("ontology/p.yaml", "[email], match: {compare: {name: name}}", "[emails]")
    changes = """
        migration: P
        to: 2
        forward: {emails: "[email]", given: name}
        backward: {email: "emails[1]", name: "concat_ws(' ', given, family)"}
        ---
        {mapping: b, object: P@2, reads: s, key: id, properties: {id: id, family: family, emails: {sql: "'z' || id"}}}
        ---
        {action: keep_first, object: P@2, set: {emails: "[emails[1]]"}}
        """
    people.write({"ontology/m.yaml": changes}).build()
    people.project.act("keep_first", "2")
    with api_of(people, "old") as api:
        assert api.properties("P", "2") == {"id": "2", "email": "b@x", "name": "Bo Ott"}
        stated = history(api, "P", "2", "property", "value", "decision")
        assert [row for row in stated if row[0] == "name" or row[2]] == [("name", "Bo", None)]
