"""A Spark cluster with two executor processes gives what DuckDB gives."""

import json
import os
import re
import runpy
import shutil
from collections import Counter
from operator import attrgetter

import pytest
from catalogues import declare_shops, products
from contacts import PEOPLE
from following import comparable
from generated import CASES
from people import crowd, declare_people
from projects import ORDERS, REPOSITORY, SHOP, Scratch
from sites import OnServers

from forge_dagster.core.quoting import idents
from forge_dagster.core.reasons import ReasonCode
from forge_dagster.sql.engine import Engine
from forge_dagster.store.catalog_tables import catalog_tables
from forge_dagster.store.records import Run

pytestmark = pytest.mark.shared
MASTER = "local-cluster[2,1,1024]"


def to_spark(project, rows, engine="spark"):
    settings = f"\nengine: {engine}\nspark: {{master: '{MASTER}', rows_per_task: {rows}}}\n"
    with (project.root / "forge.yaml").open("a") as config:
        config.write(settings)
    return project


class Twins:
    """One project twice. The driver of the one on Spark fails if it reads a table."""

    def __init__(self, plain, rows, monkeypatch):
        self.plain, self.patch = plain, monkeypatch
        self.spark = to_spark(Scratch(shutil.copytree(plain.root, plain.root.with_name("on spark"))), rows)

    def __iter__(self):
        return iter((self.plain, self.spark))

    def build(self, full=False):
        """Returns the datasets by name, and how often each was divided."""
        said, scan = [], Engine.scan

        def only_the_lookup(engine, state, *rest, **named):
            assert all(file.path.startswith("datasets/regions/") for file in state.files)
            return scan(engine, state, *rest, **named)

        run = Run.start(None, False)
        with self.patch.context() as patch:
            patch.setattr(Run, "start", lambda *_: run)
            reports = [self.plain.project.build(full=full)]
            assert reports[0].ok, [each.error for each in reports[0].datasets]
            patch.setattr(Engine, "scan", only_the_lookup)
            reports.append(self.spark.project.build(full=full, progress=said.append))
        facts = attrgetter("name", "status", "mode", "rows", "warnings")
        told = [[(facts(d), [(c.name, c.detail) for c in d.checks]) for d in each.datasets] for each in reports]
        assert told[0] == told[1]
        plain, spark = map(contents, self)
        assert plain.keys() == spark.keys()
        for table in plain:
            assert spark[table] == plain[table], table
        divided = Counter(found[1] for line in said if (found := re.match(r"dividing (\S+)", line)))
        return {each.name: each for each in reports[1].datasets}, divided


def contents(project):
    """Every table of the store, FORGE's own too, without the times at which files arrived."""
    store = project.project._workspace.store
    with Engine(store.warehouse) as engine:
        found = {}
        states = store.ledger.head().states
        for table, state in (states | {name: each.state for name, each in catalog_tables(states).items()}).items():
            names = [name for name in state.columns if name != "_arrived_at"]
            rows = f"SELECT {idents(names)} FROM ({engine.scan(state)})"
            is_large = state.rows > 5000 and "DOUBLE" not in state.columns.values()
            summed = f"SELECT count(*), sum(hash(t)) FROM ({rows}) t"
            found[table] = state.columns, comparable(engine.rows(summed if is_large else rows))
        return found


@pytest.fixture
def scratch(tmp_path):
    return Scratch(tmp_path / "project")


@pytest.fixture
def twins(monkeypatch):
    return lambda plain, rows: Twins(plain, rows, monkeypatch)


def test_the_company_example(scratch, twins):
    scratch.forge("init", ".")
    both = twins(scratch, 30)
    assert both.build()[1].keys() >= {"orders", "customer_value", "objects.Customer"}
    for project in both:
        newest = project.root / "data/shop/orders_2025-04.jsonl"
        newest.write_text("".join(newest.read_text().splitlines(keepends=True)[:-2]))
        project.project.act("correct_city", "C0007", {"city": "Bonn"})
    built, divided = both.build()
    assert (built["orders"].mode, built["objects.Customer"].mode, divided) == ("incremental", "incremental", {})
    both.build(full=True)
    assert both.spark.project.verify().ok


def test_a_reader_of_views_and_macros_is_divided_by_the_tables_beneath(scratch, twins):
    files = {
        "data/orders/0.csv": ORDERS + "".join(f"{n},{n % 2 + 1},1.00,paid\n" for n in range(10, 210)),
        "transforms/macros.sql": "CREATE MACRO gross(net) AS net * 2",
        "transforms/sales.sql": "SELECT id, customer, gross(amount) AS amount FROM orders WHERE status = 'paid'",
        "transforms/sales.yaml": "{view: true, key: id}",
        "transforms/dear.sql": "SELECT id, gross(amount) AS due, $today AS day FROM sales",
    }
    both = twins(scratch.write(SHOP | files), 50)
    assert "dear" in both.build()[1]
    for project in both:
        project.write({"data/orders/2.csv": ORDERS + "1,1,5.00,paid\n"})
    assert both.build()[0]["dear"].mode == "incremental"


