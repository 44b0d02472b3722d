import gzip
import io
from decimal import Decimal

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from openpyxl import Workbook

from forge_dagster.core.project_files import is_data
from forge_dagster.ingest.readers.formats import FORMATS

PROJECT = {"forge.yaml": "name: t\n"}
DECLARATION = "key: town\ncolumns: {vat: 'decimal(3,2)'}"
TAXED = {
    **PROJECT,
    "transforms/rates.yaml": DECLARATION,
    "transforms/taxed.sql": "SELECT 20 * vat AS tax FROM rates",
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


@pytest.mark.slow
def test_a_lookup_table_may_have_any_format_of_a_source(scratch):
    files = ["a.xlsx", "b.parquet", "c.json", "d.jsonl.gz", "e.TSV.GZ"]
    tables = [file[0] for file in files]
    scratch.write(PROJECT | {f"transforms/{table}.yaml": DECLARATION for table in tables})
    scratch.write({"transforms/taxed.sql": " UNION ALL ".join(f"SELECT 20 * vat AS tax FROM {t}" for t in tables)})
    for vat, tax in ((0.25, 5), (0.5, 10)):
        for file in files:
            scratch.write(rates(file, vat))
        assert scratch.build().having("built") == {*tables, "taxed"}
        assert scratch.rows("FROM taxed") == [(tax,)] * len(files)


def test_the_name_of_a_file_in_any_format_makes_it_a_lookup_table():
    suffixes = [suffix for file_format in FORMATS for suffix in file_format.suffixes]
    assert [suffix for suffix in suffixes if not is_data(f"rates{suffix}")] == []


@pytest.mark.slow
def test_a_workbook_is_reviewed_and_released_like_code(scratch):
    scratch.write(TAXED | rates("rates.xlsx", 0.25)).release()
    scratch.switch("trial", new=True).write(rates("rates.xlsx", 0.5))
    assert {dataset.name: dataset.changed for dataset in scratch.project.diff().datasets}["rates"] == 1
    scratch.main.build(full=True)
    assert scratch.main.value("FROM taxed") == 5


def test_two_formats_of_one_lookup_table_are_refused(scratch):
    [error] = scratch.write(PROJECT | rates("rates.tsv", 0.25) | rates("rates.xlsx", 0.25)).errors()
    assert "transforms/rates.tsv" in error
    assert "transforms/rates.xlsx" in error


def test_lock_files_hidden_folders_and_other_archives_are_no_lookup_tables(scratch):
    scratch.write(PROJECT | rates("rates.tsv", 0.25))
    scratch.write({"transforms/~$rates.xlsx": "Ada", "transforms/.cases/a.json": "{", "transforms/old.sql.gz": "x"})
    build = scratch.build()
    assert set(build) == build.having("built") == {"rates"}


def test_a_new_source_cannot_take_the_name_of_a_lookup_table(scratch):
    scratch.write(PROJECT | rates("rates.tsv.gz", 0.25) | {"data/1.csv": "v\n1\n"})
    refused = scratch.forge("source", "add", "rates", "data/*.csv", status=2)
    assert "transforms/rates.tsv.gz already declares rates" in refused.stderr
