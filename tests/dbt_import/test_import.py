"""The import, on manifests that are written by hand."""

import sqlite3
from contextlib import closing
from datetime import date, datetime
from decimal import Decimal

import pytest
from manifests import DbtProject

from forge_dagster import ForgeError
from forge_dagster.build.workspace import Workspace
from forge_dagster.dbt_import.comparison import compare_with_dbt
from forge_dagster.dbt_import.importer import import_project

ITEMS = "id,name,price,sold\n1,Tea,2.5,2024-01-31\n2,,4,2024-02-01\n"


@pytest.fixture
def dbt(tmp_path):
    return DbtProject(tmp_path / "dbt").seed("items", ITEMS)


def text_of(scratch, name):
    return (scratch.root / "transforms" / name).read_text()


@pytest.mark.parametrize(
    ("adapter", "quote", "sql", "note"),
    [
        ("snowflake", "", "iff(name is null, 0, 1), dateadd(day, 1, sold)::date, zeroifnull(price) / 2", "DOUBLE"),
        (
            "bigquery",
            "`",
            "if(name is null, 0, 1), date(date_add(sold, interval 1 day)), safe_divide(price, 2)",
            "NULL",
        ),
        ("postgres", '"', "(name is not null)::int, (sold + interval '1 day')::date, price / id / 2", "Integer div"),
        ("redshift", '"', "nvl2(name, 1, 0), dateadd(day, 1, sold)::date, price / 2", "Integer div"),
        ("databricks", "`", "cast(name is not null as int), cast(date_add(sold, 1) as date), price / 2", "cuts the"),
    ],
)
def test_a_warehouses_sql_is_translated_and_what_may_differ_is_listed(tmp_path, scratch, adapter, quote, sql, note):
    dbt = DbtProject(tmp_path / "dbt", adapter, quote).seed("items", ITEMS)
    first = f"-- The first\nselect {sql} from <items> where sold < current_date() and id > LOWEST order by name limit 1"
    first = first.replace("current_date()", "current_date" if quote == '"' else "current_date()")
    dbt.model("first", first.replace("LOWEST", "{{ var('lowest') }}"), first.replace("LOWEST", "0"))
    report = dbt.import_into(scratch)["first"]
    assert (report.status, note in report.reason, "NULL ordering" in report.reason) == ("changed", True, True)
    assert all(word in text_of(scratch, "first.sql") for word in ("The first", "$today", "$lowest"))
    scratch.build()
    [(has_name, day, half)] = scratch.rows("FROM first")
    # These two sort NULL first.
    expected = (0, date(2024, 2, 2), 2) if quote == "`" else (1, date(2024, 2, 1), 1.25)
    assert (has_name, day, half) == expected


@pytest.mark.parametrize(
    ("adapter", "cast", "expected"),
    [
        ("snowflake", "5000000000 as integer", "5000000000"),
        ("bigquery", "5000000000 as int", "5000000000"),
        ("bigquery", "'0.123456789' as numeric", "0.123456789"),
        ("postgres", "'0.123456789' as numeric", "0.123456789"),
        ("redshift", "'1.4' as numeric", "1"),
        ("databricks", "'1.4' as decimal", "1"),
    ],
)
def test_a_type_without_a_size_holds_what_it_does_in_the_warehouse(tmp_path, scratch, adapter, cast, expected):
    DbtProject(tmp_path / "dbt", adapter, "").model("one", f"select cast({cast}) as a").import_into(scratch)
    scratch.build()
    assert scratch.value("SELECT a::TEXT FROM one") == expected


def test_seeds_get_the_types_that_dbt_infers(dbt, scratch):
    content = "a;b;c;d;e;f;g;h\n007;1.0;3000000000;TRUE;2024-01-01 10:00:00;;007;null\n8;2;1;false;NULL;;x;1.5\n"
    dbt.seed("typed", content, delimiter=";", column_types={"H": "numeric(4, 2)"}).import_into(scratch)
    scratch.build()
    assert scratch.rows("FROM typed") == [
        (7, 1, 3000000000, True, datetime(2024, 1, 1, 10), None, "007", None),
        (8, 2, 1, False, None, None, "x", Decimal("1.50")),
    ]