def test_the_flights_example(tmp_path, twins):
    source = REPOSITORY / "examples/flights"
    flights = Scratch(shutil.copytree(source, tmp_path / "flights", ignore=shutil.ignore_patterns("data", ".forge")))
    runpy.run_path(source / "deliver.py")["deliver"](flights.root / "data", range(1, 13))
    assert twins(flights, 150_000).build()[1].keys() >= {"departures", "carrier_months"}


def test_the_reference_pipeline(scratch, twins, monkeypatch):
    monkeypatch.syspath_prepend(REPOSITORY / "benchmarks")
    import orders
    import tools

    orders.deliver(scratch.write(tools.forge().files).edit("forge.yaml", "engine: {}", "").root, 100_000)
    both = twins(scratch, 40_000)
    assert both.build()[1].keys() == orders.QUERIES.keys()
    for project in both:
        orders.deliver_change(project.root, 0.01)
    assert both.build()[0]["last_orders"].mode == "incremental"
    # Now the inputs have position deletes.
    assert all(each.reasons[-1].code is ReasonCode.RESULT_UNCHANGED for each in both.build(full=True)[0].values())


#: Each gives something else once it is translated for Spark's own engine.
TRAPS = """
    SELECT a, CAST(b / 2 AS INT) AS rounded, avg(c::DECIMAL(9,2)) AS mean, (b::DECIMAL(9,2) / 3)::TEXT AS third,
           hash(a) % 7 AS hashed, upper('ß' || a) AS upper, regexp_replace('aa' || a, 'a', 'b') AS replaced,
           date_diff('month', DATE '2024-01-31', DATE '2024-02-01' + a::INT) AS months, (b * 1e20)::TEXT AS large,
           b / 0 AS endless, [a, b][1] AS first, jaro_winkler_similarity('marta' || a, 'martha') AS alike,
           {x: [TIMESTAMPTZ '2024-03-31 02:30:00+02'], y: MAP {a: md5(b::TEXT)::UUID}} AS nested
    FROM t WHERE a NOTNULL GROUP BY a, b"""


def test_queries_of_every_shape(scratch, twins):
    typed = "columns: {a: bigint, b: int, c: bigint}"
    files = {"forge.yaml": f"name: t\nsources: {{t: {{path: t.csv, {typed}}}, u: {{path: u.csv, {typed}}}}}"}
    for name, rows in (("t", 30), ("u", 17)):
        lines = (",".join(str(n * step % size or "") for step, size in ((1, 5), (3, 4), (2, 7))) for n in range(rows))
        files[f"{name}.csv"] = "a,b,c\n" + "".join(f"{line}\n" for line in lines if line != ",,")
    chosen = [query for title, _, query in CASES if re.search("full|right|anti|except|group|star", title)]
    chosen += [
        "SELECT a, to_json(t) AS j, count(*) FROM t GROUP BY ALL",
        "SELECT a, sum(c.abs()) AS s FROM t GROUP BY a",
        "SELECT x, sum(z) AS s FROM t v(x, y, z) GROUP BY x",
        "SELECT t.a, u.c FROM t ASOF JOIN (SELECT a, b, max(c) AS c FROM u GROUP BY ALL) u USING (a, b)",
        TRAPS,
        "SELECT DISTINCT ON (a) a, nested FROM last ORDER BY a, rounded, third",
    ]
    names = [*(f"q{number}" for number in range(len(chosen) - 2)), "last", "moved"]
    scratch.write(files | {f"transforms/{name}.sql": query for name, query in zip(names, chosen, strict=True)})
    built, divided = twins(scratch, 15).build()
    assert {each.status for each in built.values()} == {"built"}
    assert divided.keys() >= set(names[-6:]) - {names[-3]}


def test_matching_scores_its_pairs_in_several_tasks(scratch, twins):
    both = twins(declare_people(scratch, crowd(600)), 500)
    assert both.build()[1]["objects.Person"] == 3
    assert both.spark.value("SELECT count(*) FROM forge.merges") > 100


def test_texts_are_scored_in_several_tasks_and_then_ranked_together(scratch, twins):
    both = twins(declare_shops(scratch, products(100)), 1000)
    assert both.build()[1]["objects.T"] > 0
    assert both.spark.value("SELECT count(*) FROM forge.merges WHERE evidence[-1].property = '(rivals)'") > 100


PYTHON = """
    import os, pathlib
    import pandas as pd, pyarrow as pa
    from forge_dagster import transform
    from helper import doubled

    FACTOR = int((pathlib.Path(__file__).parent / "factor.txt").read_text())

    @transform(reads=["orders"], per="row")
    def each(orders: pa.Table):
        ids = [doubled(n) * FACTOR for n in orders["id"].to_pylist()]
        return pa.table({"id": ids, "pid": [os.getpid()] * len(ids)})

    @transform(reads=["orders", "sales"], per=["customer"])
    def counts(orders: pd.DataFrame, sales: pd.DataFrame):
        return orders.groupby("customer").size().rename("n").reset_index().assign(
            sold=lambda own: [int((sales.customer == each).sum()) for each in own.customer])

    @transform(reads=["orders"], per="row")
    def wavering(orders: pa.Table):
        return pa.table({"x": [n if n < 20 else n + 0.5 for n in orders["id"].to_pylist()]})
    """


