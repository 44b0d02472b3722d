"""A generated file is read right or refused, and never misread. The examples are what longer searches have found."""

import csv
import io
import re
from datetime import date, datetime, timedelta
from decimal import Decimal

import pytest
from hypothesis import assume, example, given
from hypothesis import strategies as st

from forge_dagster import ForgeError

NAMES = st.lists(
    st.sampled_from(["id", "Name", "net total", "größe", "e-mail", "a/b", "q1"]), min_size=1, max_size=4, unique=True
)
CELLS = st.one_of(
    st.text("ab1 ,;|\t\"'\n\rä€", max_size=5), st.sampled_from(["", "x", "12", "1,5", "Bonn", "2024-01-31"])
)
TITLES = st.sampled_from([[], [], [], ["Sales report", ""], ["Export, as of May", ""], ["", ""]])


@st.composite
def tables(draw):
    names = draw(NAMES)
    rows = draw(st.lists(st.lists(CELLS, min_size=len(names), max_size=len(names)), min_size=1, max_size=5))
    # Where nothing else shows the delimiter, a cell of such marks is an empty row, and one with a tab is two cells.
    assume(names[1:] or not any(re.search(r"\t|^[,;|\s]+$", cell) for [cell] in rows))
    delimiter, end = draw(st.sampled_from(",;\t|")), draw(st.sampled_from(["\n", "\r\n", "\r"]))
    quoting = draw(st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]))
    text, expected = "".join(line + end for line in draw(TITLES)), []
    for row in (names, *rows):
        line = len(io.StringIO(text, newline="").readlines()) + 1
        csv.writer(out := io.StringIO(), delimiter=delimiter, quoting=quoting).writerow(row)
        text += out.getvalue().removesuffix("\r\n") + end
        if row is not names and "".join(row).strip():
            expected.append({**{name: cell or None for name, cell in zip(names, row, strict=True)}, "_line": line})
    return text.encode(draw(st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "cp1252"]))), names, expected


@given(tables(), st.booleans())
@example((b"Sales report\n\nq1\n12\n", ["q1"], [{"q1": "12", "_line": 4}]), False)
@example((b'id\n""\n1,5\n', ["id"], [{"id": "1,5", "_line": 3}]), False)
@example((b"id\n\n|a\n", ["id"], [{"id": "|a", "_line": 3}]), False)
@example((b"a b\nc, d\ne, f\n", ["a b"], [{"a b": "c, d", "_line": 2}, {"a b": "e, f", "_line": 3}]), False)
@example((b'a;b\n\t;"\r"\n', ["a", "b"], []), False)
def test_a_dialect_is_found_or_refused(read, table, declared):
    content, names, expected = table
    try:
        rows = read(content, dict.fromkeys(names, "VARCHAR") if declared else {})
    except ForgeError as error:
        assert "read: {" in str(error)  # noqa: PT017
    else:
        assert rows == expected


@pytest.mark.slow
@given(
    st.lists(st.integers(-(10**10), 10**10) | st.integers(-2000, 2000), min_size=1, max_size=4),
    st.integers(0, 4),
    st.sampled_from([".,", ",.", ".", ",", ".'", ", "]),
)
def test_numbers_are_read_right_or_refused(read, units, places, marks):
    numbers = [Decimal(each).scaleb(-places) for each in units]
    swap = str.maketrans({".": marks[0], ",": marks[1:]})
    content = "k;v\n" + "".join(f"k;{format(number, ',f').translate(swap)}\n" for number in numbers)
    assert [row["v"] for row in read(content, {"v": "DECIMAL(18,4)"}, decimal=marks[0])] == numbers
    try:
        rows = read(content, {"v": "DECIMAL(18,4)"})
    except ForgeError as error:
        assert "read: {decimal:" in str(error)  # noqa: PT017
    else:
        assert [row["v"] for row in rows] == numbers


@given(
    st.integers(-9999, 9999),
    st.sampled_from([("DECIMAL(4,2)", 2), ("DECIMAL(12,4)", 4), ("DECIMAL(38,34)", 34), ("INTEGER", 0)]),
    st.integers(-12, 10),
    st.sampled_from(".,"),
)
@example(100, ("DECIMAL(4,2)", 2), 5, ".")
@example(125, ("DECIMAL(4,2)", 2), -2, ",")
def test_a_number_is_the_same_with_any_exponent(read, units, kind, exponent, mark):
    type_, scale = kind
    number = Decimal(units).scaleb(-scale)
    cell = f"{number.scaleb(-exponent):f}e{exponent}".replace(".", mark)
    assert [row["v"] for row in read(f"k;v\nk;{cell}\n", {"v": type_}, decimal=mark)] == [number]


def serial(moment):
    return f"{(moment - datetime(1899, 12, 30)) / timedelta(days=1):.9f}".rstrip("0").rstrip(".")


FORMS = [
    "%Y-%m-%d",
    "%d.%m.%Y",
    "%-d.%-m.%Y",
    "%d/%m/%Y",
    "%-m/%-d/%Y",
    "%m-%d-%Y",
    "%Y/%m/%d",
    "%Y%m%d",
    "%d %b %Y",
    "%B %-d, %Y",
    "%d-%b-%Y",
]
MOMENTS = st.datetimes(datetime(1930, 1, 1), datetime(2099, 1, 1)).map(lambda each: each.replace(microsecond=0))


@given(
    st.lists(MOMENTS, min_size=1, max_size=3),
    st.sampled_from([*FORMS, serial]),
    st.sampled_from(["", " %H:%M:%S", " %-I:%M:%S %p"]),
)
def test_dates_are_read_right_or_refused(read, moments, form, clock):
    clock = "" if form == "%Y%m%d" else clock
    moments = moments if clock else [datetime.combine(each, datetime.min.time()) for each in moments]
    content = "k;v\n" + "".join(
        f"k;{form(each) if callable(form) else each.strftime(form + clock)}\n" for each in moments
    )
    try:
        rows = read(content, {"v": "TIMESTAMP" if clock else "DATE"})
    except ForgeError as error:
        assert "either the day or the month first" in str(error)  # noqa: PT017
    else:
        assert [row["v"] for row in rows] == (moments if clock else [date(*each.timetuple()[:3]) for each in moments])


PIECES = [
    b"a",
    b"1",
    b",",
    b";",
    b'"',
    b"\n",
    b"\r",
    b" ",
    b"\0",
    b"\xff",
    b"\xc3\xa4",
    b"{",
    b"}",
    b"[",
    b"]",
    b":",
    b'"a"',
    b"sep=",
    b"\xff\xfe",
    b"\xef\xbb\xbf",
    b"\x1f\x8b",
    b"PAR1",
    b"1e999",
    b"\\ud800",
    b"null",
]


@given(
    st.lists(st.sampled_from(PIECES), max_size=14).map(b"".join),
    st.sampled_from(["f.csv", "f.json", "f.xlsx"]),
    st.sampled_from(["VARCHAR", "BIGINT", "DATE"]),
)
def test_any_bytes_give_rows_or_an_error_with_a_place(read, content, name, type_):
    try:
        rows = read(content, {"a": type_}, name)
    except ForgeError as error:
        assert error.problems[0].location.file == name  # noqa: PT017
    else:
        assert all(row["_line"] > 0 for row in rows)
