import gzip
import io
from decimal import Decimal

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from openpyxl import Workbook

TAXED = {
    "transforms/rates.yaml": "key: town\ncolumns: {vat: 'decimal(3,2)'}",
    "transforms/taxed.sql": "SELECT total * vat AS tax FROM towns JOIN rates USING (town)",
}


def rates(name, vat):
    out = io.BytesIO()
    match name.lower().split(".")[1]:
        case "xlsx":
            book = Workbook()
            book.active.append(["town", "vat"])
            book.active.append(["Bonn", vat])
            book.save(out)
        case "parquet":
            pq.write_table(pa.table({"town": ["Bonn"], "vat": [Decimal(str(vat))]}), out)
        case "json":
            out.write(f'[{{"town": "Bonn", "vat": {vat}}}]'.encode())
        case "jsonl":
            out.write(f'{{"town": "Bonn", "vat": {vat}}}\n'.encode())
        case _:
            out.write(f"town\tvat\nBonn\t{vat}\n".encode())
    content = out.getvalue()
    return {f"transforms/{name}": gzip.compress(content) if name.lower().endswith(".gz") else content}


@pytest.mark.parametrize("name", ["rates.xlsx", "rates.parquet", "rates.json", "rates.jsonl.gz", "rates.TSV.GZ"])
def test_a_lookup_table_may_have_any_format_of_a_source(shop, name):
    shop.write(TAXED | rates(name, 0.25)).build()
    assert shop.value("FROM taxed") == 5
    assert shop.write(rates(name, 0.5)).build().having("built") == {"rates", "taxed"}
    assert shop.value("FROM taxed") == 10


def test_a_workbook_is_reviewed_and_released_like_code(shop):
    shop.write(TAXED | rates("rates.xlsx", 0.25)).release()
    shop.switch("trial", new=True).write(rates("rates.xlsx", 0.5))
    assert {each.name: each.changed for each in shop.project.diff().datasets}["rates"] == 1
    shop.main.build(full=True)
    assert shop.main.value("FROM taxed") == 5


def test_two_formats_of_one_lookup_table_are_refused(shop):
    [error] = shop.write(rates("rates.tsv", 0.25) | rates("rates.xlsx", 0.25)).errors()
    assert "transforms/rates.tsv" in error
    assert "transforms/rates.xlsx" in error


def test_lock_files_hidden_folders_and_other_archives_are_no_lookup_tables(shop):
    shop.write({"transforms/~$rates.xlsx": "Ada", "transforms/.cases/a.json": "{", "transforms/old.sql.gz": "x"})
    assert shop.build().having("built") >= {"sales", "towns"}
    assert not {"~$rates", "a", "old"} & set(shop.build())


def test_a_new_source_cannot_take_the_name_of_a_lookup_table(shop):
    shop.write(rates("rates.tsv.gz", 0.25))
    refused = shop.forge("source", "add", "rates", "data/people/*.csv", status=2)
    assert "transforms/rates.tsv.gz already declares rates" in refused.stderr
