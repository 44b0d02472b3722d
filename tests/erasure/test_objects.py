"""Erasing an object: nothing of it stays or comes back, and everybody else keeps what they had."""

import json

import pytest
from planted import holders
from projects import Scratch

from forge_dagster import ForgeError

HEADER = "id,name,email,city\n"
ZORA = "1,Zora Quillfeather,zq@example.org,Bonn\n"
TRACES = ("Quillfeather", "zq@example.org", "Zzyzxhausen", "Xylophonweg")
FILES = {
    "forge.yaml": """
        name: t
        sources:
          crm: {path: data/crm/*.csv, key: [id]}
          shop: {path: data/shop/*.csv, mode: snapshot}
          addresses: {path: data/addresses/*.csv}
          orders: {path: data/orders/*.csv, key: [id], columns: {amount: integer}}
        """,
    "data/crm/1.csv": HEADER + ZORA + "2,Ben Voss,bv@example.org,Kiel\n3,Cy Ott,co@example.org,Bonn\n",
    "data/shop/1.csv": HEADER + "7,Z. Quillfeather,zq@example.org,Bonn\n8,B. Voss,bv@example.org,Kiel\n",
    "data/addresses/1.csv": "person,street\n1,Xylophonweg 4\n2,Hafen 1\n3,Markt 2\n",
    "data/orders/1.csv": "id,person,amount\no1,1,5\no2,2,7\n",
    "transforms/clean.sql": """
        SELECT id, trim(name) AS name, email, city, street FROM crm LEFT JOIN addresses ON person = id
        """,
    "transforms/clean.yaml": "key: [id]\n",
    "transforms/names.sql": "SELECT string_agg(upper(name), ', ' ORDER BY id) AS everyone FROM clean",
    "transforms/labels.sql": "SELECT o.id, name FROM orders o LEFT JOIN clean ON clean.id = o.person",
    "ontology/person.yaml": """
        object: Person
        key: number
        properties:
          number: {type: text}
          name: {type: text}
          email: {type: text}
          city: {type: text}
          street: {type: text}
        identity: {keys: [email]}
        ---
        mapping: crm
        object: Person
        reads: clean
        key: [id]
        properties: {number: id, name: name, email: email, city: city, street: street}
        ---
        {mapping: shop, object: Person, reads: shop, key: [id], properties: {name: name, email: email}}
        ---
        {action: move, object: Person@1, parameters: {city: text}, set: {city: $city}}
        ---
        {action: register, object: Person@1, creates: true, parameters: {name: text}, set: {name: $name}}
        ---
        object: Order
        key: id
        properties: {id: {type: text}, amount: {type: integer}, buyer: {type: reference, to: Person}}
        ---
        {mapping: orders, object: Order, reads: orders, key: [id], properties: {id: id, amount: amount, buyer: person}}
        ---
        {role: clerk}
        ---
        {role: officer, objects: [Person@1], decides: [erasures]}
        """,
}
PEOPLE = "SELECT number, city FROM objects.Person ORDER BY 1"


def left(scratch):
    return holders(scratch.root / ".forge", *TRACES)


def erase(scratch, *keys, **options):
    return scratch.project.erase("Person", keys or ["1"], reason="Request", **options)


def office(scratch):
    scratch.write(FILES).build()
    scratch.forge("act", "move", "1", "--set", "city=Zzyzxhausen", "--reason", "Ms Quillfeather called")
    scratch.forge("act", "move", "3", "--set", "city=Jena", "--reason", "Moved with Quillfeather")
    scratch.write({"data/crm/2.csv": HEADER + ZORA.replace("Bonn", "Ulm") + "2,Ben Voss,bv@example.org,Essen\n"})
    scratch.build()


def erased_office(scratch):
    office(scratch)
    erase(scratch)


def first_run(scratch):
    return scratch.value("SELECT run FROM forge.runs ORDER BY started_at LIMIT 1")


def test_no_file_holds_the_person(built):
    scratch = built(erased_office)
    assert left(scratch) == []
    scratch.forge("verify")
    assert scratch.status() == {}
    assert scratch.rows("SELECT subject, objects, reason FROM forge.erasures") == [("objects.Person", 1, "Request")]


def test_the_others_keep_their_history_lines_and_traces(built):
    scratch = built(erased_office)
    assert scratch.rows(PEOPLE) == [("2", "Essen"), ("3", "Jena")]
    assert scratch.rows(PEOPLE, known_at=first_run(scratch)) == [("2", "Kiel"), ("3", "Bonn")]
    assert scratch.rows("SELECT id, _line FROM raw.crm ORDER BY _delivery, id") == [("2", 3), ("3", 4), ("2", 3)]
    assert "data/crm/2.csv, line 3" in scratch.forge("trace", "Person", "2", "city").stdout
    assert scratch.rows("SELECT id, amount FROM objects.Order ORDER BY 1") == [("o1", 5), ("o2", 7)]
    assert scratch.rows("FROM labels ORDER BY 1", known_at=first_run(scratch)) == [("o1", None), ("o2", "Ben Voss")]


def test_an_earlier_aggregate_is_dropped_and_the_current_one_computed_again(built):
    scratch = built(erased_office)
    assert scratch.value("FROM names") == "BEN VOSS, CY OTT"
    with pytest.raises(ForgeError, match="erasure"):
        scratch.rows("FROM names", known_at=first_run(scratch))


