"""The table of a file is found, or the file is refused. Each layout is tried as CSV and as a sheet."""

import csv
import io
import re

import pytest
from openpyxl import Workbook

from forge_dagster import ForgeError
from forge_dagster.config.read_settings import ReadSettings
from forge_dagster.ingest.readers.data_file import DataFile

HEADER = "day,item,count,bay\n"
ROWS = "2024-03-01,bolt,4,A\n2024-03-02,nut,9,B\n2024-03-03,washer,12,A\n"
STOCK = HEADER + ROWS
NAMED = "item,count,bay\nbolt,4,A\nnut,9,B\nwasher,12,A\n"


def as_sheet(text):
    book = Workbook()
    for cells in csv.reader(io.StringIO(text)):
        book.active.append([int(cell) if re.fullmatch(r"[1-9]\d*", cell) else cell or None for cell in cells])
    book.save(out := io.BytesIO())
    return out.getvalue()


def padded(text):
    rows = list(csv.reader(io.StringIO(text)))
    csv.writer(out := io.StringIO()).writerows(row + [""] * (max(map(len, rows)) - len(row)) for row in rows)
    return out.getvalue().encode()


class Table:
    def __init__(self, engine, path, content, columns=None, recorded=None, **settings):
        path.write_bytes(content)
        with engine.scratch():
            file = DataFile(engine, path, path.name, ReadSettings(**settings), columns or {}, recorded=recorded)
            self.lines = [
                line for (line,) in engine.rows(f"SELECT _line FROM {file.read(engine.materialize)} ORDER BY 1")
            ]
        self.names, self.said, self.reading = list(file.columns), " ".join(file.remarks), file.detected_settings


@pytest.fixture
def csv_table(engine, tmp_path):
    return lambda text, *args, **settings: Table(engine, tmp_path / "f.csv", text.encode(), *args, **settings)


@pytest.fixture(params=[("f.csv", str.encode), ("f.csv", padded), ("f.xlsx", as_sheet)], ids=["csv", "padded", "sheet"])
def table(request, engine, tmp_path):
    name, save = request.param
    return lambda text, *args, **settings: Table(engine, tmp_path / name, save(text), *args, **settings)


@pytest.mark.parametrize(
    "preamble",
    [
        "Stock list\n",
        "".join(f"# remark {number}, on how, and when, things are counted\n" for number in range(300)),
        "".join(f"Remark {number} on how things are counted\n" for number in range(300)),
        "Source:,Night shift\nUnit,Pieces\n",
        'Account,Club\nBalance,"1,200.00"\n\nMovements\n',
        "Origin,Survey\n\nRefreshed,2021-06-30\n\n",
        "Summary,,Sum\nOpening balance,,10\nCredits,,5\nClosing balance,,15\n\n",
        ",,Counted\n",
    ],
    ids=lambda text: text[:12],
)
def test_a_preamble_is_left_out_and_said(table, preamble):
    found, line = table(preamble + STOCK), preamble.count("\n") + 1
    assert (found.names, found.lines) == (["day", "item", "count", "bay"], [line + 1, line + 2, line + 3])
    assert f"header_line: {line}" in found.said
    assert not table(preamble + STOCK, header_line=line).said


@pytest.mark.parametrize(
    ("text", "names"),
    [
        (
            "Origin,Survey\n\nValley,Code,2019,2020\nUpper,UP,410,432\nLower,LO,95,\n",
            ["Valley", "Code", "2019", "2020"],
        ),
        ("Valley,2020\nUpper,410\nLower,95\n", ["Valley", "2020"]),
        ("Harvest\n,2019,2020\nUpper,1,2\nLower,3,4\n", ["column1", "2019", "2020"]),
        ("town,0,1,2\nBonn,70,31,55\nUlm,9,12,4\n", ["town", "0", "1", "2"]),
        ("town,2020-01-31,2020-02-29\nBonn,70,31\nUlm,9,12\n", ["town", "2020-01-31", "2020-02-29"]),
        ("Account,4711\nBalance,12\n\nDay,Amount\n2024-03-01,5\n2024-03-02,7\n", ["Day", "Amount"]),
        ("# gauge 7\n# year,level\n2001,5.5\n2002,6.5\n", ["# year", "level"]),
        ("item,a,b,c\nbolt,1,2,3\nnut,9,4,7\npin,5,1,1\n", ["item", "a", "b", "c"]),
        ("item,25%,50%\nbolt,1,2\nnut,9,4\n", ["item", "25%", "50%"]),
        ("Trees\n,Count\n31.12.2001,5\n31.12.2002,7\n", ["column1", "Count"]),
        ("# of visits\n5\n7\n", ["# of visits"]),
        ("# id,item\na,bolt\nb,nut\n", ["# id", "item"]),
        ("c100,c101\n", ["c100", "c101"]),
        ("#,item\n1,bolt\n2,nut\n", ["#", "item"]),
        ("item,count,price\nbolt,n/a,n/a\nnut,9,2\nwasher,3,1\n", ["item", "count", "price"]),
        ("item,,bay\nbolt,red,A\nnut,blue,B\npin,red,C\n", ["item", "column2", "bay"]),
        ("sum,Sum,sum_1\n1,USD,3\n", ["sum", "Sum_2", "sum_1"]),
    ],
)
def test_the_header_is_found(table, text, names):
    assert table(text).names == names


