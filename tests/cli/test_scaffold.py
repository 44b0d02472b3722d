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
        "decimal(20,1)",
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


def test_source_add_picks_no_type_that_changes_a_value(scratch):
    rows = (
        "ip;long;other;measured\n10.100.200.250;12345678901.12345678;1,5;0.1234567891\n192.168.100.200;0.5;2,5;1e-9\n"
    )
    done = scratch.write({"1.csv": rows}).forge("source", "add", "s", "1.csv", "--json")
    assert list(json.loads(done.stdout)["columns"].values()) == ["text", "decimal(38,8)", "text", "double"]
    scratch.build()
