import csv
import io
import json
import re
from datetime import UTC, date, datetime
from decimal import Decimal

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import shapely
from projects import Scratch
from things import declare, deliver, failing


class Refused(str):
    pass


def map_cases(scratch, path, cases):
    """Build one type with a property for each case, and return the outcome of each input by case.

    A case is a declaration, a field that reads the column `v`, and its inputs. Each input has a row to itself.
    """
    owners = [name for name, (_, _, inputs) in cases.items() for _ in inputs]
    columns = {"id": list(range(len(owners))), "zero": [0 if owner == "point" else None for owner in owners]}
    for name, (_, _, inputs) in cases.items():
        remaining = iter(inputs)
        columns[f"in_{name}"] = [next(remaining) if owner == name else None for owner in owners]
    if path.endswith(".parquet"):
        pq.write_table(pa.table(columns), scratch.root / path)
    else:
        text = io.StringIO()
        csv.writer(text).writerows([columns, *zip(*columns.values(), strict=True)])
        scratch.write({path: text.getvalue().encode()})

    properties = ", ".join(f"{name}: {spec}" for name, (spec, _, _) in cases.items())
    fields = ", ".join(name + ": " + re.sub(r"\bv\b", f"in_{name}", field) for name, (_, field, _) in cases.items())
    ontology = f"""
        {{object: T, key: id, properties: {{id: {{type: integer}}, {properties}}}}}
        ---
        {{mapping: m, object: T, reads: s, key: id, properties: {{id: id, {fields}}}}}
        """
    scratch.source(f"path: {path}", {"ontology/t.yaml": ontology}).build()

    by_row = {row["id"]: row[owners[row["id"]]] for row in scratch.project.query("FROM objects.T").to_pylist()}
    for row, name, reason in scratch.rows("SELECT record[3:]::INTEGER, property, reason FROM forge.rejects"):
        assert name == owners[row]
        by_row[row] = Refused(reason)
    return {name: [by_row[row] for row, owner in enumerate(owners) if owner == name] for name in cases}


def assert_outcomes(found, expected):
    assert len(found) == len(expected)
    for one, other in zip(found, expected, strict=True):
        assert isinstance(one, Refused) == isinstance(other, Refused), (one, other)
        assert other in one if isinstance(other, Refused) else one == other


def wkb(text):
    return shapely.to_wkb(shapely.from_wkt(text), flavor="iso")


def utc(*parts):
    return datetime(*parts, tzinfo=UTC)