@pytest.mark.parametrize(
    ("text", "said"),
    [
        (ROWS, r"f\.\w+:1: The table seems to have no header.*header: false"),
        ("Stock list\n" + ROWS, r":2: The table seems to have no header"),
        ("Stock list\n2024-03-01,4\n2024-03-02,9\n", "no header"),
        ("Source:,Stores\nitem,bay\nbolt,A\nnut,B\n", r"\{header_line: 1\} or \{header_line: 2\}"),
        ("101\n102\n103\n", "no header"),
        ("ada@example.org,Ada\nbo@example.org,Bo\n", "no header"),
        ("Ada,Berg,DE\nBo,Holm,DE\nAl,Roth,DE\n", "no header"),
        ("Title,Prices,Wages\nCode,PRI,WAG\n2001,5,6\n2002,7,8\n", r'line 1 \("Title \| Prices.*line 2.*data_line: 3'),
        ("Report,Stock\n\nitem,count\nbolt,4\nnut,9\n", r"\{header_line: 1\} or \{header_line: 3\}"),
        (NAMED + "\n" + STOCK + ROWS, r"\{header_line: 1\} or \{header_line: 6\}"),
    ],
)
def test_a_header_in_doubt_refuses_the_file(table, text, said):
    with pytest.raises(ForgeError, match=said) as raised:
        table(text)
    assert '"' not in raised.value.redacted


def test_settings_and_declared_names_settle_a_doubt(table):
    found = table("Stock list\n" + ROWS, {"day": "DATE", "item": "VARCHAR"}, header=False)
    assert (found.names, found.lines) == (["day", "item", "column3", "column4"], [2, 3, 4])
    assert table(ROWS, header=False, data_line=2).lines == [2, 3]
    with pytest.raises(ForgeError, match="This line is a header"):
        table(STOCK, {"day": "VARCHAR", "item": "VARCHAR"}, header=False)
    units = "time,depth,heat\nUTC,m,K\n2024-03-01,5,280\n2024-03-02,7,281\n"
    with pytest.raises(ForgeError, match=r'"m" in column "depth".*data_line: 3'):
        table(units, {"depth": "BIGINT"})
    assert table(units, data_line=3).lines == [3, 4]
    sizes = "item,10,25\nbolt,4,1\nnut,9,12\n"
    assert table(sizes, {"item": "VARCHAR"}).lines == table(sizes, header_line=1).lines == [2, 3]


@pytest.mark.parametrize(
    ("body", "footer"),
    [
        (STOCK, "\nCounted by the night shift\n"),
        (STOCK, "__________\nCounted anew since 2011.\n© Stores\n"),
        (STOCK, "Total,,25,\n"),
        (STOCK, "Closing balance,25\n"),
        (STOCK, '\nFootnotes:\n1,"Counted\nby hand"\n'),
        (STOCK, "\n2024-03-31,Closing balance,25,A\n"),
        (STOCK, "(3 rows)\n"),
        (NAMED, "Total,25,\n"),
        (NAMED, "\nNotes\n1) Provisional\n"),
        (NAMED, '"Source: Stores"\n'),
        (NAMED, "\nCounted by the night shift\n"),
    ],
)
def test_a_footer_is_left_out_and_said(table, body, footer):
    found = table(body + footer + "\n")
    assert found.lines == [2, 3, 4]
    assert "left out" in found.said
    confirmed = table(body + footer, skip_footer=found.reading["skip_footer"])
    assert (confirmed.lines, confirmed.said) == ([2, 3, 4], "")


@pytest.mark.parametrize(
    "text",
    [
        STOCK + "2024-03-0",
        STOCK + "2024-03-04,pin\n",
        STOCK + "\n2024-03-04,pin,3\n",
        STOCK + "2024-03-04,pin\n\nCounted by the night shift\n",
        STOCK + "\nCounted by the night shift\n2024-03-04,pin\n",
        STOCK + "ERROR: the connection was lost\n",
        NAMED + "split pi\n",
        NAMED + "very long split brass pin,3\n",
        "n,note\n1,very good\n2,fine\n3,sent back\nand then lost in the post\n",
        NAMED + "\npin\n",
        NAMED + 'pin,3,"Bay by the',
    ],
)
def test_a_damaged_last_row_stays_an_error(csv_table, text):
    with pytest.raises(ForgeError, match=r"f\.csv:[56]: (This row has|A quote opens)"):
        csv_table(text)


