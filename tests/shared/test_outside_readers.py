"""DuckDB, Polars, PyIceberg and Spark read the tables at their addresses, in sessions that stay open."""

import json
import os
import re
import subprocess
from contextlib import contextmanager

import pytest
from projects import BIN, MANY, MORE, REPOSITORY, TOWN, Scratch

pytestmark = pytest.mark.shared

READERS = ["duckdb", "polars", "pyiceberg", "spark"]
WITH_NOTE = "id,customer,amount,status,note\n"


@contextmanager
def open_session(*endpoints):
    command = BIN.parent / "reader/bin/python", REPOSITORY / "tests/support/bi_session.py", *endpoints
    environment = os.environ | {"PYTHONPATH": "", "SPARK_LOCAL_IP": "127.0.0.1", "AWS_EC2_METADATA_DISABLED": "true"}
    environment.pop("SPARK_HOME", None)
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, env=environment
    ) as process:

        def call(*request):
            print(json.dumps(request), file=process.stdin, flush=True)
            answer = process.stdout.readline()
            assert answer, f"{request} failed"
            return json.loads(answer)

        yield call


def assert_readers_agree(project, session, readers, addresses):
    for name, address in addresses.items():
        for reader in readers:
            columns = "COLUMNS(lambda name: name <> '_file')" if reader == "spark" else "COLUMNS(*)"
            rows = project.project.query(f"SELECT {columns}::TEXT FROM {name} ORDER BY ALL")
            expected = [rows.column_names, *(list(row.values()) for row in rows.to_pylist())]
            assert session(reader, address) == expected, (reader, name)


@pytest.mark.parametrize("scratch", ["embedded", "sql", "rest"], indirect=True)
def test_readers_follow_deletes_new_columns_maintenance_and_a_rollback(shop, seaweed):
    on_s3 = hasattr(shop, "site")
    # For S3, Spark needs Hadoop's connector, which is not a Python package.
    readers = READERS[:-1] if on_s3 else READERS
    shop.write({**MANY, "ontology/town.yaml": TOWN}).release()
    addresses = {each.name: each.address for each in shop.project.tables("orders", "sales", "identity.Town").tables}
    with open_session(*[seaweed.endpoint] * on_s3) as session:
        assert_readers_agree(shop, session, readers, addresses)

        shop.write(MORE).build()
        assert shop.project._workspace.store.ledger.head().states["sales"].deletes
        assert_readers_agree(shop, session, readers, addresses)

        shop.write({"data/orders/3.csv": WITH_NOTE + "1,1,6.00,paid,late\n11,2,1.00,open,\n"})
        columns = "id::TEXT AS id, amount, customer, status AS state, [note] AS notes"
        shop.build()
        shop.edit("transforms/sales.sql", "id, customer, amount", columns).release()
        shop.write({"data/orders/4.csv": WITH_NOTE + "12,1,7.00,paid,again\n"}).build()
        assert_readers_agree(shop, session, readers, addresses)

        assert "sales" in shop.project.maintain().compacted
        shop.project.rollback()
        assert_readers_agree(shop, session, readers, addresses)


def test_readers_take_the_example_and_the_guide_s_snippets_run(tmp_path):
    example = Scratch(tmp_path / "acme")
    example.forge("init", ".")
    assert example.project.build(fetch=True).ok
    tables = example.project.tables().tables
    guide = (REPOSITORY / "docs/guides/bi.md").read_text().replace("/home/ada", str(tmp_path))
    snippets = re.findall(r"^```(sql|python)\n(.*?)^```$", guide, re.DOTALL | re.MULTILINE)
    assert len(snippets) >= len(READERS)
    with open_session() as session:
        assert_readers_agree(example, session, READERS, {each.name: each.address for each in tables})
        for language, code in snippets:
            assert "C0007" in session(language, code), code