CASES = {
    "integer": ("{type: integer, min: 1, max: 9}", "v", {
        " 7": 7, "": None, "1.5": Refused("not a valid integer"), "0": Refused("minimum of 1"), "10": Refused("maximum")
    }),
    "number": ("{type: number}", "v", {"0.25": 0.25, "1,250": Refused("valid number"), "NaN": Refused("valid number")}),
    "money": ("{type: number, scale: 2, unit: EUR}", "{column: v, unit: EUR}", {
        "12345678901234567890.10": Decimal("12345678901234567890.10"), "0.255": Refused("2 decimal places")
    }),
    "pounds": ("{type: number, unit: kg, max: 50}", "{column: v, unit: lb}", {
        "100": 45.359237, "111": Refused("maximum of 50 kg"), "x": Refused("valid number")
    }),
    "fahrenheit": ("{type: number, unit: degC}", "{column: v, unit: °F}", {"212": 100, "32": 0, "-40": -40}),
    "kelvin": ("{type: number, unit: K, scale: 2}", "{column: v, unit: degF}", {
        "32": Decimal("273.15"), "-459.67": 0, "1": Decimal("255.93"), "1e30": Refused("valid number")
    }),
    "rounding": ("{type: number, unit: kg, scale: 0}", "{column: v, unit: g}", {"1500": 2, "-1500": -2, "1499": 1}),
    "price": ("{type: number, unit: EUR/kg, scale: 2}", "{column: v, unit: EUR/lb}", {"1": Decimal("2.20")}),
    "angle": ("{type: number, unit: rad, scale: 6}", "{column: v, unit: degree}", {"180": Decimal("3.141593")}),
    "boolean": ("{type: boolean}", "v", {"yes": True, "0": False, "maybe": Refused("valid boolean")}),
    "date": ("{type: date, min: 2000-01-01}", "v", {
        "31.01.2024": date(2024, 1, 31), "Jan 5, 2024": date(2024, 1, 5), "03/04/2024": Refused("valid date"),
        "1999-12-31": Refused("minimum"),
    }),
    "zone": ("{type: timestamp}", "{column: v, timezone: Europe/Berlin}", {
        "2024-07-01 12:00": utc(2024, 7, 1, 10), "2024-07-01T12:00:00Z": utc(2024, 7, 1, 12),
        "2024-10-27 02:30": utc(2024, 10, 27, 1, 30), "2024-03-31 02:30": Refused("Europe/Berlin skip this time"),
        "noon": Refused("valid timestamp"),
    }),
    "pattern": ("{type: text, pattern: '.+@.+'}", "v", {"a@b": "a@b", "": None, "a@": Refused("does not match")}),
    "enum": ("{type: enum, values: {a: First, 1: Second}}", "v", {"a": "a", "1": "1", "A": Refused("not one of a, 1")}),
    "table": ("{type: enum, values: [retail, trade]}", "{column: v, values: {R: retail, 01: trade, '-': null}}", {
        "R ": "retail", "01": "trade", "-": None, "": None, "retail": Refused("but not this")
    }),
    "flags": ("{type: boolean}", "{column: v, values: {X: true, O: false}}", {"X": True, "O": False}),
    "sql": ("{type: integer}", "{sql: 'v::INTEGER * 2'}", {"4": 8, "": None, "four": Refused("SQL fails")}),
    "geometry": ("{type: geometry}", "v", {
        "POINT (1 2)": wkb("POINT (1 2)"), ' {"type": "Point", "coordinates": [3, 4]}': wkb("POINT (3 4)"), "": None,
        "POLYGON ((0 0, 1 1, 1 0, 0 1, 0 0))": Refused("Self-intersection"), "Bonn": Refused("neither WKT nor GeoJSON"),
        "{}": Refused("neither"), "CIRCULARSTRING (0 0, 1 1, 2 0)": Refused("neither"),
    }),
    "point": ("{type: geometry}", "{lon: zero, lat: v}", {
        "50.7": wkb("POINT (0 50.7)"), "91": Refused("latitude is between"), "": Refused("only count together")
    }),
}  # fmt: skip


TYPED_CASES = {
    "integer": ("{type: integer}", "v", [2.0, 2.5], [2, Refused("integer")]),
    "number": ("{type: number}", "v", [Decimal("0.100000000000000000")], [0.1]),
    "money": ("{type: number, scale: 2}", "v", [19.99, 0.125], [Decimal("19.99"), Refused("2 decimal places")]),
    "date": ("{type: date}", "v", [datetime(2024, 1, 1), datetime(2024, 1, 1, 9)], [date(2024, 1, 1), Refused("date")]),
    "zone": ("{type: timestamp}", "{column: v, timezone: Asia/Tokyo}", [date(2024, 1, 2)], [utc(2024, 1, 1, 15)]),
    "wkb": ("{type: geometry}", "v", [wkb("POINT (1 2)"), b"no"], [wkb("POINT (1 2)"), Refused("not WKB")]),
    "geojson": ("{type: geometry}", "v", [{"type": "Point", "coordinates": [1, 2]}], [wkb("POINT (1 2)")]),
    "table": ("{type: text}", "{column: v, values: {1: one, true: yes}}", [1, 2], ["one", Refused("not this")]),
}


@pytest.fixture(scope="module")
def from_text(tmp_path_factory):
    return map_cases(Scratch(tmp_path_factory.mktemp("text")), "1.csv", CASES)


@pytest.fixture(scope="module")
def from_typed_columns(tmp_path_factory):
    cases = {name: case[:3] for name, case in TYPED_CASES.items()}
    return map_cases(Scratch(tmp_path_factory.mktemp("typed")), "1.parquet", cases)


@pytest.mark.parametrize("case", CASES)
def test_text_is_converted_or_refused_with_a_reason(from_text, case):
    assert_outcomes(from_text[case], list(CASES[case][2].values()))


@pytest.mark.parametrize("case", TYPED_CASES)
def test_typed_columns_are_converted_exactly(from_typed_columns, case):
    assert_outcomes(from_typed_columns[case], TYPED_CASES[case][3])