def test_a_seed_that_dbt_would_read_in_another_way_is_reported(dbt, scratch):
    report = dbt.seed("fees", 'a,b,c\n"1,000",$5,2024-01-01T10:00:00+02:00\n7,7,\n').import_into(scratch)["fees"]
    assert report.reason.startswith('dbt reads "b" as numbers')
    assert 'times in "c" are converted to UTC' in report.reason
    scratch.build()
    assert scratch.rows("SELECT a, b FROM fees") == [(1000, "$5"), (7, "7")]


@pytest.mark.parametrize(
    ("template", "compiled", "converted", "frozen"),
    [
        ("select {{ var('n', 1) }} as a, 5 as b", "select -5 as a, 5 as b", "select $n as a, 5 as b", ""),
        ("select '{{ var(\"today\") }}' as a", "select 'no' as a", "select $today_2 as a", ""),
        ("select 'at {{ var('n') }} pm' as a", "select 'at 5 pm' as a", "select 'at 5 pm' as a", "there: n."),
        (
            "select {{ var('n') }}::decimal(9, {{ var('scale') }}) as a",
            "select 1.5::decimal(9, 2) as a",
            "select $n::decimal(9, 2) as a",
            "there: scale.",
        ),
        ("select '{{ run_started_at }}' as a", "select '2024-01-01' as a", "select '2024-01-01' as a", "Write $today"),
        ("select '{{ env_var('X') }}' as a", "select 'x' as a", "select 'x' as a", "environment variable"),
        ("select now() as now, 'now()' as b", None, "select CAST($today AS TIMESTAMPTZ) as now, 'now()' as b", "start"),
    ],
)
def test_a_value_becomes_a_parameter_or_is_reported_as_frozen(dbt, scratch, template, compiled, converted, frozen):
    report = dbt.model("m", template, compiled).import_into(scratch)["m"]
    assert text_of(scratch, "m.sql") == converted + "\n"
    assert report.status == ("changed" if frozen else "converted")
    assert frozen in report.reason


def test_a_query_that_a_macro_ran_through_another_is_reported(dbt, scratch):
    for name, sql, called in (("spine", "{{ periods() }}", ["periods"]), ("periods", "{% call statement('n') %}", [])):
        macro = {"unique_id": name, "name": name, "package_name": "utils", "macro_sql": sql}
        dbt.macros[name] = macro | {"depends_on": {"macros": called}}
    report = dbt.model("days", "{{ utils.spine() }}", "select * from range(365)").import_into(scratch)["days"]
    assert report.reason.startswith("The macro spine used the result of a query that dbt ran, which is now frozen")


@pytest.mark.parametrize(
    ("block", "compiled", "kept", "said"),
    [
        ("{% if is_incremental() %} where id > {{ var('n') }} {% endif %}", "where id > 1", "", "full query"),
        ("{% if is_incremental() %} where id > 1 {% else %} where id > 0 {% endif %}", "where id > 1", "id > 0", ""),
        ("{% if is_incremental() %} where id > 1 {% endif %}", "", "", "full query"),
        (
            "{% if is_incremental() and x %} where id > 1 {% endif %}",
            "where id > 1",
            "id > 1",
            "may still hold a filter",
        ),
        ("{{ newer() }}", "where id > (select max(id) from <m>)", None, "reads its own table"),
    ],
)
def test_an_incremental_model_becomes_its_full_query_or_says_why_not(dbt, scratch, block, compiled, kept, said):
    select = "select * from <items>\n"
    report = dbt.model("m", select + block, select + compiled, config={"materialized": "incremental"}).import_into(
        scratch
    )
    assert said in report["m"].reason
    if kept is None:
        assert report["m"].status == "left_out"
    else:
        assert text_of(scratch, "m.sql").partition("where ")[2].strip() == kept


def test_a_table_whose_name_starts_like_anothers_is_not_taken_for_it(tmp_path, scratch):
    dbt = DbtProject(tmp_path / "dbt", "snowflake", "").model("sales_raw", "select 1 as a").model("s", "select 2 as b")
    dbt.model("sales", "select * from <sales_raw>, <s>", config={"materialized": "incremental"}).import_into(scratch)
    assert text_of(scratch, "sales.sql").endswith("FROM sales_raw, s\n")


