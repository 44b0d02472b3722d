"""A project that the real dbt-duckdb has built gives the same rows after its import."""

import json

import duckdb
import pytest
from bakery import built_by_dbt

pytestmark = pytest.mark.slow


def test_the_imported_project_builds_dbts_rows_and_accounts_for_every_node(tmp_path, scratch, monkeypatch):
    bakery = built_by_dbt(tmp_path / "bakery").root
    nodes = json.loads(scratch.forge("import", "dbt", str(bakery), "--json").stdout)["nodes"]
    manifest = json.loads((bakery / "target/manifest.json").read_text())
    in_dbt = {key for part in ("nodes", "sources", "unit_tests", "exposures", "disabled") for key in manifest[part]}
    assert {node["id"] for node in nodes if node["kind"] != "macro"} == in_dbt
    assert all(node["reason"] for node in nodes if node["status"] != "converted")
    left_out = {node["name"] for node in nodes if node["status"] == "left_out"}
    assert left_out == {"bakery-on-run-end-0", "board", "shuffled", "chosen", "scored", "old"}
    assert {node["name"] for node in nodes if "frozen" in node["reason"]} == {"history", "biggest"}
    assert (scratch.root / "transforms/staging/stg_sales.sql").read_text().startswith("-- Amounts are in cents at")

    monkeypatch.setenv("DBT_DATABASE_URL", f"duckdb:///{bakery}/bakery.duckdb")
    scratch.forge("build", "--fetch")
    assert [test.passed for test in scratch.project.test().tests] == [True, True]
    with duckdb.connect(bakery / "bakery.duckdb", read_only=True) as theirs:
        for name in ("stg_customers", "stg_sales", "orders", "customers", "biggest"):
            assert scratch.rows(f"FROM {name} ORDER BY ALL") == theirs.execute(f"FROM {name} ORDER BY ALL").fetchall()
        versions = "SELECT * EXCLUDE (dbt_scd_id) FROM sales_history ORDER BY id"
        assert scratch.rows(versions) == theirs.execute(versions).fetchall()

    def compare():
        said = scratch.forge("import", "dbt", str(bakery), "--compare", "DBT_DATABASE_URL", "--json", status=1).stdout
        return {table["dataset"]: table["status"] for table in json.loads(said)["tables"] if table["status"] != "equal"}

    apart = dict.fromkeys(["shuffled", "chosen", "scored"], "failed") | {"taxed": "skipped", "sales_history": "skipped"}
    assert compare() == apart
    scratch.edit("transforms/parameters.yaml", "0.07", "0.19").build()
    assert compare() == apart | {"orders": "differs"}
