from datetime import UTC, date, datetime
from decimal import Decimal

from things import declare, deliver

ITEMS = """
    object: Item
    key: id
    properties:
      id: {type: integer}
      name: {type: text}
      price: {type: number, scale: 2}
      sold: {type: boolean}
      made: {type: date}
      seen: {type: timestamp}
      until: {type: date}
      cost: {type: integer, markings: [secret]}
      spare: {type: integer}
    ---
    mapping: s
    object: Item
    reads: s
    key: id
    properties:
      id: id
      name: name
      price: price
      cost: cost
      sold: {sql: 'true'}
      made: {sql: "DATE '2024-03-31'"}
      seen: {sql: "TIMESTAMPTZ '2024-03-31 14:00:00+02'"}
      until: {sql: "DATE '10000-01-01'"}
    ---
    {role: low, objects: [Item@1]}
    """


def values(report):
    return {row["property"]: row["value"] for row in report.properties}


def test_values_are_text_unless_typed_ones_are_asked_for(scratch):
    declare(scratch, ITEMS, s="id,name,price,cost 1,nut,1.50,7").build()
    deliver(scratch, s="id,name,price,cost 1,nut,2.50,7").build()
    assert {type(value) for value in values(scratch.project.show("Item", 1)).values()} == {str, type(None)}

    report = scratch.project.show("Item", 1, typed=True, role="low")
    assert values(report) == {
        "id": 1,
        "name": "nut",
        "price": Decimal("2.50"),
        "sold": True,
        "made": date(2024, 3, 31),
        "seen": datetime(2024, 3, 31, 12, tzinfo=UTC),
        "until": "10000-01-01",
        "cost": "***",
        "spare": None,
    }
    assert [row["value"] for row in report.superseded] == [Decimal("1.50")]
    assert Decimal("2.50") in [row["value"] for row in report.timeline]
