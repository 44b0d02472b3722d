"""What would otherwise be frozen or changed without a word."""

import duckdb
import pytest
from manifests import DbtProject

from forge_dagster.dbt_import.comparison import compare_with_dbt

ITEMS = "id,qty\n1,3\n2,4\n"


@pytest.fixture
def dbt(tmp_path):
    return DbtProject(tmp_path / "dbt").seed("items", ITEMS)


def test_what_a_variable_or_an_alias_computes_is_reported_unless_it_is_a_table(dbt, scratch):
    variables = """vars: {day: "{{ run_started_at.date() }}", pkg: {goods: "{{ ref('items') }}"}}"""
    dbt.files.write({"dbt_project.yml": variables})
    dbt.model("dated", "select '{{ var('day') }}' as d", "select '2026-01-01' as d")
    dbt.model("aliased", "{% set dt = modules.datetime %} select '{{ dt.date.today() }}' as d", "select '2026' as d")
    needs_items = {"nodes": [dbt.id_of("items")]}
    dbt.model("staged", "select * from {{ var('goods') }}", "select * from <items>", depends_on=needs_items)
    report = dbt.import_into(scratch)
    assert "The variable day used the time" in report["dated"].reason
    assert "Its template used the time" in report["aliased"].reason
    assert report["staged"].status == "converted"


def test_a_literal_that_only_looks_like_a_variables_use_becomes_no_parameter(dbt, scratch):
    sql = "select qty > LIMIT as big from <items> union all select qty > 5 as big from <items>"
    dbt.model("twice", sql.replace("LIMIT", "{{ var('most') }}"), sql.replace("LIMIT", "5"))
    assert "frozen there: most" in dbt.import_into(scratch)["twice"].reason
    assert "$" not in (scratch.root / "transforms/twice.sql").read_text()


def test_what_stored_types_may_change_is_reported(dbt, scratch):
    dbt.model("total", "select sum(qty) as qty, 'a'::enum('b', 'a') as level from <items>")
    dbt.model("passed", "select * from <total>").model("pairs", "select qty // 2 as pairs from <passed>")
    dbt.model("nested", "select json_object('q', qty) as o from <items>").model(
        "plain", "select qty // 2 a from <items>"
    )
    reasons = {name: node.reason for name, node in dbt.import_into(scratch).items()}
    assert ("ENUM" in reasons["total"], "//" in reasons["pairs"], "::JSON" in reasons["nested"]) == (True, True, True)
    assert reasons["plain"] == reasons["passed"] == ""


def test_a_microbatch_model_names_its_begin(dbt, scratch):
    config = {"materialized": "incremental", "incremental_strategy": "microbatch", "begin": "2026-01-01"}
    report = dbt.model("events", "select * from <items>", config=config).import_into(scratch)
    assert "before its begin, 2026-01-01" in report["events"].reason


def test_a_test_against_the_current_time_does_not_hold_todays_rows_back(dbt, scratch):
    dbt.model("events", "select current_date + interval 1 second as seen")
    dbt.test("dbt_utils.expression_is_true", "events", expression="seen <= current_timestamp")
    assert any("only warns" in node.reason for node in dbt.import_into(scratch).values())
    assert [check.severity for check in scratch.build()["events"].checks] == ["warn"]


def test_a_test_that_nothing_defines_spoils_no_manifest(dbt, scratch):
    dbt.add("test", "odd", compiled_code=None, depends_on={"nodes": [], "macros": [None]})
    assert "dbt has not compiled it" in dbt.import_into(scratch)["odd"].reason


def test_a_source_in_an_attached_database_is_read_from_its_own_file(dbt, scratch, tmp_path, monkeypatch):
    for name, variable in (("db", "DBT_DATABASE_URL"), ("eu", "DBT_EU_URL")):
        with duckdb.connect(tmp_path / f"{name}.duckdb") as connection:
            connection.execute(f"CREATE TABLE account AS SELECT '{name}' AS land; CREATE TABLE copy AS FROM account")
        monkeypatch.setenv(variable, f"duckdb:///{tmp_path / name}.duckdb")
    dbt.add("source", "account", source_name="shop", database="eu")
    dbt.model("lands", "select * from <account>").model("copy", "select 'db' as land", database="eu")
    dbt.import_into(scratch)
    assert scratch.project.build(fetch=True).ok
    assert scratch.rows("FROM lands") == [("eu",)]
    report = compare_with_dbt(scratch.project._workspace, dbt.save(), "DBT_DATABASE_URL", lambda _: None)
    assert next(each for each in report.tables if each.dataset == "copy").reason.endswith("another database, eu")
