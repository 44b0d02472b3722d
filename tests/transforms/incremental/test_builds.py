"""Incremental builds of whole projects."""

import json

import pytest
from projects import ORDERS, SHOP

HEAD = "import duckdb, pyarrow as pa\nfrom forge_dagster import transform\n"


@pytest.fixture
def big(scratch):
    """The shop with enough rows for a few more to be a small change."""
    rows = "".join(f"{i},{i % 50 + 1},{i % 9}.00,paid\n" for i in range(1, 500))
    people = "".join(f"{i},P{i},T{i % 20}\n" for i in range(1, 51))
    return scratch.write({**SHOP, "data/orders/1.csv": ORDERS + rows, "data/people/1.csv": "id,name,town\n" + people})


def deliver(shop, number, *rows):
    return shop.write({f"data/orders/{number}.csv": ORDERS + "".join(f"{row}\n" for row in rows)})


def modes(build):
    return {name: dataset.mode for name, dataset in build.items() if dataset.mode}


def verified(shop):
    return {each.name: each.status for each in shop.project.verify().datasets if each.status != "equal"} == {}


@pytest.mark.slow
def test_a_small_change_reaches_all_readers_as_position_deletes_and_new_files(big):
    ontology = """
        {object: Sale, key: id, properties: {id: {type: integer}, amount: {type: number, scale: 1, required: true}}}
        ---
        {mapping: shop, object: Sale, reads: sales, key: [id], properties: {id: id, amount: amount}}
        """
    raw_reader = "SELECT _file, count(*) AS n FROM raw.orders GROUP BY 1"
    big.write({"ontology/sale.yaml": ontology, "transforms/files.sql": raw_reader}).build()
    before = {task.file.file_path for task in big.project.catalog().load_table("datasets.sales").scan().plan_files()}
    # The first two rows are rejected as objects, for their scale and for a missing value.
    build = deliver(big, 2, "7,9,1.55,paid", "900,1,,paid", "8,9,1.00,open", "3,1,9.00,paid").build()
    assert modes(build) == dict.fromkeys(("orders", "sales", "towns", "files", "objects.Sale"), "incremental")
    assert big.value("SELECT count(*) FROM forge.rejects") == 2
    table = big.project.catalog().load_table("datasets.sales")
    assert before < {task.file.file_path for task in table.scan().plan_files()}
    summary = table.current_snapshot().summary
    assert (summary["added-records"], summary["added-position-deletes"]) == ("3", "3")
    assert len(table.scan().to_arrow()) == 499
    assert verified(big)


@pytest.mark.slow
def test_a_dependent_catches_up_over_missed_compacted_and_rebuilt_states(big):
    big.build()
    for number in range(2, 22):
        deliver(big, number, f"{number},3,{number}.00,paid").build("sales")
    assert modes(big.build()) == {"towns": "incremental"}
    deliver(big, 22, "1,2,3.00,paid").build("sales")
    assert modes(big.edit("transforms/sales.sql", "'paid'", "'paid' AND id <> 77").build("sales")) == {"sales": "full"}
    deliver(big, 23, "2,2,3.00,paid")
    assert modes(big.build())["towns"] == "incremental"
    assert verified(big)


@pytest.mark.slow
def test_build_and_status_name_the_cause_of_a_full_build(big):
    big.write({"transforms/top.sql": "FROM sales ORDER BY amount DESC, id LIMIT 3%"}).build()
    deliver(big, 2, "900,1,2.00,paid")
    assert big.status()["top"] == ("stale", "sales may change; in full because of LIMIT")
    assert big.status()["towns"] == ("stale", "sales may change")
    assert "in full because of LIMIT" in big.build()["top"].reason
    assert modes(big.edit("transforms/parameters.yaml", "rate: 1", "rate: 2").build()) == {"towns": "full"}


@pytest.mark.slow
def test_stored_stages_stay_with_their_dataset(big):
    """A refused result, a branch, a rollback and maintenance each leave it with the stages of its own rows."""
    best = "SELECT customer, avg(amount) AS mean FROM sales GROUP BY 1 ORDER BY mean DESC, customer LIMIT 2"
    big.write({"transforms/best.sql": best, "transforms/best.yaml": "expect: [{range: {column: mean, max: 99}}]"})
    big.release()

    def follows(number, row):
        assert modes(deliver(big, number, row).build())["best"] == "incremental"
        assert big.rows("FROM best ORDER BY mean DESC, customer") == big.rows(best)

    assert deliver(big, 2, "900,1,5000.00,paid").build(ok=False)["best"].status == "failed"
    follows(3, "900,1,500.00,paid")
    big.edit("transforms/best.sql", "avg(", "min(").release()
    big.project.rollback()
    big.edit("transforms/best.sql", "min(", "avg(").release()
    follows(4, "901,2,600.00,paid")
    big.project.maintain()
    follows(5, "900,1,1.00,open")
    big.switch("trial", new=True)
    follows(6, "902,3,700.00,paid")
    assert verified(big)


