import gzip
import io
import re
import zipfile
from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal
from pathlib import Path

import pytest
from openpyxl import Workbook, load_workbook
from openpyxl.utils.datetime import CALENDAR_MAC_1904

from forge_dagster import ForgeError

MONEY = "DECIMAL(12,2)"


def book(*rows, formats=(), epoch=None, **sheets):
    made = Workbook()
    made.epoch = epoch or made.epoch
    for name, content in {"Sheet": rows, **sheets}.items():
        sheet = made.active if name == "Sheet" else made.create_sheet(name)
        sheet.sheet_state = "hidden" if name == "Hidden" else "visible"
        for row in content:
            sheet.append(row)
    for cell, form in dict(formats).items():
        made.active[cell].number_format = form
    made.save(out := io.BytesIO())
    return out.getvalue()


def edited(content, member, old, new):
    with zipfile.ZipFile(io.BytesIO(content)) as source, zipfile.ZipFile(out := io.BytesIO(), "w") as target:
        for name in source.namelist():
            text = source.read(name).decode()
            assert member not in name or re.search(old, text)
            target.writestr(name, re.sub(old, new, text) if member in name else text)
    return out.getvalue()


def test_cells_keep_their_types_and_their_lines(read):
    header = [None, "no", "sum", "day", "at", "clock", "ok", "zip", "mixed", "took"]
    first = [
        None,
        1,
        0.1 + 0.2,
        date(2024, 3, 14),
        datetime(2024, 3, 14, 10, 30),
        time(9, 5),
        True,
        1067,
        5,
        timedelta(hours=30),
    ]
    second = [None, 2.0, 7, date(2024, 12, 1), datetime(2024, 12, 1), None, False, 53111, "a_x000D_b"]
    content = book([None, "Sales of March"], [], header, first, [None, " "], second, formats={"H4": "00000"})
    rows = read(edited(content, "sheet1", '<dimension ref=".*?"', '<dimension ref="A1"'), name="f.xlsx")
    assert list(rows[0]) == [*header[1:], "_line"]
    assert [list(row.values()) for row in rows] == [
        [1, 0.3, date(2024, 3, 14), datetime(2024, 3, 14, 10, 30), time(9, 5), True, "01067", "5", "30:00:00", 4],
        [2, 7.0, date(2024, 12, 1), datetime(2024, 12, 1), None, False, "53111", "a\rb", None, 6],
    ]
    assert read(gzip.compress(content), name="f.xlsx.gz") == rows