@pytest.mark.slow
def test_neither_a_full_build_nor_a_new_delivery_brings_the_person_back(built):
    scratch = built(erased_office)
    scratch.build(full=True)
    scratch.write(
        {
            "data/crm/3.csv": HEADER + ZORA + "4,Mia Lang,ml@example.org,Ulm\n",
            "data/shop/2.csv": HEADER + "99,Zora Quillfeather,zq@example.org,Ulm\n8,B. Voss,bv@example.org,Kiel\n",
        }
    ).build()
    assert [number for number, _ in scratch.rows(PEOPLE)] == ["2", "3", "4"]
    assert scratch.value("SELECT _line FROM raw.crm WHERE id = '4'") == 3
    assert left(scratch) == []
    scratch.forge("verify")


def test_a_customer_who_returns_is_let_in(built):
    scratch = built(erased_office)
    scratch.forge("readmit", "Person", "1")
    scratch.build()
    assert left(scratch) == []
    scratch.write({"data/crm/3.csv": HEADER + ZORA}).build()
    assert scratch.rows(PEOPLE)[0] == ("1", "Bonn")


@pytest.mark.slow
def test_a_dry_run_lists_all_and_changes_nothing(built):
    scratch = built(office)
    before = left(scratch)
    report = json.loads(scratch.forge("erase", "Person", "1", "--dry-run", "--json").stdout)
    assert report["records"] == ["crm:1", "shop:7"]
    assert report["rows"] == {"crm": 2, "shop": 1, "addresses": 1}
    assert {table["name"] for table in report["tables"] if table["dropped"]} == {"names"}
    assert left(scratch) == before != []


@pytest.mark.slow
def test_it_needs_consent_a_reason_a_known_key_and_the_right(built):
    scratch = built(office)
    assert "--yes" in scratch.forge("erase", "Person", "1", "--reason", "Request", status=2).stderr
    assert "needs a reason" in scratch.forge("erase", "Person", "1", "--yes", status=2).stderr
    with pytest.raises(ForgeError, match='no Person "9"'):
        erase(scratch, "1", "9")
    with pytest.raises(ForgeError, match="clerk"):
        erase(scratch, role="clerk")
    assert scratch.value("SELECT count(*) FROM forge.erasures") == 0
    erase(scratch, role="officer")
    assert left(scratch) == []


def test_an_object_that_an_action_has_just_created(built):
    scratch = built(office)
    scratch.forge("act", "register", "N1", "--set", "name=Ida Wobblecombe")
    erase(scratch, "N1")
    scratch.build()
    assert holders(scratch.root / ".forge", "Wobblecombe") == []
    assert [number for number, _ in scratch.rows(PEOPLE)] == ["1", "2", "3"]


@pytest.mark.slow
def test_a_backup_takes_the_erasure_on(built, tmp_path):
    scratch = built(office)
    scratch.forge("backup", tmp_path / "copy")
    assert holders(tmp_path / "copy", *TRACES)
    erase(scratch)
    scratch.forge("backup", tmp_path / "copy")
    assert holders(tmp_path / "copy", *TRACES) == []


@pytest.mark.slow
def test_branches_and_rollbacks_are_clean(scratch):
    scratch.write({**FILES, ".gitignore": ".forge\ndata\n"}).release()
    scratch.edit("transforms/clean.sql", "trim(name)", "upper(name)").release()
    scratch.switch("idea", new=True).edit("transforms/clean.sql", "upper(name)", "lower(name)").commit()
    scratch.write({"data/crm/2.csv": HEADER + ZORA.replace("Bonn", "Zzyzxhausen")}).build()
    erase(scratch)
    assert left(scratch) == []
    scratch.build()
    assert scratch.rows("SELECT name FROM clean ORDER BY id") == [("ben voss",), ("cy ott",)]
    scratch.switch("main").forge("rollback")
    scratch.build()
    assert scratch.rows("SELECT name FROM clean ORDER BY id") == [("Ben Voss",), ("Cy Ott",)]
    assert left(scratch) == []
    scratch.forge("verify")


@pytest.mark.slow
def test_a_row_that_is_also_an_order_only_loses_the_person(scratch):
    scratch.source(
        "path: data/*.csv, key: [id]",
        {
            "data/1.csv": "id,amount,email,name\no1,5,zq@example.org,Zora Quillfeather\no2,7,bv@example.org,Ben\n",
            "transforms/s.yaml": "markings: {email: personal}\n",
            "transforms/buyers.sql": "SELECT email, min(name) AS name FROM s WHERE email IS NOT NULL GROUP BY email",
            "ontology/o.yaml": """
                {object: Person, key: email, properties: {email: {type: text}, name: {type: text}}}
                ---
                {mapping: buyers, object: Person, reads: buyers, key: email, properties: {email: email, name: name}}
                ---
                object: Order
                key: id
                properties: {id: {type: text}, amount: {type: integer}, buyer: {type: reference, to: Person}}
                ---
                {mapping: orders, object: Order, reads: s, key: id, properties: {id: id, amount: amount, buyer: email}}
                """,
        },
    ).build()
    erase(scratch, "zq@example.org")
    assert scratch.rows("FROM objects.Order ORDER BY 1") == [("o1", 5, None), ("o2", 7, "bv@example.org")]
    assert left(scratch) == []
    scratch.forge("verify")


@pytest.mark.slow
def test_the_example_with_its_matching_links_and_versions(tmp_path):
    Scratch(tmp_path).forge("init", "p")
    scratch = Scratch(tmp_path / "p")
    scratch.build()
    shared = "SELECT email FROM objects.Customer GROUP BY email HAVING count(*) = 1"
    [(key, email)] = scratch.rows(
        f"SELECT #1, email FROM objects.Customer WHERE email IN ({shared}) ORDER BY 1 LIMIT 1"
    )
    before = scratch.value("SELECT count(*) FROM objects.Customer")
    scratch.project.erase("Customer", [key], reason="Request")
    assert holders(scratch.root / ".forge", email) == []
    assert scratch.value("SELECT count(*) FROM objects.Customer") == before - 1
    scratch.forge("verify")