PARTS = """
    object: Part
    key: number
    properties:
      number: {type: text}
      gross: {type: number, scale: 2, derived: net * 1.19, max: 500}
      label: {type: text, derived: "name || ' at ' || gross"}
      name: {type: text, required: true}
      net: {type: number, scale: 2, min: 0}
      kind: {type: enum, values: [own, bought]}
    rules: {bought_has_price: "kind <> 'bought' OR net IS NOT NULL"}
    ---
    {mapping: erp, object: Part, reads: erp, key: [plant, id], properties: {number: no, net: net, kind: kind}}
    ---
    {mapping: pim, object: Part, reads: pim, key: id, properties: {number: no, name: name}}
    """
ERP = "plant,id,no,net,kind"


def declare_parts(scratch):
    return declare(scratch, PARTS, erp=f"{ERP} a|b,1,P1,0.25,own", pim="id,no,name 1,P1,Bolt 2,,Nut")


def build_parts(scratch):
    declare_parts(scratch).build()


def build_aborting_parts(scratch):
    declare_parts(scratch).edit("ontology/t.yaml", "reads: erp", "reads: erp, on_invalid: abort").build()


@pytest.fixture
def parts(scratch):
    return declare_parts(scratch)


def test_records_with_one_key_are_one_object_and_a_record_without_gets_its_name(built):
    parts = built(build_parts)
    parts.write({"transforms/names.sql": "SELECT label FROM objects.part WHERE label NOTNULL"}).build()
    assert parts.rows("FROM identity.Part ORDER BY 1") == [("erp:a\\|b|1", "P1"), ("pim:1", "P1"), ("pim:2", "pim:2")]
    assert parts.value("FROM names") == "Bolt at 0.30"
    assert parts.rows("SELECT property FROM statements.Part WHERE object = 'pim:2'") == [("name",)]
    assert not parts.rows("FROM statements.Part WHERE property IN ('gross', 'label')")
    assert parts.project.catalog().load_table("objects.Part").scan().to_arrow().num_rows == 2


def test_an_object_that_breaks_a_constraint_is_withheld_and_listed_with_its_records(parts):
    erp = f"{ERP} a,1,P1,,bought a,2,P2,1,own a,3,P3,450,own a,4,P4,, ,,P5,1,own"
    build = deliver(parts, erp=erp, pim="id,no,name 1,P1,Bolt 3,P3,Nut 4,P4,Pin").build()
    assert parts.rows("SELECT number FROM objects.Part") == [("P4",)]
    assert parts.rows("SELECT record, object, property, value, dataset FROM forge.rejects ORDER BY 1") == [
        ("erp:a|1", "P1", None, "net = NULL, kind = bought", "erp"),
        ("erp:a|2", "P2", "name", None, "erp"),
        ("erp:a|3", "P3", "gross", "535.5000", "erp"),
        ("erp:|", None, None, '{"plant":null,"id":null,"no":"P5","net":"1","kind":"own"}', "erp"),
        ("pim:1", "P1", None, "net = NULL, kind = bought", "pim"),
        ("pim:3", "P3", "gross", "535.5000", "pim"),
    ]
    checks = ("valid_erp", "derived_gross", "required_name", "rule_bought_has_price")
    assert failing(build, "objects.Part") == dict.fromkeys(checks, 1)


@pytest.mark.slow
def test_a_refused_update_leaves_the_last_accepted_values_while_they_meet_the_type(built):
    parts = built(build_parts)
    deliver(parts, erp=f"{ERP} a|b,1,P1,-1,bought").build()
    parts.build(full=True)
    assert parts.rows("SELECT net, kind FROM objects.Part WHERE number = 'P1'") == [(Decimal("0.25"), "own")]
    assert parts.rows("SELECT property, value FROM forge.rejects") == [("net", "-1")]
    assert parts.project.verify().ok
    parts.edit("ontology/t.yaml", "min: 0", "min: 1").build()
    assert parts.value("SELECT net FROM objects.Part WHERE number = 'P1'") is None


def test_an_accepted_value_is_not_kept_once_its_code_has_changed(built):
    parts = built(build_parts)
    deliver(parts, erp=f"{ERP} a|b,1,P1,-1,own").edit(
        "ontology/t.yaml", "net: net", "net: {sql: net::DOUBLE * 2}"
    ).build()
    assert parts.rows("SELECT net, kind FROM objects.Part WHERE number = 'P1'") == [(None, "own")]