@pytest.mark.parametrize(
    ("last", "is_remarked"),
    [("Total,7,C", True), ("very long split pin,,", True), ("pin,,", True), ("pin,many,C", False)],
)
def test_a_last_row_that_may_be_one_is_kept(table, last, is_remarked):
    found = table(f"{NAMED}{last}\n")
    assert (found.lines, "skip_footer: 1" in found.said) == ([2, 3, 4, 5], is_remarked)


def test_skip_footer_counts_lines_and_tells_if_it_takes_a_row(table):
    assert table(NAMED + "Total,25,\n", skip_footer=0).lines == [2, 3, 4, 5]
    found = table(STOCK, skip_footer=1)
    assert (found.lines, "line 4" in found.said) == ([2, 3], True)
    with pytest.raises(ForgeError, match="fewer lines"):
        table(STOCK, skip_footer=4)


def test_a_footer_is_found_far_below_the_sample(csv_table):
    found = csv_table("item,count\n" + "bolt,2\n" * 3000 + "Total,6000\n" + ",\n" * 1500)
    assert found.lines == list(range(2, 3002))


def test_a_header_that_comes_again_is_no_row(table):
    found = table(STOCK + STOCK)
    assert (found.lines, "line 5" in found.said) == ([2, 3, 4, 6, 7, 8], True)


def test_a_delimiter_may_end_the_header_alone(csv_table):
    assert csv_table("day;sum;\n1.3.2024;4,5\n2.3.2024;7,25\n").names == ["day", "sum"]


def test_commas_in_notes_do_not_decide_the_delimiter(csv_table):
    text = (
        "Trees, by year\nPark, north\n\nday;height\n"
        + "31.12.2001;3,5\n" * 9
        + "____\nNew, since 2011\n© Parks, 2024\n"
    )
    found = csv_table(text)
    assert (found.names, len(found.lines)) == (["day", "height"], 9)


def test_a_cut_row_does_not_make_the_decimal_comma_the_delimiter(csv_table):
    with pytest.raises(ForgeError, match=r"f\.csv:4: This row has 2 cells, but the header has 3"):
        csv_table("item;sum;bay\nbolt;4,50;A\nnut;7,25;B\npin;1,1")


def test_a_declared_name_takes_a_heading_with_other_separators(table):
    declared = {"order_id": "BIGINT", "net_sum": "BIGINT", "a_b": "BIGINT"}
    assert table("Order Id,netSum,net_sum,a b,a-b\n1,2,3,4,5\n", declared).names == [
        "order_id",
        "netSum",
        "net_sum",
        "a b",
        "a-b",
    ]


def test_a_delivery_keeps_its_recorded_reading(engine, tmp_path):
    text = "Source:,Stores\n" + NAMED + "\nCounted by the night shift\n"
    for name, content, cells in (
        ("f.csv", padded(text), {"delimiter": ","}),
        ("f.xlsx", as_sheet(text), {"sheet": "Sheet"}),
    ):
        path = tmp_path / name
        today = Table(engine, path, content)
        assert today.lines == Table(engine, path, content, recorded=today.reading).lines == [3, 4, 5]
        # The first release took line 1 for the header and the remark for a row, with or without a setting.
        assert Table(engine, path, content, recorded={**cells, "header_line": 1}).lines == [2, 3, 4, 5, 7]
        assert Table(engine, path, content, recorded={"header_line": 1}, **cells).lines == [2, 3, 4, 5, 7]
        assert Table(engine, path, content, recorded={**cells, "header_line": 1}, header_line=2).lines == [3, 4, 5]


def test_the_build_says_once_what_it_leaves_out_of_many_files(scratch):
    files = {f"d/{number}.csv": f"Stock {number}\n{STOCK}Total,,25,\n" for number in range(5)}
    said = scratch.source("path: d/*.csv", files).forge("build").stderr
    assert said.count("d/0.csv, d/1.csv, d/2.csv and 2 more:") == 2
    scratch.forge("build", "--full")
    assert scratch.value("SELECT count(*) FROM s") == 15


def test_reordering_the_columns_of_files_without_a_header_reads_them_again(scratch):
    settings = "read: {header: false}, columns: {a: integer, b: integer}"
    files = {"data/1.csv": "1,2\n", "transforms/codes.csv": "1,2\n", "transforms/codes.yaml": f"{{{settings}}}"}
    scratch.source(f"path: data/*.csv, {settings}", files).build()
    for name in ("forge.yaml", "transforms/codes.yaml"):
        scratch.edit(name, "a: integer, b: integer", "b: integer, a: integer")
    scratch.build()
    assert scratch.rows("SELECT a FROM s UNION ALL SELECT a FROM codes") == [(2,), (2,)]


def test_a_lookup_table_says_which_lines_it_leaves_out(scratch):
    files = {"forge.yaml": "name: t\n", "transforms/codes.csv": "Stock list\n\nitem,count,bay\nbolt,4,A\nnut,9,B\n"}
    [warning] = scratch.write(files).build()["codes"].warnings
    assert "transforms/codes.csv" in warning
