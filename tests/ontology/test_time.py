from datetime import UTC, date, datetime, timedelta

import pytest
import time_machine
from things import declare, deliver

from forge_dagster import ForgeError
from forge_dagster.ontology.model import PropertyDef
from forge_dagster.ontology.parameters import convert_parameter

MACHINES = """
    object: Machine
    key: number
    properties: {number: {type: text}, name: {type: text}, state: {type: enum, values: [running, stopped]}}
    ---
    mapping: field
    object: Machine
    reads: field
    key: no
    valid_from: since
    properties: {number: no, name: name, state: state}
    """
HEADER = "no,since,name,state"
STATEMENTS = "SELECT property, value, valid_from::DATE::TEXT, valid_to::DATE::TEXT FROM statements.Machine"


def declare_plant(scratch):
    return declare(scratch, MACHINES, field=f"{HEADER} m1,2024-01-01,Press,running")


def build_plant(scratch):
    declare_plant(scratch).build()


@pytest.fixture
def plant(scratch):
    return declare_plant(scratch)


def test_late_data_slots_into_the_past_and_an_unchanged_property_gets_no_new_statement(plant):
    first = plant.build().report.run
    deliver(
        plant, field=f"{HEADER} m1,2024-01-01,Press,running m1,2024-03-01,Press,stopped m1,2024-06-01,Press,"
    ).build()
    assert plant.rows(f"{STATEMENTS} WHERE property <> 'number' ORDER BY known_from, 1, 2") == [
        ("name", "Press", "2024-01-01", None),
        ("state", "running", "2024-01-01", None),
        ("state", "running", "2024-01-01", "2024-03-01"),
        ("state", "stopped", "2024-03-01", "2024-06-01"),
    ]
    assert plant.value("SELECT state FROM objects.Machine") is None
    assert not plant.rows("FROM objects.Machine", valid_at=date(2023, 12, 31))
    both = f"""
        SELECT Machine.state, old.state FROM objects.machine(valid_at := DATE '2024-03-01')
        JOIN objects."Machine"(known_at => '{first}') old USING (number)
        """
    assert plant.rows(both, valid_at="2024-04-01") == [("stopped", "running")]
    assert plant.value(f"SELECT count(*) FROM field(known_at := '{first}')") == 1
    assert plant.value("SELECT count(known_to) FROM statements.Machine", known_at=first) == 0


def test_a_rebuild_that_changes_nothing_adds_nothing(built):
    plant = built(build_plant)
    statements, table = plant.rows("FROM statements.Machine ORDER BY ALL"), "objects.Machine"
    snapshots = len(plant.project.catalog().load_table(table).snapshots())
    assert "the result is unchanged" in plant.build(full=True)[table].reason
    assert len(plant.project.catalog().load_table(table).snapshots()) == snapshots
    assert not plant.edit("ontology/t.yaml", "key: no", "key: [no]  # as written on it").build().having("built")
    plant.edit("ontology/t.yaml", "name: {type: text}", "name: {type: text}, note: {type: text}").build()
    assert plant.rows("FROM statements.Machine ORDER BY ALL") == statements


def test_a_faulty_mapping_stays_readable_as_of_its_time_and_statements_name_its_version(plant):
    faulty = plant.edit("ontology/t.yaml", "name: name", "name: {sql: reverse(name)}").build().report.run
    assert "mapping field changed" in plant.edit("ontology/t.yaml", "reverse", "trim").build()["objects.Machine"].reason
    assert plant.value("SELECT name FROM objects.Machine", known_at=faulty, valid_at="2024-02-01") == "sserP"
    versions = dict(plant.rows("SELECT value, mapping_version FROM statements.Machine"))
    assert versions["sserP"] == versions["running"] != versions["Press"]


def test_earlier_states_are_resolved_by_the_type_as_it_was(plant):
    before = deliver(plant, field=f"{HEADER} m1,2024-01-01,Press,running m1,2024-03-01,Saw,running").build().report.run
    renamed = MACHINES.replace("name:", "title:") + "---\n    {migration: Machine, to: 2, forward: {title: name}}"
    plant.write({"ontology/t.yaml": renamed}).build()
    assert plant.value("SELECT name FROM objects.Machine", known_at=before, valid_at="2024-02-01") == "Press"
    plant.remove("ontology/t.yaml").build()
    plant.write({"ontology/t.yaml": renamed}).build()
    known = "SELECT property, known_to IS NULL FROM statements.Machine WHERE value = 'Saw' ORDER BY known_from"
    assert plant.rows(known) == [("name", False), ("title", False), ("title", True)]