@pytest.mark.parametrize("name", ["kinds.xls", "kinds.ods"])
def test_xls_and_ods_as_libreoffice_saves_them(read, name):
    """Both have a title, an empty first column, two rows with each kind of cell, and a remark below."""
    content = (Path(__file__).with_name("samples") / name).read_bytes()
    first, second = read(content, {"ok": "BOOLEAN"}, "f")
    assert first == {
        "n": 1,
        "f": 0.1,
        "long": 123456789012345,
        "day": date(2024, 3, 14),
        "old": date(1850, 1, 2),
        "at": datetime(2024, 3, 14, 10, 30, 1),
        "clock": time(9, 5),
        "took": "30:00:00",
        "ok": True,
        "zip": "01067",
        "err": "#DIV/0!",
        "sum": 0.3,
        "text": " a  b\nc 😀",
        "_line": 4,
    }
    assert (second["zip"], second["at"]) == ("53111", datetime(2024, 3, 15))
    with pytest.raises(ForgeError, match="not a whole"):
        read(content[: len(content) // 2], name=name)


def test_text_that_is_named_xls_is_read_as_text(read):
    assert read("a\tb\n1\tx\n", name="f.xls") == [{"a": "1", "b": "x", "_line": 2}]


@pytest.mark.parametrize(
    ("value", "edit", "expected"),
    [
        (7, ("<v>7<", "<v>9007199254740993<"), 9007199254740993),
        (date(1850, 1, 2), None, date(1850, 1, 2)),
        ("x", ("<t>x<", "<t> x <"), " x "),
        ("#N/A", None, "#N/A"),
    ],
)
def test_what_the_faster_library_would_change_is_read_exactly(read, value, edit, expected):
    content = book(["v"], [value])
    assert read(edited(content, "sheet1", *edit) if edit else content, name="f.xlsx") == [{"v": expected, "_line": 2}]


def test_a_number_stays_itself_beside_text_with_a_decimal_comma(read):
    rows = read(book(["v"], [1.125], ["1.234,5"], [-0.05]), {"v": "DECIMAL(9,3)"}, "f.xlsx")
    assert [row["v"] for row in rows] == [Decimal("1.125"), Decimal("1234.5"), Decimal("-0.05")]


@pytest.mark.parametrize(("epoch", "serial"), [(None, 45365), (CALENDAR_MAC_1904, 43903)])
def test_a_number_in_a_date_column_counts_from_the_workbooks_epoch(read, epoch, serial):
    rows = read(
        book(["d"], [serial], [date(2024, 3, 14)], ["14.03.2024"], [20240314], epoch=epoch), {"d": "DATE"}, "f.xlsx"
    )
    assert [row["d"] for row in rows] == [date(2024, 3, 14)] * 4


def test_the_one_sheet_with_content_is_read_or_the_one_that_is_named(read):
    assert read(book(Data=[["a"], [1]], Hidden=[["b"], [2]]), name="f.xlsx") == [{"a": 1, "_line": 2}]
    both = book(["a"], [1], Kunden=[["b"], [2]])
    assert read(both, name="f.xlsx", sheet="kunden") == [{"b": 2, "_line": 2}]
    with pytest.raises(ForgeError, match=r"Sheet, Kunden.*read: \{sheet:"):
        read(both, name="f.xlsx")
    with pytest.raises(ForgeError, match='Did you mean "Kunden"'):
        read(both, name="f.xlsx", sheet="Kunde")


def test_a_formula_gives_its_stored_result(read):
    content = book(["a", "b"], [1, "=A2+1"])
    assert read(edited(content, "sheet1", "<v ?/>", "<v>2</v>"), name="f.xlsx") == [{"a": 1, "b": 2, "_line": 2}]
    for uncalculated in (content, edited(content, "sheet1", "<v ?/>", "<v>0</v>")):
        with pytest.raises(ForgeError, match=r"f\.xlsx:2: The formula in B2 has no stored result"):
            read(uncalculated, name="f.xlsx")


@pytest.mark.parametrize(
    ("rows", "columns", "said"),
    [
        ([["v"], [1], ["#DIV/0!"]], {"v": MONEY}, 'f.xlsx:3: "#DIV/0!" in column "v" is not a valid'),
        ([["v"], [1.005]], {"v": MONEY}, '"1.005" in column "v" does not fit decimal(12,2) exactly'),
        ([["v"], [1.23456789012345e17]], {"v": "BIGINT"}, "does not fit bigint exactly"),
        ([["v"], [2024]], {"v": "DATE"}, "is not a date"),
        ([["v"], ["1,234"], [2.5]], {"v": "DOUBLE"}, "either a decimal mark or a thousands separator"),
    ],
)
def test_a_cell_that_would_change_is_refused(read, rows, columns, said):
    with pytest.raises(ForgeError) as raised:
        read(book(*rows), columns, "f.xlsx")
    assert said in str(raised.value)


def test_xml_entities_are_not_expanded(read):
    content = edited(book(["v"], ["x"]), "sheet1", "^<worksheet", '<!DOCTYPE w [<!ENTITY e "boom">]><worksheet')
    with pytest.raises(ForgeError, match="not a whole xlsx workbook"):
        read(edited(content, "sheet1", "<t>x", "<t>&e;"), name="f.xlsx")


def test_a_workbook_is_a_source_like_any_other(scratch):
    scratch.write({"it's ä/a b.xlsx": book(["Id", "Day"], [1, date(2024, 3, 14)]), "it's ä/~$a b.xlsx": b"lock"})
    scratch.forge("source", "add", "s", "it's ä/*.xlsx")
    scratch.build()
    assert scratch.rows("FROM s") == [(1, date(2024, 3, 14))]
    assert scratch.value("SELECT reading->>'sheet' FROM forge.deliveries") == "Sheet"


@pytest.mark.slow
def test_an_export_for_spreadsheets_holds_no_formula(scratch):
    values = ["=1+1", "+cmd|' /C x'!A0", "@x", "-2", "#N/A", "a\x1b_x0041_\r"]
    texts = ", ".join(
        f"'{value}' AS \"={number}\"" for number, value in enumerate(v.replace("'", "''") for v in values)
    )
    sql = f"SELECT {texts}, 1.50 AS n, 9007199254740993 AS long, TIMESTAMPTZ '2024-01-01 01:00:00+01' AS t, [1] AS l"
    scratch.write({"forge.yaml": "name: t\n"}).forge("query", sql, "--output", "r.xlsx")
    header, row = load_workbook(scratch.root / "r.xlsx").active.iter_rows()
    assert {cell.data_type for cell in (*header, *row[:6])} == {"s"}
    scratch.source("path: r.xlsx").build()
    assert scratch.rows("FROM s") == [
        (*values, 1.5, "9007199254740993", datetime(2024, 1, 1, tzinfo=UTC).date(), "[1]")
    ]
    assert "--format xlsx" in scratch.forge("query", sql, "--format", "csv").stderr
    assert not scratch.forge("query", "SELECT -1.5, -2e-30, 'a=b'", "--format", "csv").stderr.count("formula")
    assert "32,767" in scratch.forge("query", "SELECT 1, repeat('x', 40000)", "-o", "r.xlsx", status=2).stderr