def test_python_runs_on_the_executors_with_the_files_that_it_needs(shop):
    many = ORDERS + "".join(f"{n},{n % 5},1.00,{'paid' if n % 2 else 'open'}\n" for n in range(10, 37))
    helpers = {"helper.py": "def doubled(n):\n    return 2 * n\n", "transforms/factor.txt": "5"}
    to_spark(shop.write({"transforms/p.py": PYTHON, "data/orders/2.csv": many, **helpers}), 8)
    built = shop.build()
    assert shop.value("SELECT sum(id) FROM each") == 10 * shop.value("SELECT sum(id) FROM orders")
    workers = {pid for (pid,) in shop.rows("SELECT DISTINCT pid FROM each")}
    assert len(workers) > 1
    assert os.getpid() not in workers
    expected = "SELECT customer, count(*), count(*) FILTER (status = 'paid') FROM orders GROUP BY 1 ORDER BY 1"
    assert shop.rows("FROM counts ORDER BY 1") == shop.rows(expected)
    assert shop.value("SELECT count(*) FROM wavering WHERE x % 1 = 0.5") == 17
    assert "Declare them under columns" in built["wavering"].warnings[0]
    error = shop.edit("helper.py", "2 * n", "2 // (n - 30)").build(ok=False)["each"].error
    assert error.startswith("helper.py:2: ZeroDivisionError")


def test_failures_leave_the_last_state_and_no_files(shop):
    to_spark(shop, 2).write({"transforms/orders.yaml": "markings: {status: [pii]}"}).build()
    bad = ORDERS + "".join(f"{n},1,{-1 if n == 9 else 1},paid\n" for n in range(4, 10))
    check = shop.write({"data/orders/2.csv": bad}).build(ok=False, full=True).check("sales", "range_amount")
    assert (check.failing_rows, check.sample[0]["id"]) == (1, "9")
    shop.remove("transforms/sales.yaml").edit("transforms/sales.sql", "id,", "id % 3 AS id,")
    shop.write({"transforms/sales.yaml": "key: [id]"})
    assert shop.build(ok=False)["sales"].checks[0].failing_rows == 8
    error = (
        shop.write({"transforms/sales.sql": "SELECT id, customer, amount,\nstatus::INT FROM orders"})
        .build(ok=False)["sales"]
        .error
    )
    assert error.startswith("transforms/sales.sql:2: Conversion error: ")
    assert "paid" not in error
    code = "import os\nfrom forge_dagster import transform\n@transform(reads=['people'])\n"
    code += "def gone(people):\n    os._exit(1)"
    assert "exited unexpectedly" in shop.write({"transforms/gone.py": code}).build(ok=False)["gone"].error
    assert shop.value("SELECT sum(amount) FROM sales") == 24
    assert shop.project.maintain().removed_files == 0


def test_one_dataset_on_spark_over_a_shared_store(tmp_path, new_site):
    shop = to_spark(OnServers(tmp_path / "shop", new_site()).write(SHOP), 2, "duckdb")
    done = shop.write({"transforms/sales.yaml": "key: [id]\nengine: spark"}).forge("build", "--json")
    assert {each["status"] for each in json.loads(done.stdout)["datasets"]} == {"built"}
    assert re.findall(r"dividing (\w+)", done.stderr) == ["sales"]
    assert "Warning" not in done.stderr
    assert (shop.value("SELECT sum(total) FROM towns"), shop.project.verify().ok) == (24, True)
    assert shop.remove("transforms/sales.yaml").write({"transforms/sales.yaml": "key: [id]"}).status() == {}


def test_a_master_that_spark_does_not_know(shop):
    done = to_spark(shop, 9).edit("forge.yaml", MASTER, "locall").forge("build", status=1)
    assert "Spark at locall failed: Could not parse Master URL" in " ".join((done.stdout + done.stderr).split())
    assert "\tat " not in done.stderr


def test_great_expectations_beside_pyspark_does_not_end_a_program(shop):
    shop.write({"transforms/towns.yaml": "expect: [gx: {type: expect_column_values_to_be_unique, column: town}]"})
    program = "from forge_dagster import Project; print(Project.open().build().ok)"
    assert shop.shell("python", "-c", program).stdout == "True\n"


def test_sets_and_their_edits(scratch, twins):
    both = twins(scratch.write(PEOPLE), 2)
    assert both.build()[1]["objects.Person"] == 2
    for project in both:
        project.project.act("drop", "P1", {"email": "c@y"}, valid_from="2024-01-01")
    both.build(full=True)
    assert both.spark.value("SELECT emails FROM objects.Person WHERE number = 'P1'") == ["b@x", "e@z", "f@z"]