def test_names_that_would_clash_or_be_hidden_keep_their_meaning(dbt, scratch):
    dbt.model("order", "select 7 as id").model("raw", "select 'ü' as u, <order>.id from <order>")
    dbt.model(
        "m",
        "with items (id) as (select 10) select items.id + max(i.id) + max(raw.id) as n "
        "from items, <items> i, <raw> group by items.id",
    )
    dbt.model("r", "with recursive items as (select id from <items> union select 3) select count(*) as n from items")
    assert "renamed to raw_model" in dbt.import_into(scratch)["raw"].reason
    scratch.build()
    assert scratch.rows("FROM m, r") == [(19, 3)]


def test_generic_tests_fail_on_the_rows_that_dbts_would(dbt, scratch):
    warn = {"severity": "WARN"}
    for kind, arguments in {
        "dbt_utils.accepted_range": {"column_name": "price", "max_value": 4, "inclusive": False},
        "dbt_utils.expression_is_true": {"expression": "sold < date '2024-02-01'"},
        "dbt_utils.recency": {"field": "sold", "datepart": "day", "interval": 1},
        "dbt_expectations.expect_column_values_to_be_between": {"column_name": "id", "min_value": 2},
        "dbt_expectations.expect_column_values_to_be_in_set": {"column_name": "id", "value_set": [1]},
        "dbt_expectations.expect_column_values_to_match_regex": {"column_name": "name", "regex": "^e"},
        "not_null": {"column_name": '"name"'},
    }.items():
        dbt.test(kind, "items", warn, **arguments)
    dbt.test("not_null", "items", {"where": "id = 1"}, column_name="name")
    dbt.test("dbt_utils.unique_combination_of_columns", "items", combination_of_columns=["id", "name"])
    assert {report.status for report in dbt.import_into(scratch).values()} == {"converted"}
    checks = scratch.build()["items"].checks
    assert [(check.severity, check.passed) for check in checks] == [("warn", False)] * 7 + [("abort", True)] * 2


def test_what_forge_refuses_is_left_out_alone_and_the_rest_builds(dbt, scratch):
    contract = {"materialized": "view", "contract": {"enforced": True}}
    dbt.model("typed", "select id from <items>", config=contract, columns={"id": {"name": "id", "data_type": "text"}})
    dbt.model("wide", "pivot <items> on name using count(*)", config={"materialized": "view"})
    dbt.model("odd", "select no_such(id) as a from <items>").model("later", "from <odd>")
    dbt.model("chance", "select random() as a").test("unique", "chance", column_name="a")
    dbt.test("dbt_utils.expression_is_true", "typed", expression="id <= (select max(id) from typed)")
    reports = dbt.import_into(scratch)
    said = {name: (report.status, report.reason[:38]) for name, report in reports.items() if name != "items"}
    assert said == {
        "typed": ("changed", "The types of its contract are left out"),
        "wide": ("changed", "It is stored as a table. FORGE refuses"),
        "odd": ("left_out", "DuckDB has no function no_such. Write "),
        "later": ("left_out", "It needs what is left out: odd. Bring "),
        "chance": ("left_out", "FORGE refuses it: random depends on ch"),
        "unique_6": ("left_out", "It needs what is left out: chance. Bri"),
        "expression_is_true_7": ("changed", "It becomes a view of the failing rows."),
    }
    assert set(scratch.build()) == {"items", "typed", "wide", "expression_is_true_7"}
    assert "unique: a" in (scratch.root / "dbt_left_out/chance.yaml").read_text()


def test_it_adds_to_a_project_and_overwrites_nothing(dbt, shop):
    dbt.model("m", "select {{ var('rate') }} as a, {{ var('new') }} as b", "select 1 as a, 2 as b")
    dbt.add("source", "lines", source_name="erp").import_into(
        shop.edit("forge.yaml", "name: shop", "name: shop # Ours")
    )
    assert text_of(shop, "parameters.yaml") == "rate: 1\nunused: 5\nnew: 2\n"
    assert all(part in (shop.root / "forge.yaml").read_text() for part in ("# Ours", "orders:", "erp_lines:"))
    before = {file: file.read_bytes() for file in shop.root.rglob("*") if file.is_file()}
    for name, template, compiled, clash in (
        ("m", "select 1", None, "transforms/m.sql"),
        ("People", "select 1", None, "People"),
        ("n", "select {{ var('rate') }} as a", "select 2 as a", r"\$rate"),
    ):
        other = DbtProject(dbt.files.root).model(name, template, compiled)
        with pytest.raises(ForgeError, match=f"already has {clash}, so nothing is imported"):
            other.import_into(shop)
    assert before == {file: file.read_bytes() for file in shop.root.rglob("*") if file.is_file()}


