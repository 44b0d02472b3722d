"""Which rows an erasure takes for the person's, where that is not plain."""

import json

from planted import holders

from forge_dagster.services.outbox import read_outbox

PEOPLE = "id,name\n1,Quillfeather\n2,Voss\n3,Ott\n"


def project(scratch, sources, files, reads="s", key="id", identity="", **properties):
    """A type Person. Each of `properties` is its type and what the mapping gives for it."""
    properties = {"id": ("text", "id"), "name": ("text", "name")} | properties
    declared = ", ".join(f"{name}: {{type: {type_}}}" for name, (type_, _) in properties.items())
    mapped = ", ".join(f"{name}: {field}" for name, (_, field) in properties.items())
    ontology = (
        f"{{object: Person, key: id, {identity} properties: {{{declared}}}}}\n---\n"
        f"{{mapping: crm, object: Person, reads: {reads}, key: {key}, properties: {{{mapped}}}}}\n"
    )
    return scratch.write({"forge.yaml": f"name: t\nsources: {{{sources}}}", "ontology/p.yaml": ontology, **files})


def erase(scratch, key="1"):
    return " ".join(scratch.project.erase("Person", key, reason="Request").warnings)


def joined(scratch, source, rows, join, people=PEOPLE, **properties):
    files = {"s.csv": people, "j1.csv": rows, "transforms/c.sql": f"SELECT s.id, name, extra FROM s LEFT JOIN j {join}"}
    project(scratch, f"s: {{path: s.csv, key: [id]}}, j: {{path: j*.csv, {source}}}", files, "c", **properties).build()


def test_a_row_that_others_share_stays_though_its_key_is_the_persons(scratch):
    people = "id,name,firm\n1,Quillfeather,1\n2,Voss,1\n" + "".join(f"{n},N{n},{n}\n" for n in range(3, 30))
    firms = "id,extra\n1,Acme\n" + "".join(f"{n},F{n}\n" for n in range(3, 30))
    joined(scratch, "key: [id]", firms, "ON firm = j.id", people, employer=("text", "extra"))
    assert "Rows of j have given it extra" in erase(scratch)
    assert scratch.value("SELECT employer FROM objects.Person WHERE id = '2'") == "Acme"


def test_a_row_that_has_passed_to_somebody_else_stays_theirs(scratch):
    phones = "device,owner,extra\nD1,1,quillphone\nD3,3,ottphone\n"
    joined(scratch, "key: [device]", phones, "ON owner = s.id", phone=("text", "extra"))
    scratch.write({"j2.csv": "device,owner,extra\nD1,2,vossphone\n"}).build()
    erase(scratch)
    assert scratch.rows("SELECT phone FROM objects.Person ORDER BY id") == [("vossphone",), ("ottphone",)]
    assert holders(scratch.root / ".forge", "quillphone") == []


def test_so_does_a_row_that_the_mapping_reads_itself(scratch):
    files = {"1.csv": "device,id,name\nD1,1,Quillfeather\nD3,3,Ott\n"}
    project(scratch, "s: {path: '*.csv', key: [device]}", files).build()
    scratch.write({"2.csv": "device,id,name\nD1,2,Voss\n"}).build()
    erase(scratch)
    assert scratch.rows("SELECT name FROM objects.Person ORDER BY id") == [("Voss",), ("Ott",)]
    assert holders(scratch.root / ".forge", "Quillfeather") == []


def test_a_source_with_one_row_for_each_person_is_theirs_whatever_it_gives(scratch):
    born = "id,extra\n1,1961-02-03\n2,1970-01-01\n"
    joined(scratch, "key: [id], columns: {extra: date}", born, "USING (id)", born=("date", "extra"))
    erase(scratch)
    assert scratch.rows("SELECT id FROM raw.j") == [("2",)]


def test_other_rows_that_gave_a_number_stay_and_are_named(scratch):
    orders = "no,buyer,extra\nA,1,5\nB,2,7\n"
    joined(scratch, "key: [no]", orders, "ON buyer = s.id", spent=("integer", "extra"))
    assert "Rows of j have given it extra" in erase(scratch)
    assert scratch.value("SELECT count(*) FROM j") == 2


def test_a_key_that_is_made_from_the_files_name_keeps_nobody_of_another_file_out(scratch):
    files = {"de.csv": PEOPLE, "transforms/c.sql": "SELECT parse_filename(_file, true) AS land, id, name FROM raw.s"}
    project(scratch, "s: {path: '*.csv'}", files, "c", "[land, id]", id=("text", "{sql: land || id}")).build()
    erase(scratch, "de1")
    scratch.write({"fr.csv": "id,name\n1,Dupont\n"}).build()
    assert scratch.rows("SELECT id FROM objects.Person ORDER BY id") == [("de2",), ("de3",), ("fr1",)]
    assert holders(scratch.root / ".forge", "Quillfeather") == []


