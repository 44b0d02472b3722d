from decimal import Decimal

import pytest

from forge_dagster import ForgeError

MONEY = {"v": "DECIMAL(12,2)"}


def column(*cells):
    return "k;v\n" + "".join(f"k;{cell}\n" for cell in cells)


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (["$1,234.50", "($7.25)", "$3.00-", "-$1", "$-2", "$(4.00)", "USD 5", "6"], "1234.5 -7.25 -3 -1 -2 -4 5 6"),
        (["1.234,50\u00a0€", "7,25- €", "\u22123 EUR", "(1 000,5)", "€ 2"], "1234.5 -7.25 -3 -1000.5 2"),
        (["CHF 1'234.50", "( 7.25 )", ".5-"], "1234.5 -7.25 -0.5"),
        (["1"] * 2500 + ["1.234-", "0,5 kr."], "1 " * 2500 + "-1234 0.5"),
    ],
)
def test_amounts_are_read_as_ledgers_write_them(read, cells, expected):
    assert [row["v"] for row in read(column(*cells), MONEY)] == list(map(Decimal, expected.split()))


@pytest.mark.parametrize("cell", ["5,-", "(-7)", "-7-", "(7", "5$50", "$5 €", "50¢", "5 PCS", "$", "5 CR", "$0.005"])
def test_what_is_no_exact_amount_is_refused_as_it_is_written(read, cell):
    with pytest.raises(ForgeError) as raised:
        read(column("$1.50", cell), MONEY)
    assert f'f.csv:3: "{cell}" in column "v"' in str(raised.value)


def test_an_amount_does_not_guess_its_decimal_mark(read):
    with pytest.raises(ForgeError, match=r"read: \{decimal"):
        read(column("$1,234"), MONEY)


def test_each_column_has_one_currency(read):
    assert read("v;w\n$1;2 €\n", {"v": "BIGINT", "w": "DOUBLE"}) == [{"v": 1, "w": 2.0, "_line": 2}]
    with pytest.raises(ForgeError, match=r'f.csv:4: Column "v" has an amount in EUR here, and one in USD'):
        read(column("$5", "(5)", "€5"), MONEY)


def test_a_placeholder_is_answered_with_the_setting(read):
    with pytest.raises(ForgeError, match=r'read: \{nulls: \["-", "N/A"\]\}'):
        read(column("1", "N/A"), {"v": "BIGINT"}, nulls=["-"])


@pytest.mark.slow
def test_deliveries_share_their_currency_and_quarantine_shows_what_they_wrote(scratch):
    settings = "path: d/*.csv, on_invalid: quarantine, columns: {v: 'decimal(9,2)'}"
    scratch.source(settings, {"d/1.csv": column("$1.50", "($0.005)")}).build()
    said = scratch.write({"d/2.csv": column("€2.50")}).forge("build", status=1).stderr
    assert 'Column "v" has amounts in EUR here, and in USD in d/1.csv' in said
    assert scratch.rows("SELECT v FROM s") == [(Decimal("1.5"),)]
    assert scratch.rows("SELECT value FROM forge.quarantine") == [("($0.005)",)]