@pytest.mark.parametrize(
    ("content", "said"),
    [
        (None, "There is no"),
        (b"{", "not a manifest"),
        (b"[]", "not a manifest"),
        (b'{"metadata": {}}', "not a manifest"),
    ],
)
def test_a_missing_or_damaged_manifest_is_refused(dbt, scratch, content, said):
    dbt.files.write({"target/manifest.json": content} if content else {})
    with pytest.raises(ForgeError, match=said):
        import_project(scratch.root, dbt.files.root, print)


def test_a_manifest_that_was_only_parsed_is_refused(dbt, scratch):
    with pytest.raises(ForgeError, match="holds no compiled SQL"):
        dbt.model("m", "select 1", compiled_code=None).import_into(scratch)


def test_a_snapshot_of_external_files_leaves_all_rows_to_the_models_that_read_them(dbt, scratch):
    dbt.files.write({"exports/lines.csv": "id,n\n1,10\n1,10\n"})
    files = "'exports/lines.csv'"
    dbt.add("source", "lines", source_name="erp", relation_name=files, meta={"external_location": files})
    dbt.model("total", "select sum(n) as n from <lines>", f"select sum(n) as n from {files}")
    dbt.add("snapshot", "versions", "select * from <lines>", f"select * from {files}", config={"unique_key": "id"})
    dbt.add("snapshot", "prices", "select * from <items>", config={"unique_key": ["id"]}).import_into(scratch)
    assert scratch.project.build(fetch=True).ok
    assert scratch.rows("SELECT n, (SELECT count(*) FROM versions), (SELECT count(*) FROM prices) FROM total") == [
        (20, 1, 2)
    ]


def test_sources_are_fetched_snapshots_follow_them_and_a_comparison_finds_differences(tmp_path, scratch, monkeypatch):
    with closing(sqlite3.connect(tmp_path / "db.sqlite", isolation_level=None)) as database:
        database.executescript(
            """
            CREATE TABLE lines (id INTEGER, n INTEGER); INSERT INTO lines VALUES (1, 10), (2, 20);
            CREATE TABLE same AS SELECT n * 1.0 AS N, id FROM lines;
            CREATE TABLE other AS SELECT id, max(n, 15) AS n FROM lines;
            CREATE TABLE narrow AS SELECT id FROM lines;
            """
        )
        monkeypatch.setenv("DBT_DATABASE_URL", f"sqlite:///{tmp_path}/db.sqlite")
        dbt = DbtProject(tmp_path / "dbt", "postgres").add("source", "lines", source_name="erp")
        for name in ("same", "other", "narrow", "absent"):
            dbt.model(name, "select * from <lines>")
        dbt.add("snapshot", "versions", "select * from <lines>", config={"unique_key": "id", "strategy": "check"})
        assert "Earlier history is not carried" in dbt.import_into(scratch)["versions"].reason
        assert scratch.project.build(fetch=True).ok
        report = compare_with_dbt(Workspace.open(scratch.root), dbt.files.root, "DBT_DATABASE_URL", print)
        database.execute("UPDATE lines SET n = 11 WHERE id = 1")
    assert {table.dataset: (table.status, table.reason[:30], table.only_in_dbt) for table in report.tables} == {
        "same": ("equal", "", 0),
        "other": ("differs", "other values in n", 1),
        "narrow": ("differs", "only one side has the column n", 0),
        "absent": ("failed", 'The database has no table "abs', 0),
        "versions": ("skipped", "a snapshot's earlier history i", 0),
    }
    assert scratch.project.build(fetch=True).ok
    assert scratch.rows("SELECT n, dbt_valid_to IS NULL FROM versions ORDER BY n") == [
        (10, False),
        (11, True),
        (20, True),
    ]
