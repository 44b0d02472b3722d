"""Lineage and markings follow the single fields of structs."""

import json

import pytest

from forge_dagster import ForgeError

COLUMNS = {
    "address": "struct(city text, zip text, geo struct(lat text, lon text))",
    "lines": "struct(sku text, note text)[]",
}
SECRET = "SECRET"
ROW = {
    "id": 1,
    "address": {"city": "Bonn", "zip": SECRET, "geo": {"lat": SECRET, "lon": "east"}},
    "lines": [{"sku": "bolt", "note": SECRET}],
}
#: Each query with the unmarked values that a role must still see in its result.
QUERIES = {
    "FROM s": "Bonn east bolt",
    "SELECT address.city, address.zip FROM s": "Bonn",
    "SELECT upper(s.address.city) AS a, upper(address['zip']) AS b, (address.geo).lon FROM s": "BONN east",
    "SELECT address.geo AS g FROM s": "east",
    "SELECT address.* FROM s": "Bonn east",
    "SELECT unnest(address) FROM s": "Bonn east",
    "SELECT unnest(lines) AS line FROM s": "bolt",
    "SELECT line.sku, line.note, lines[1].sku AS first FROM s, unnest(lines) t(line)": "bolt",
    "WITH w AS (SELECT address AS a FROM s) SELECT a.geo.lon, a.geo.lat, a FROM w": "Bonn east",
    "SELECT {'zip': address.city, 'city': address.zip, 'g': address.geo} AS swapped FROM s": "Bonn east",
    "SELECT x.zip, x.city FROM (SELECT {'zip': address.city, 'city': address.zip} AS x FROM s)": "Bonn",
    "SELECT address FROM s UNION ALL SELECT address FROM s": "Bonn",
    "SELECT address.geo AS g, g AS h FROM s": "east",
    "SELECT address FROM s UNION ALL SELECT {'city': address.zip} FROM s": "east",
    "SELECT address::TEXT AS a, to_json(address)->>'zip' AS b, s AS c FROM s": "",
    "SELECT x.city FROM (SELECT (address.zip, 'a', address.geo)::STRUCT(city TEXT, zip TEXT, g JSON) AS x FROM s)": "",
    "SELECT j.zip AS z FROM (SELECT address::JSON AS j FROM s)": "",
    "SELECT address['z' || 'ip'] AS z, struct_extract_at(address, 2) AS y FROM s": "",
    "SELECT struct_update(address, city := address.zip) AS a FROM s": "",
    "SELECT address.* RENAME (zip AS city, city AS zip) FROM s": "",
    "SELECT unnest(address, recursive := true) FROM s": "",
    "SELECT unnest(lines, recursive := true) FROM s": "",
    "SELECT [line.note FOR line IN lines] AS notes FROM s": "",
    "SELECT any_value(address).zip AS z, (SELECT address.geo FROM s).lat AS y FROM s": "",
    "SELECT value FROM s, json_each(address::JSON)": "",
    "SELECT t.z FROM s JOIN (SELECT 'SEC' || 'RET' AS z) t ON t.z = address.zip": "",
    "SELECT x.a FROM (SELECT {'a': 'SEC' || 'RET', 'b': address.zip} AS x FROM s) WHERE x.a = x.b": "",
}


def marked(scratch):
    config = {"name": "t", "sources": {"s": {"path": "s/*", "key": ["id"], "columns": COLUMNS}}}
    scratch.write(
        {
            "forge.yaml": json.dumps(config),
            "s/1.jsonl": json.dumps(ROW),
            "transforms/s.yaml": "markings: {address.zip: [secret], Address.Geo.lat: [secret], lines.note: [secret]}",
            "ontology/r.yaml": "role: low\nobjects: []\n",
        }
    )
    scratch.write({f"transforms/q{number}.sql": query for number, query in enumerate(QUERIES)}).build()


def test_a_marked_field_is_masked_wherever_it_goes_and_its_siblings_are_not(built):
    tables = {f"q{number}": query for number, query in enumerate(QUERIES)}
    tables |= dict.fromkeys(["s", "raw.s", "history.s"], "FROM s")
    together = " UNION ALL ".join(f"SELECT '{name}', string_agg(_row::TEXT) FROM {name} _row" for name in tables)
    scratch = built(marked)
    assert [tables[name] for name, text in scratch.rows(together) if SECRET not in text] == []
    seen = scratch.rows(together, role="low")
    assert [tables[name] for name, text in seen if SECRET in text] == []
    assert [
        tables[name] for name, text in seen if not all(word in text for word in QUERIES[tables[name]].split())
    ] == []


def test_lineage_and_impact_name_fields(built):
    project = built(marked).project
    assert project.lineage("q1.city").columns == ["s.address.city"]
    assert project.lineage("q9.swapped.g.lon").columns == ["s.address.geo.lon"]
    assert [project.lineage(f"q0.address{field}").markings for field in ("", ".zip", ".city")] == [["secret"]] * 2 + [
        []
    ]
    reached = project.impact("s.address.city").columns
    assert {"q1.city", "q9.swapped.zip", "q0.address.city"} <= set(reached)
    assert not {"q1.zip", "q3.g"} & set(reached)
    with pytest.raises(ForgeError, match=r's\.address has no field "zap"\. Did you mean "zip"'):
        project.impact("s.address.zap")


def test_a_marked_property_marks_only_the_field_that_feeds_it(scratch):
    person = (
        "object: P\nkey: id\nproperties: {id: {type: text}, city: {type: text},\n"
        "  zip: {type: text, markings: [secret]}}\n"
        "---\nmapping: m\nobject: P@1\nreads: s\nkey: id\n"
        "properties: {id: id, city: {sql: address.city}, zip: {sql: address.zip}}\n"
        "---\nrole: low\nobjects: [P@1]\n"
    )
    files = {"s.jsonl": json.dumps(ROW), "ontology/p.yaml": person}
    scratch.source("path: s.jsonl, columns: {address: 'struct(city text, zip text)'}", files).build()
    assert scratch.rows("SELECT city, zip FROM objects.P", role="low") == [("Bonn", None)]
    assert scratch.rows("SELECT address.city, address.zip FROM raw.s", role="low") == [("Bonn", None)]


def test_a_field_masks_all_of_a_column_that_was_text_before(scratch):
    files = {"s.jsonl": json.dumps(ROW), "ontology/r.yaml": "role: low\nobjects: []\n"}
    scratch.source("path: s.jsonl", files).build()
    scratch.write({"transforms/s.yaml": "markings: {address.zip: [secret]}"})
    assert "Declare it as a struct" in scratch.forge("check", status=2).stderr
    scratch.source("path: s.jsonl, columns: {address: 'struct(city text, zip text)'}")
    assert scratch.rows("SELECT address FROM s", role="low") == [(None,)]
