import json
import shutil
from datetime import UTC, datetime

import pytest
from projects import ORDERS

from forge_dagster import ForgeError
from forge_dagster.core.errors import ErrorCode
from forge_dagster.core.reasons import Reason, ReasonCode

TOWNS = "FROM towns ORDER BY town"


def test_each_stale_dataset_has_its_reason_in_status_and_build(shop):
    assert set(shop.status()) == {"orders", "people", "sales", "towns"}
    shop.build()
    assert shop.status() == {}
    shop.write({"data/orders/2.csv": ORDERS + "4,1,1.00,paid\n"})
    assert shop.status() == {
        "orders": ("stale", "new file data/orders/2.csv"),
        "sales": ("stale", "orders may change"),
        "towns": ("stale", "sales may change"),
    }
    build = shop.build()
    assert [build[name].reason for name in ("orders", "sales", "towns", "people")] == [
        "new file data/orders/2.csv",
        "orders changed",
        "sales changed",
        "up to date",
    ]
    assert shop.rows(TOWNS) == [("Bonn", 21), ("Kiel", 4)]


def test_comments_descriptions_moves_and_unused_parameters_rebuild_nothing(built_shop):
    built_shop.edit("transforms/sales.sql", "\nFROM", " -- why\n  from").edit("transforms/parameters.yaml", "5", "6")
    built_shop.edit("transforms/sales.yaml", "key:", "description: New.\nkey:")
    (built_shop.root / "transforms/marts").mkdir()
    (built_shop.root / "transforms/towns.sql").rename(built_shop.root / "transforms/marts/towns.sql")
    assert built_shop.build().having("built") == set()
    assert (
        built_shop.edit("transforms/parameters.yaml", "rate: 1", "rate: 2").build()["towns"].reason
        == "parameter rate changed"
    )


def test_an_unchanged_result_stops_there(built_shop):
    build = built_shop.edit("transforms/sales.sql", "= 'paid'", "<> 'open'").build()
    assert build.having("built") == {"sales"}
    assert build["sales"].reason == "code changed; the result is unchanged"


def test_a_change_that_keeps_the_row_count_is_still_a_change(built_shop):
    built_shop.edit("transforms/sales.sql", "id, customer,", "id, 3 - customer AS customer,").build()
    assert built_shop.rows(TOWNS) == [("Bonn", 4), ("Kiel", 20)]


def test_names_select_a_dataset_and_what_it_needs(shop):
    assert set(shop.build("SALES")) == {"orders", "sales"}
    with pytest.raises(ForgeError, match='Did you mean "sales"'):
        shop.build("sale")


def test_an_abort_leaves_the_previous_version_and_no_staged_file(built_shop):
    files = set((built_shop.root / ".forge/warehouse/datasets/sales").rglob("*.parquet"))
    built_shop.write(
        {"data/orders/2.csv": ORDERS + "4,1,-1.00,paid\n", "data/people/2.csv": "id,name,town\n1,Ada,Ulm\n"}
    )
    build = built_shop.build(ok=False)
    assert (build["sales"].status, build["sales"].rows, build["towns"].status) == ("failed", 2, "built")
    assert build.check("sales", "range_amount").sample == [{"amount": "-1.00", "id": "4", "customer": "1"}]
    assert built_shop.rows(TOWNS) == [("Ulm", 20)]
    assert set((built_shop.root / ".forge/warehouse/datasets/sales").rglob("*.parquet")) == files
    assert built_shop.status()["sales"][0] == "failed"
    assert not built_shop.project.expect().ok
    built_shop.build(ok=False)
    built_shop.edit("transforms/sales.yaml", "min: 0", "min: -5").build()
    assert built_shop.rows(TOWNS) == [("Ulm", 19)]


def test_reverting_rejected_code_makes_the_dataset_current_again(built_shop):
    built_shop.edit("transforms/sales.sql", ", amount", ", -amount AS amount").build(ok=False)
    assert built_shop.edit("transforms/sales.sql", "-amount AS amount", "amount").build().having("built") == set()
    assert built_shop.status() == {}


def test_an_error_in_the_data_names_the_line_of_the_query(shop):
    build = shop.edit("transforms/sales.sql", "= 'paid'", "= 'paid'\nAND status::INT > 0").build(ok=False)
    assert build["sales"].error.startswith("transforms/sales.sql:4: Could not convert")
    assert build["towns"].status == "blocked"


def test_everything_can_be_rebuilt_from_the_raw_zone(built_shop):
    shutil.rmtree(built_shop.root / "data")
    assert built_shop.build(full=True).having("built") == {"orders", "people", "sales", "towns"}
    assert built_shop.rows(TOWNS) == [("Bonn", 20), ("Kiel", 4)]


def test_earlier_states_are_read_by_run_or_time_under_their_own_schema(built_shop):
    idle, between = built_shop.build().report.run, datetime.now(UTC)
    built_shop.write({"transforms/towns.sql": "SELECT name AS total FROM people"}).build()
    for moment in (idle, between, between.isoformat()):
        assert built_shop.rows(TOWNS, known_at=moment) == [("Bonn", 20), ("Kiel", 4)]
    with pytest.raises(ForgeError, match='no table "towns" at 2020-01-01'):
        built_shop.rows(TOWNS, known_at="2020-01-01")
    with pytest.raises(ForgeError, match="neither a time nor a known run"):
        built_shop.rows(TOWNS, known_at="yesterday")


