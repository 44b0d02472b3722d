from datetime import UTC, date, datetime
from decimal import Decimal

import pytest

HEADER = "id,no,name,price,since,seen,ok\n"


@pytest.fixture
def parts(scratch):
    ontology = """
        object: Part
        key: number
        properties:
          number: {type: text}
          name: {type: text, required: true}
          price: {type: number, scale: 2}
          since: {type: date}
          seen: {type: timestamp}
          ok: {type: boolean}
          letters: {type: integer}
        ---
        mapping: erp
        object: Part
        reads: s
        key: [id]
        properties:
          {number: no, name: name, price: price, since: since, seen: seen, ok: ok, letters: {sql: length(name)}}
        """
    return scratch.source("path: '*.csv'", {"ontology/part.yaml": ontology})


def test_properties_get_their_types_and_objects_feed_transforms(parts):
    parts.write({"1.csv": HEADER + "1,P1,Bolt,0.25,2024-01-31,2024-01-31T12:00:00+01:00,yes\n"})
    parts.write({"transforms/names.sql": "SELECT name FROM objects.part"}).build()
    assert parts.rows("FROM objects.Part") == [
        ("P1", "Bolt", Decimal("0.25"), date(2024, 1, 31), datetime(2024, 1, 31, 11, tzinfo=UTC), True, 4)
    ]
    assert parts.value("FROM names") == "Bolt"


def test_records_with_one_key_are_one_object_and_a_record_without_gets_its_name(parts):
    parts.write({"1.csv": HEADER + "2,P1,Screw,1,,,\n1,P1,Bolt,,,,\na|b,,Nut,,,,\n"}).build()
    assert parts.rows("SELECT number, name, price FROM objects.Part ORDER BY 1") == [
        ("P1", "Bolt", 1),
        ("erp:a\\|b", "Nut", None),
    ]


def test_no_refused_row_vanishes(parts):
    build = parts.write(
        {"1.csv": HEADER + '1,P1,Bolt,0.255,,,\n2,P2,,,,,\n3,P3,Nut,,,,\n4,P4,Pin,"1,250",,,\n'}
    ).build()
    assert parts.rows("SELECT number FROM objects.Part") == [("P3",)]
    assert parts.rows("SELECT type, record, property, value FROM forge.rejects ORDER BY 2") == [
        ("Part", "erp:1", "price", "0.255"),
        ("Part", "erp:2", "name", None),
        ("Part", "erp:4", "price", "1,250"),
    ]
    assert build.check("objects.Part", "valid_records").failing_rows == 3


def test_on_invalid_abort_keeps_the_previous_objects(parts):
    parts.edit("ontology/part.yaml", "reads: s", "reads: s\non_invalid: abort").write(
        {"1.csv": HEADER + "1,P1,Bolt,,,,\n"}
    ).build()
    assert parts.write({"2.csv": HEADER + "2,P2,,,,,\n3,P3,Nut,,,,\n"}).build(ok=False).having("failed") == {
        "objects.Part"
    }
    assert parts.rows("SELECT number FROM objects.Part") == [("P1",)]
