"""What a release has stored or digested stays byte for byte the same, whatever the code is called today.

`stored_forms.json` was written by commit 1c22f2b, by running this file as a script. It may gain entries.
If one of them changes, users' tables are rebuilt after an upgrade: mend the code, not that file.
"""

import json
import sqlite3
import tempfile
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

import pytest
from keep_store import COMPANY
from projects import Scratch

from forge_dagster.core.digest import digest

PINNED = Path(__file__).with_name("stored_forms.json")

EVERY_KIND_OF_DECLARATION = {
    "transforms/parameters.yaml": """
        rate: 1.50
        since: 2024-01-02
        at: 2024-01-02T03:04:05+02:00
        local: 2024-01-02 03:04:05
        towns: [Bonn, Kiel]
        """,
    "transforms/late.sql": """
        SELECT id, part, price * $rate AS price, day, 'x' AS code, $at AS seen, $local AS seen_here, $towns AS towns
        FROM history.orders WHERE day > $since
        """,
    "transforms/late.yaml": """
        key: [id]
        columns: {id: bigint}
        markings: {price: [internal]}
        expect:
          - unique: [id, part]
          - not_null: part
          - range: {column: day, min: $since, max: 2030-01-01}
          - references: {column: part, to: erp.id}
          - {fresh: {column: day, within: 5200w}, severity: warn}
          - one_of: {column: code, values: [x, 1, true]}
          - matches: {column: code, pattern: '[a-z]'}
          - {holds: price > $rate, name: dear}
          - gx: {type: expect_column_mean_to_be_between, column: part, min_value: 0.5}
        """,
    "transforms/turns.csv": "id;part;day;heat;lon;lat;state\n1;1;01.02.2024;70,5;7,1;50,7;A\n",
    "transforms/turns.yaml": """
        columns: {day: date, heat: double, lon: double, lat: double}
        read: {date_format: '%d.%m.%Y', decimal: ','}
        """,
    "transforms/same.sql": "SELECT 'crm:2' AS left_record, 'web:1' AS right_record",
    "transforms/old_parts.sql": 'SELECT number, weight FROM objects."Part@1"',
    "ontology/turns.yaml": """
        object: Turn
        key: id
        properties:
          id: {type: text, pattern: '\\d+'}
          part: {type: reference, to: Part, required: true}
          heat: {type: number, unit: degC, scale: 2, min: -10.5, max: 100, resolve: quality}
          spot: {type: geometry}
          state: {type: enum, values: [open, done], resolve: latest}
          is_hot: {type: boolean, derived: heat > $rate}
        rules: {warm: heat > 0}
        ---
        mapping: turns
        object: Turn
        reads: turns
        key: id
        valid_from: day
        quality: {sql: '0.5'}
        on_invalid: abort
        properties:
          id: id
          part: {column: part, keyed_by: erp}
          heat: {column: heat, unit: degF}
          spot: {lon: lon, lat: lat}
          state: {column: state, values: {A: open}}
        ---
        {link: latest, between: [Part, Turn], cardinality: one_to_one, via: Turn.part}
        ---
        {link: claimed, between: [Person, Part], cardinality: many_to_many}
        ---
        {mapping: claimed, link: claimed, reads: claims, key: [part, owner],
         properties: {from_key: owner, to_key: part}}
        """,
}
MIGRATION = "{migration: Part, to: 2, forward: {weight: weight * 1000}, backward: {weight: weight / 1000}}"


def build(scratch):
    scratch.write(COMPANY).write(EVERY_KIND_OF_DECLARATION)
    scratch.edit("ontology/company.yaml", "identity: {", "identity: {crosswalk: same, ").project.check()
    scratch.build("objects.Part")
    scratch.edit("ontology/company.yaml", "unit: kg", "unit: g")
    scratch.edit("ontology/company.yaml", "object: Part, reads: erp", "object: Part@1, reads: erp")
    scratch.write({"ontology/migrations.yaml": MIGRATION}).build()
    scratch.project.act("move", "P3", {"to": "Aalen"}, valid_from="2024-01-01")
    scratch.project.confirm_match("Person", "crm:3", "web:2")
    scratch.project.resolve_conflict(scratch.value("SELECT id FROM forge.conflicts"), choose="P2", reason="Sold")
    scratch.project.withdraw("web", 1)


def stored_forms(scratch):
    """Digests and compiled declarations by their value. Of what differs from run to run, only the keys."""
    forms = {"versions.lock": (scratch.root / "ontology/versions.lock").read_text()}
    with closing(sqlite3.connect(scratch.root / ".forge/ledger.db")) as ledger:
        for dataset, code, checks in ledger.execute("SELECT dataset, code, checks FROM entries ORDER BY id"):
            forms[f"code of {dataset}"] = json.loads(code)
            for check in json.loads(checks):
                basis = {key: check["basis"][key] for key in ("expectation", "masks")}
                forms[f"check {check['name']} of {dataset}"] = basis
                forms |= {f"key {key} of a check": True for key in check}
        for table, body in ledger.execute('SELECT "table", body FROM states WHERE body NOTNULL ORDER BY entry'):
            state = json.loads(body)
            notes = state["notes"]
            forms |= {f"key {key} of a state": True for key in state}
            forms |= {
                f"key {key} in {part}": True for part in ("fields", "files") for each in state[part] for key in each
            }
            forms |= {f"note {key} of {table}": True for key in notes}
            for key in notes.keys() & {
                "recipe",
                "recipes",
                "model",
                "migrations",
                "columns",
                "basis",
                "match",
                "via",
                "between",
            }:
                forms[f"note {key} of {table}"] = notes[key]
            forms[f"columns of {table}"] = [f"{field['name']} {field['type']}" for field in state["fields"]]
        for kind, dataset, about in ledger.execute("SELECT kind, dataset, about FROM decisions"):
            forms[f"decision {kind} on {dataset}"] = json.loads(about)
    return forms


def test_digests_and_stored_json_are_those_of_the_first_release(scratch):
    build(scratch)
    pinned, found = json.loads(PINNED.read_text()), stored_forms(scratch)
    assert len(pinned) > 100
    assert {name: found.get(name) for name in pinned} == pinned


def test_a_digest_refuses_objects_whose_text_depends_on_python_names():
    @dataclass
    class Anything:
        name: str

    for value in (Anything("x"), {"a", "b"}, Path("x")):
        with pytest.raises(TypeError, match="cannot go into a digest"):
            digest([value])


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        build(project := Scratch(Path(folder) / "project"))
        lines = (f"{json.dumps(name)}: {json.dumps(form)}" for name, form in sorted(stored_forms(project).items()))
        PINNED.write_text("{\n" + ",\n".join(lines) + "\n}\n")