def test_a_dataset_that_leaves_the_project_leaves_the_present(shop):
    run = shop.build().report.run
    query = (shop.root / "transforms/towns.sql").read_text()
    assert shop.remove("transforms/towns.sql").build().report.removed == ("towns",)
    with pytest.raises(ForgeError, match='no table "towns"'):
        shop.rows(TOWNS)
    assert not shop.project.catalog().table_exists("datasets.towns")
    assert shop.write({"transforms/towns.sql": query}).build().having("built") == {"towns"}
    assert shop.rows(TOWNS) == shop.rows(TOWNS, known_at=run)


def test_a_run_records_commit_inputs_times_and_verdicts_in_ledger_and_snapshot(shop):
    commit = shop.commit()
    report = shop.write({"data/orders/2.csv": ORDERS}).build().report
    assert (report.commit, report.dirty) == (commit, False)
    [row] = shop.project.query("FROM forge.runs WHERE dataset = 'sales'").to_pylist()
    catalog = shop.project.catalog()
    summary = catalog.load_table("datasets.sales").current_snapshot().summary
    orders = catalog.load_table("datasets.orders").current_snapshot().summary
    assert (row["run"], row["commit"]) == (summary["forge.run"], summary["forge.commit"]) == (report.run, commit)
    pins = {"orders": {"state": orders["forge.state"], "version": orders["forge.version"]}}
    assert json.loads(row["inputs"]) == json.loads(summary["forge.inputs"]) == pins
    assert json.loads(row["checks"]) == json.loads(summary["forge.checks"])
    assert [check["name"] for check in json.loads(row["checks"])] == ["key", "range_amount"]
    assert row["started_at"] < row["finished_at"] == datetime.fromisoformat(summary["forge.finished-at"])
    assert shop.edit("transforms/parameters.yaml", "1", "2").build().report.dirty


@pytest.mark.parametrize(
    "sql", ["DELETE FROM sales", "FROM read_text('/etc/hostname')", "WITH w AS (COPY sales TO 'x') FROM w"]
)
def test_a_query_reads_the_tables_and_does_nothing_else(built_shop, sql):
    with pytest.raises(ForgeError):
        built_shop.rows(sql)


def test_published_data_stays_readable_while_the_project_is_broken(built_shop):
    assert built_shop.write({"forge.yaml": "{"}).value("SELECT count(*) FROM sales") == 2


def test_a_lookup_table_is_code(shop):
    shop.write(
        {
            "transforms/rates.csv": "town;vat\nBonn;0,19\n",
            "transforms/rates.yaml": "columns: {vat: 'decimal(3,2)'}",
            "transforms/taxed.sql": "SELECT total * vat AS tax FROM towns JOIN rates USING (town)",
        }
    ).build()
    assert shop.edit("transforms/rates.csv", "0,19", "0,5").build().having("built") == {"rates", "taxed"}
    assert shop.value("FROM taxed") == 10
    assert 'rates.csv:2: "half"' in shop.edit("transforms/rates.csv", "0,5", "half").errors()[0]


def test_a_pivot_takes_its_columns_from_the_data(shop):
    shop.write(
        {"transforms/wide.sql": "PIVOT towns ON town USING sum(total);", "transforms/bonn.sql": "SELECT Bonn FROM wide"}
    )
    shop.build()
    assert shop.value("FROM bonn") == 20
    assert shop.build().having("built") == set()


def test_a_build_with_nothing_to_do_imports_nothing_heavy(shop):
    shop.build()
    imported = shop.forge("build", "--json", env={"PYTHONPROFILEIMPORTTIME": "1"}).stderr.split()
    assert "sqlalchemy" in imported
    assert not {"duckdb", "pyarrow", "pyiceberg", "sqlglot", "dagster"} & set(imported)


def test_reasons_and_errors_carry_codes_through_the_ledger(built_shop):
    built_shop.write({"data/orders/a; b.csv": ORDERS + "4,1,-1.00,paid\n"})
    new_file = Reason(ReasonCode.NEW_FILES, ("data/orders/a; b.csv",))
    assert {each.name: each.reasons for each in built_shop.project.status()}["orders"] == (new_file,)
    build = built_shop.build(ok=False)
    assert build["orders"].reasons == (new_file,)
    assert [(each.code, each.fields) for each in build["sales"].problems] == [
        (ErrorCode.CHECK_FAILED, {"dataset": "sales"})
    ]
    stored = built_shop.project._workspace.store.ledger.head().latest["sales"]
    assert (stored.reasons, stored.problems) == (build["sales"].reasons, build["sales"].problems)
    as_json = json.loads(json.dumps(build["sales"].to_dict()))
    assert as_json["reasons"] == [{"code": "inputs_changed", "names": ["orders"], "detail": ""}]
    assert as_json["problems"][0]["code"] == "check_failed"
