"""The commands that write project files."""

import json

import jsonschema
import pytest
from projects import REPOSITORY
from ruamel.yaml import YAML


def test_source_add_declares_what_the_whole_files_hold(scratch):
    header = "id;zip;price;day;when;vague;note\n"
    scratch.write(
        {
            "forge.yaml": "# Mine.\nname: t\n",
            "in/1.csv": header + "1;01067;5;31.01.2024;2024-01-01T10:00:00Z;03/04/2024;7\n" * 3000,
            "in/2.csv": header + "2;53111;1.234,5;01.02.2024;;05/06/2024;seven\n",
        }
    )
    done = scratch.forge("source", "add", "sales", "in/*.csv", "--json")
    assert list(json.loads(done.stdout)["columns"].values()) == [
        "bigint",
        "text",
        "decimal(18,4)",
        "date",
        "timestamptz",
        "text",
        "text",
    ]
    assert "read.date_format" in done.stderr
    assert (scratch.root / "forge.yaml").read_text().startswith("# Mine.")
    assert scratch.build()["sales"].rows == 3001
    assert "already declares" in scratch.forge("source", "add", "Sales", "in/*.csv", status=2).stderr


@pytest.mark.slow
def test_the_schemas_accept_the_examples_and_refuse_a_typo(scratch):
    scratch.forge("schemas", "out")
    for kind, pattern in {
        "forge": "forge.yaml",
        "dataset": "transforms/[!p]*.yaml",
        "ontology": "ontology/*.yaml",
    }.items():
        schema = json.loads((scratch.root / f"out/{kind}.schema.json").read_text())
        files = [*REPOSITORY.glob(pattern), *(REPOSITORY / "examples/flights").glob(pattern)]
        for document in (document for file in files for document in YAML(typ="safe").load_all(file)):
            jsonschema.validate(json.loads(json.dumps(document, default=str)), schema)
            with pytest.raises(jsonschema.ValidationError):
                jsonschema.validate({**document, "typo": 1}, schema)


def test_the_schemas_describe_settings_by_their_docstrings(scratch):
    scratch.forge("schemas", "out")
    schema = json.loads((scratch.root / "out/forge.schema.json").read_text())
    assert schema["$defs"]["EngineSettings"]["properties"]["threads"]["description"].startswith("How many threads")
    # This one is inherited.
    assert "description" in schema["properties"]["mainline"]


@pytest.mark.slow
def test_the_hook_refuses_a_cycle_at_check_in_even_if_it_is_only_staged(scratch):
    scratch.forge("init", ".")
    assert "already has" in scratch.forge("init", ".", status=2).stderr
    scratch.git("init", "-q", "-b", "main")
    scratch.git("config", "core.hooksPath", ".githooks")
    scratch.commit()
    scratch.edit("transforms/orders.sql", "FROM submitted", "FROM submitted, daily_revenue")
    scratch.git("add", "-A")
    scratch.edit("transforms/orders.sql", ", daily_revenue", "")
    assert "These form a cycle" in scratch.git("commit", "-m", "Cycle", status=1).stderr
    scratch.edit("transforms/orders.sql", "'paid'", "'open'")
    assert "FAIL orders" in scratch.git("commit", "-am", "Wrong", status=1).stderr


def test_source_add_finds_the_rows_of_an_answer_and_leaves_room(scratch):
    def answer(*items):
        return json.dumps({"requestId": "r", "links": [{"rel": "a"}] * 3, "data": {"items": items}})

    first = {"id": 1, "credit": 1500, "rate": 0.5, "opened": "2016-09-01T00:00:00", "zip": "53111"}
    first |= {"owner": {"homeTown": "Bonn", "order": 2, "born": "1990-01-31"}, "tags": ["a"], "byYear": {"2020": 1}}
    scratch.write({"d/0.json": answer(), "d/1.json": answer(first)}).forge("source", "add", "s", "d/*.json")
    source = YAML(typ="safe").load(scratch.root / "forge.yaml")["sources"]["s"]
    assert source["read"] == {"rows": "data.items"}
    assert source["columns"]["owner"] == 'struct(homeTown text, "order" bigint, born date)'
    assert (source["columns"]["tags"], source["columns"]["byYear"]) == ("text[]", "text")
    later = {"id": 2, "credit": 99.95, "rate": 0.125, "opened": "2016-09-02T08:30:00", "zip": "01067"}
    scratch.write({"d/2.json": answer(later)}).build()
    assert scratch.rows("SELECT credit::DOUBLE, rate::DOUBLE, hour(opened), zip FROM s WHERE id = 2") == [
        (99.95, 0.125, 8, "01067")
    ]


def test_source_add_takes_a_statement_without_a_header(scratch):
    rows = "2024-03-01,$4.50,7\n2024-03-02,($1.25),n/a\n"
    done = scratch.write({"1.csv": rows}).forge("source", "add", "s", "1.csv", "--json")
    assert json.loads(done.stdout)["columns"] == {"column1": "date", "column2": "decimal(18,2)", "column3": "text"}
    assert "no header" in done.stderr
    assert "read.nulls" in done.stderr
    assert scratch.build()["s"].rows == 2


def test_source_add_picks_no_type_that_changes_a_value(scratch):
    rows = (
        "ip;long;other;measured\n10.100.200.250;12345678901.12345678;1,5;0.1234567891\n192.168.100.200;0.5;2,5;1e-9\n"
    )
    done = scratch.write({"1.csv": rows}).forge("source", "add", "s", "1.csv", "--json")
    assert list(json.loads(done.stdout)["columns"].values()) == ["text", "decimal(38,8)", "text", "double"]
    scratch.build()