def test_objects_follow_the_clock(plant):
    tomorrow = datetime.now(UTC) + timedelta(days=1)
    rows = " ".join(f"m{n},2024-01-01,Press,running" for n in range(9))
    plant.write({"transforms/stopped.sql": "SELECT number FROM objects.Machine WHERE state = 'stopped'"})
    deliver(plant, field=f"{HEADER} {rows} m1,{tomorrow.isoformat()},Press,stopped").build()
    assert (plant.status(), plant.rows("FROM stopped")) == ({}, [])
    with time_machine.travel(tomorrow):
        assert plant.value("SELECT state FROM objects.Machine WHERE number = 'm1'") == "stopped"
        assert plant.status()["objects.Machine"] == ("stale", "a valid time began or ended")
        assert plant.project.verify().ok
        assert plant.build()["objects.Machine"].mode == "incremental"
        assert (plant.status(), plant.rows("FROM stopped")) == ({}, [("m1",)])


def test_the_history_of_a_source_gives_valid_time_and_bridges_a_refused_version(scratch):
    mapping = MACHINES.replace("reads: field", "reads: s").replace("since", "_from\n    valid_to: _to")
    files = {
        f"2024-0{month}-01.csv": f"no,name,state\nm0,Saw,running\n{row}\n"
        for month, row in enumerate(["m1,Press,running", "m1,Press,rusty", "m1,Press,stopped", ""], 1)
    }
    scratch.source("path: '*.csv', mode: snapshot, key: no, dated_by: '%Y-%m-%d.csv'", files)
    scratch.write({"ontology/t.yaml": mapping.replace("_from\n    valid_to: _to", "name")})
    assert ["Read history.s instead" in str(warning) for warning in scratch.project.check()] == [True]
    scratch.write({"ontology/t.yaml": mapping.replace("reads: s", "reads: history.s")}).build()
    assert scratch.rows(f"{STATEMENTS} WHERE object = 'm1' AND property = 'state' ORDER BY 3") == [
        ("state", "running", "2024-01-01", "2024-03-01"),
        ("state", "stopped", "2024-03-01", "2024-04-01"),
    ]
    assert scratch.rows("SELECT number FROM objects.Machine") == [("m0",)]


def test_an_object_that_was_incomplete_in_the_past_is_listed_for_that_time(plant):
    plant.edit("ontology/t.yaml", "name: {type: text}", "name: {type: text, required: true}")
    deliver(plant, field=f"{HEADER} m1,2024-01-01,,running m1,2024-03-01,Press,running").build()
    assert not plant.rows("FROM forge.rejects")
    assert not plant.rows("FROM objects.Machine", valid_at="2024-02-01")
    assert plant.rows("SELECT object, property FROM forge.rejects", valid_at="2024-02-01") == [("m1", "name")]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        ("objects.Machine('2024-01-01')", "takes constant times by name"),
        ("objects.Machine(valid_on := '2024-01-01')", 'Did you mean "valid_at"'),
        ("objects.Machine(valid_at := 'May')", 'query:2: "May" is not a time'),
        ("objects.Machine(known_at := '2001-01-01')", "There was no table"),
        ("objects.Machin(valid_at := '2024-01-01')", 'Did you mean "objects.Machine"'),
        ("objects.Machine(\nvalid_at := '2024-01-01') WHERE nme = ''", 'query:3: objects.Machine has no column "nme"'),
        ("records.Machine", "There is no table"),
    ],
)
def test_a_mistake_in_a_timed_table_is_explained(built_once, call, message):
    plant = built_once(build_plant)
    with pytest.raises(ForgeError, match=message):
        plant.rows(f"SELECT {{valid_at: 1}}, struct_pack(known_at := 1)\nFROM {call}")


@pytest.mark.parametrize(
    ("field", "early"),
    [
        ("{}", "0000-10-17"),
        ("{}", "0001-01-01T00:00:00+02:00"),
        ("{{column: {}, timezone: Europe/Berlin}}", "0001-01-01"),
        ("{{sql: '{}::DATE'}}", "0000-10-17"),
    ],
)
def test_a_mapping_refuses_values_and_valid_times_before_the_year_one(scratch, field, early):
    ontology = f"""
        {{object: Person, key: id, properties: {{id: {{type: text}}, born: {{type: timestamp}}}}}}
        ---
        mapping: m
        object: Person
        reads: people
        key: id
        valid_from: {field.format("since")}
        properties: {{id: id, born: {field.format("born")}}}
        """
    rows = f"id,born,since a,{early},2024-01-01 b,2024-01-01,{early} c,0001-01-02,0001-01-02"
    declare(scratch, ontology, people=rows).build()
    assert scratch.rows("SELECT id FROM objects.Person") == [("c",)]
    refused = "SELECT record, property FROM forge.rejects WHERE reason LIKE '%before the year 1%' ORDER BY 1"
    assert scratch.rows(refused) == [("m:a", "born"), ("m:b", "valid_from")]


def test_an_action_refuses_a_parameter_before_the_year_one(engine):
    day = PropertyDef(name="day", kind="date", type="DATE")
    assert convert_parameter(engine, day, "1.1.0001") == "0001-01-01"
    with pytest.raises(ForgeError, match=r'day cannot be "0000-10-17": .* before the year 1'):
        convert_parameter(engine, day, "0000-10-17")