def test_changed_code_does_not_make_old_data_the_latest(scratch):
    mapping = (
        "---\n{{mapping: {0}, object: T, reads: {0}, key: id, properties: {{id: id, mass: {{column: v, unit: kg}}}}}}\n"
    )
    type_ = "{object: T, key: id, properties: {id: {type: number}, mass: {type: number, unit: kg }}}\n"
    declare(scratch, type_ + mapping.format("a") + mapping.format("b"), a="id,v 1,1", b="id,v").build()
    deliver(scratch, b="id,v 1,2").build()
    scratch.edit("ontology/t.yaml", "v, unit: kg", "v, unit: t").build()
    assert scratch.project.show("T", 1).properties[1]["value"] == "2000.0"


def test_a_required_key_is_one_that_a_source_gives(parts):
    parts.edit("ontology/t.yaml", "number: {type: text}", "number: {type: text, required: true}").build()
    assert parts.rows("SELECT record, property FROM forge.rejects") == [("pim:2", "number")]


def test_an_undated_mapping_of_a_source_that_keeps_every_row_is_warned_of(parts):
    parts.edit("forge.yaml", "pim.csv, mode: snapshot", "'pim*.csv'")
    assert ["all rows of a record hold at once" in str(warning) for warning in parts.project.check()] == [True]


@pytest.mark.slow
@pytest.mark.parametrize(("row", "check"), [("a,2,P1,-1,own", "valid_erp"), ("a,2,P2,1,own", "complete_erp")])
def test_an_abort_publishes_none_of_the_types_tables(built, row, check):
    parts = built(build_aborting_parts)
    tables = [
        f"FROM {name} ORDER BY ALL" for name in ("objects.Part", "statements.Part", "identity.Part", "forge.rejects")
    ]
    before = [parts.rows(sql) for sql in tables]
    build = deliver(parts, erp=f"{ERP} a,9,P1,7,own {row}").build(ok=False)
    assert build.having("failed") == {"objects.Part"}
    assert build.check("objects.Part", check).severity == "abort"
    assert [parts.rows(sql) for sql in tables] == before
    assert parts.status()["objects.Part"][0] == "failed"
    deliver(parts, erp=f"{ERP} a,9,P1,8,own").build()
    assert parts.rows("SELECT value FROM statements.Part WHERE property = 'net' ORDER BY known_from") == [
        ("0.25",),
        ("8.00",),
    ]


def test_a_mapping_that_fails_as_a_whole_fails_its_type_and_keeps_the_objects(built):
    parts = built(build_parts)
    parts.edit("ontology/t.yaml", "name: name", """name: {sql: "if(id = '9', error('no nines'), name)"}""").build()
    build = deliver(parts, pim="id,no,name 9,P1,Bolt").build(ok=False)
    assert build.having("failed") == {"objects.Part"}
    assert "no nines" in build["objects.Part"].error
    assert parts.status()["objects.Part"][0] == "failed"
    assert parts.value("SELECT count(name) FROM objects.Part") == 2


@pytest.mark.slow
def test_any_name_may_be_a_propertys_and_a_columns(scratch, monkeypatch):
    monkeypatch.setattr("forge_dagster.pipeline.context.MAX_CHANGE_IN_SMALL_TABLE", 1000)
    names = ["object", "record", "mapping", "instant", "valid_from", "faults", "breach", "value", "select", "Größe's"]
    properties = {name: {"type": "reference", "to": "T 1", "required": True} for name in names[1:]}
    documents = [
        {"object": "T 1", "key": "object", "properties": {"object": {"type": "text"}, **properties}},
        {"mapping": "m 1", "object": "T 1", "reads": "s", "key": "record", "properties": {n: n for n in names}},
    ]
    declare(scratch, "\n---\n".join(map(json.dumps, documents)), s=",".join(names))
    for value in "ab":
        rows = [",".join(names), ",".join(value * len(names)), ",".join(value * (len(names) - 1) + "z"), "x,x,,,,,,,,"]
        assert "in full" not in deliver(scratch, s=" ".join(rows)).build()["objects.T 1"].reason
        assert scratch.rows('FROM objects."T 1"', valid_at="2020-01-01") == [(value,) * len(names)]
    assert [row["value"] for row in scratch.project.show("T 1", "b").losers] == ["z"]
    assert scratch.value("""SELECT count(*) FROM statements."T 1" WHERE in_force""") == len(names)
    assert scratch.project.verify().ok
