"""Files with so many columns of one type that these share their conversion."""

from datetime import date
from decimal import Decimal

import pyarrow as pa
import pytest

from forge_dagster import ForgeError

NUMBERS, DAYS = [f"n{index}" for index in range(20)], [f"d{index}" for index in range(20)]
TYPES = {**dict.fromkeys(NUMBERS, "DECIMAL(9,2)"), **dict.fromkeys(DAYS, "DATE")}


def table(*changes):
    """Each argument makes a row, and says where that differs from the usual one."""
    usual = {"cell": " x", **{name: name[1:] for name in NUMBERS}, **dict.fromkeys(DAYS, "03/04/2024")}
    return "\n".join(";".join(row) for row in (usual, *((usual | change).values() for change in changes)))


def test_one_cell_shows_the_conventions_of_all(read):
    first, second = read(table({"n3": "1.234", "n4": " ", "d5": ""}, {"n19": " 7,5", "d19": "03/14/2024"}), TYPES)
    usual = {"cell": " x", **{name: int(name[1:]) for name in NUMBERS}, **dict.fromkeys(DAYS, date(2024, 3, 4))}
    assert first == usual | {"n3": 1234, "n4": None, "d5": None, "_line": 2}
    assert second == usual | {"n19": Decimal("7.5"), "d19": date(2024, 3, 14), "_line": 3}


def test_the_first_bad_value_is_named(read):
    with pytest.raises(ForgeError, match=r'f.csv:3: "seven" in column "n17"'):
        read(table({"d0": "14/03/2024"}, {"n17": "seven", "n18": "eight"}, {"n1": "one"}), TYPES)


def test_a_bad_row_is_quarantined(scratch):
    columns = ", ".join(f"{name}: '{type_}'" for name, type_ in TYPES.items())
    content = table({"d0": "14/03/2024"}, {"n17": "seven"}, {"n1": "100"})
    scratch.source(f"path: f.csv, on_invalid: quarantine, columns: {{{columns}}}", {"f.csv": content}).build()
    assert scratch.rows('SELECT line, "column", value FROM forge.quarantine') == [(3, "n17", "seven")]
    assert scratch.rows("SELECT n1, n17 FROM s ORDER BY n1") == [(1, 17), (100, 17)]


def test_typed_columns_are_converted(read):
    values = pa.table({name: [index, None] for index, name in enumerate(NUMBERS)})
    rows = read(values, dict.fromkeys(NUMBERS, "DOUBLE"), name="f.parquet")
    assert [[row[name] for name in NUMBERS] for row in rows] == [list(range(20)), [None] * 20]