@pytest.mark.slow
def test_checks_on_the_change_give_the_results_of_a_full_check(big):
    expectations = [
        "unique: amount",
        "range: {column: amount, max: 100}",
        "references: {column: customer, to: people.id}",
    ]
    one_breach_of_each = ["900,1,0.07,paid", "8,1,101,paid", "9,77,0.09,paid"]
    deliver(big, 1, *(f"{i},1,{i / 100:.2f},paid" for i in range(500)))
    big.write({"transforms/sales.yaml": "expect:" + "".join(f"\n- {each}\n  severity: warn" for each in expectations)})
    big.build("sales", "people")
    deliveries = [(["901,1,50,paid"], True), (one_breach_of_each, False), (["902,1,51,paid"], False)]
    for number, (rows, passes) in enumerate(deliveries, 2):
        sales = deliver(big, number, *rows).build("sales")["sales"]
        assert (sales.mode, [check.passed for check in sales.checks]) == ("incremental", [passes] * 3)
        assert sales.checks == big.project.expect("sales").datasets[0].checks


PER_ROW = """
@transform(reads=["sales", "people"], per="row")
def f(sales: pa.Table, people: pa.Table):
    print("row", len(sales))
    return sales.join(people, "customer", "id").select(["id", "town", "amount"])
"""
PER_GROUP = """
@transform(reads=["sales"], per=["customer"])
def f(sales: pa.Table):
    print("group", len(sales))
    return sales.group_by("customer").aggregate([("amount", "max")])
"""
STATEFUL = """
@transform(reads=["sales"], stateful=True)
def f(sales: pa.Table, previous: pa.Table | None):
    print("stateful", len(sales))
    counts = {row["customer"]: row["n"] for row in previous.to_pylist()} if previous else {}
    for row in sales.to_pylist():
        counts[row["customer"]] = counts.get(row["customer"], 0) + row["_change"]
    kept = {customer: n for customer, n in counts.items() if n}
    return pa.table({"customer": pa.array(kept.keys(), pa.int64()), "n": pa.array(kept.values(), pa.int64())})
"""
TEST = (
    "tests: [{name: t, given: {sales: [{id: 1, customer: 1}, {id: 2, customer: 1}, {id: 3, customer: 2}]}, then: THEN}]"
)


@pytest.mark.slow
def test_a_python_function_receives_only_what_changed_unless_it_reads_that_input_whole(big, capsys):
    functions = {"per_row": PER_ROW, "per_group": PER_GROUP, "stateful": STATEFUL}
    big.write(
        {f"transforms/{name}.py": HEAD + code.replace("def f(", f"def {name}(") for name, code in functions.items()}
    )
    big.remove("transforms/towns.sql").build()
    capsys.readouterr()
    build = deliver(big, 2, "7,9,99.00,paid").build()
    assert [build[name].mode for name in functions] == ["incremental"] * 3
    assert sorted(capsys.readouterr().err.splitlines()) == ["group 20", "group 20", "row 1", "row 1", "stateful 2"]
    assert verified(big)

    big.edit("data/people/1.csv", "P7,T7", "P7,Ulm")
    assert "a change in people, which the function reads whole" in big.status()["per_row"][1]
    assert big.build()["per_row"].mode == "full"


@pytest.mark.parametrize(
    ("code", "then", "said"),
    [
        (STATEFUL, "[{n: 2}, {n: 1}]", ""),
        (STATEFUL.replace('row["_change"]', "1"), "[{n: 2}, {n: 1}]", "After updating a row of sales, the incremental"),
        (PER_GROUP, "[{customer: 1}, {customer: 2}]", ""),
        (PER_GROUP.replace('["customer"]', '"row"'), "[{customer: 1}, {customer: 2}]", "breaks the promise of per"),
    ],
    ids=["stateful", "forgets removals", "group", "not per row"],
)
def test_unit_tests_replay_their_rows(shop, code, then, said):
    [result] = (
        shop.write({"transforms/f.py": HEAD + code, "transforms/f.yaml": TEST.replace("THEN", then)})
        .project.test()
        .tests
    )
    assert said in result.message
    assert result.passed == (not said)


@pytest.mark.slow
def test_verify_shows_the_rows_that_differ_and_changes_nothing(big):
    big.write({"transforms/f.py": HEAD + PER_GROUP.replace('["customer"]', '"row"')}).build()
    deliver(big, 2, "900,1,99.00,paid").build()
    deliver(big, 3, "901,1,1.00,paid").edit("transforms/towns.sql", "AS total", "AS sum")

    def files():
        return {path: path.stat().st_size for path in (big.root / ".forge").rglob("*") if "cache" not in path.parts}

    before = files()
    report = {each["name"]: each for each in json.loads(big.forge("verify", "--json", status=1).stdout)["datasets"]}
    assert {name: each["status"] for name, each in report.items() if each["status"] != "equal"} == {
        "f": "differs",
        "towns": "skipped",
    }
    assert report["f"]["sample"] == [{"_row": "unexpected", "customer": "1", "amount_max": "8.00"}]
    assert files() == before


def test_verify_allows_floats_their_last_digits(shop, monkeypatch):
    code = "import os\n@transform(reads=[])\ndef f():\n"
    code += "    return pa.table({'k': [1, 1], 'x': [5.0, 1 + float(os.environ['NOISE'])]})"
    monkeypatch.setenv("NOISE", "0")
    shop.write({"transforms/f.py": HEAD + code}).build("f")
    for noise, status in (("1e-13", "equal"), ("1e-6", "differs")):
        monkeypatch.setenv("NOISE", noise)
        assert shop.project.verify("f").datasets[0].status == status