def test_a_rejected_record_goes_with_its_person_and_stays_out(scratch):
    sources = "s: {path: s.csv, key: [id]}, shop: {path: shop.csv, key: [id]}"
    shop = "id,name,age\n1,Z. Quillfeather,{}\n2,B. Voss,old\n"
    mapping = "{mapping: shop, object: Person, reads: shop, key: id, properties: {id: id, name: name, age: age}}"
    files = {"s.csv": PEOPLE, "shop.csv": shop.format("young"), "ontology/shop.yaml": mapping}
    project(scratch, sources, files, age=("integer", "{sql: NULL::INTEGER}")).build()
    erase(scratch)
    assert scratch.rows("SELECT record FROM forge.rejects") == [("shop:2",)]
    scratch.write({"shop.csv": shop.format(30)}).build()
    assert holders(scratch.root / ".forge", "Quillfeather") == []


def test_a_key_within_nested_json_is_warned_of(scratch):
    rows = "\n".join(json.dumps({"who": {"id": n, "name": name}}) for n, name in ((1, "Quillfeather"), (2, "Voss")))
    files = {"s.jsonl": rows, "transforms/c.sql": "SELECT who->>'id' AS id, who->>'name' AS name FROM s"}
    project(scratch, "s: {path: s.jsonl}", files, "c").build()
    assert "only if all of who is the same" in erase(scratch)


def test_an_identifier_is_kept_out_as_the_source_spells_it(scratch):
    files = {"1.csv": "id,name,email\n1,Quillfeather,Zora@Example.org\n2,Voss,v@example.org\n"}
    options = {"identity": "identity: {keys: [email]},", "email": ("text", "{sql: lower(email)}")}
    project(scratch, "s: {path: '*.csv', key: [id]}", files, **options).build()
    erase(scratch)
    scratch.write({"2.csv": "id,name,email\n9,Quillfeather,Zora@Example.org\n8,Ott,\n"}).build()
    assert scratch.rows("SELECT name FROM objects.Person ORDER BY id") == [("Voss",), ("Ott",)]


def test_the_quarantine_loses_only_the_persons_rows(scratch):
    good = "".join(f"de,{n},N{n},0\n" for n in range(4, 9))
    bad = "de,1,Quillfeather, Zora,0\nde,0001,Quillfeather,many\nde,3,Ott, Jr,1\n"
    files = {
        "1.csv": f"shop,id,name,kids\nde,1,Quillfeather,0\n{good}",
        "2.csv": f"shop,id,name,kids\n{good}{bad}{good}",
    }
    source = "s: {path: '*.csv', key: [shop, id], on_invalid: quarantine, columns: {id: bigint, kids: bigint}}"
    project(scratch, source, files, key="[shop, id]").build()
    assert scratch.value("SELECT count(*) FROM forge.quarantine") == 3
    erase(scratch)
    assert "Ott" in scratch.value('SELECT "row" FROM forge.quarantine')
    assert holders(scratch.root / ".forge", "Quillfeather") == []
    scratch.build(full=True)
    assert "Ott" in scratch.value('SELECT "row" FROM forge.quarantine')


def test_each_side_of_an_or_keeps_its_rows_out(scratch):
    scratch.source("path: '*.csv'", {"1.csv": "email,phone\nz@x.org,\nv@x.org,2\n"}).build()
    scratch.project.erase(source="s", where="email = 'z@x.org' OR phone = '555'", reason="Request")
    scratch.write({"2.csv": "email,phone\nz@x.org,777\no@x.org,\n"}).build()
    assert scratch.rows("SELECT email FROM s ORDER BY 1") == [("o@x.org",), ("v@x.org",)]


def test_others_decisions_lose_only_the_persons_words_and_their_messages_nothing(scratch, monkeypatch):
    rows = [{"id": 1, "name": "李明", "phone": 491701234567}, {"id": 2, "name": "Voss", "phone": 4930111}]
    action = "{action: mark, object: Person@1, parameters: {to: text}, set: {status: $to}, notify: {url_env: NO_HOOK}}"
    files = {"s.jsonl": "\n".join(map(json.dumps, rows)), "ontology/mark.yaml": action}
    monkeypatch.setattr("forge_dagster.services.outbox.AT_ONCE", ())
    project(scratch, "s: {path: s.jsonl, key: [id]}", files, status=("text", "{sql: NULL::TEXT}")).build()
    scratch.project.act("mark", "1", {"to": "done"})
    scratch.project.act("mark", "2", {"to": "done"}, reason="It is done, says 李明 at 491701234567")
    erase(scratch)
    [entry] = read_outbox(scratch.project._workspace.store.ledger)
    assert (entry.body["event"], entry.body["set"]) == ("done", {"status": "done"})
    assert entry.body["reason"] == "It is done, says [erased] at [erased]"


def test_a_row_that_a_macro_looks_up_is_traced_exactly_and_erased(scratch):
    files = {"s.csv": PEOPLE, "j.csv": "owner,street\n1,Xylophonweg\n2,Hafen\n"}
    files["transforms/m.sql"] = "CREATE MACRO street_of(person) AS (SELECT street FROM j WHERE owner = person);"
    files["transforms/c.sql"] = "SELECT id, name, street_of(id) AS street FROM s"
    project(scratch, "s: {path: s.csv}, j: {path: j.csv}", files, "c", street=("text", "street")).build()
    trace = scratch.project.trace("Person", "2", "street")
    assert (trace.exact, [origin["line"] for origin in trace.origins]) == (True, [3])
    erase(scratch)
    assert holders(scratch.root / ".forge", "Xylophonweg") == []
