from decimal import Decimal

import pytest

HEAD = "import duckdb, pandas as pd, polars as pl, pyarrow as pa\nfrom forge_dagster import transform\n"


def function(signature, body, reads='["sales"]'):
    return {"transforms/f.py": f"{HEAD}@transform(reads={reads})\ndef f({signature}):\n    {body}\n"}


@pytest.mark.parametrize(
    ("annotation", "body"),
    [
        ("pa.Table", "return sales.select(['id', 'amount'])"),
        ("pd.DataFrame", "return sales.set_index('id')[['amount']]"),
        ("'pl.DataFrame'", "return sales.select('id', 'amount')"),
        ("pl.LazyFrame", "return sales.select('id', 'amount')"),
        ("duckdb.DuckDBPyRelation", "return sales.select('id, amount')"),
    ],
)
def test_the_annotation_chooses_the_input_type(shop, annotation, body):
    shop.write(function(f"sales: {annotation}", body)).build()
    assert shop.rows("FROM f ORDER BY id") == [(1, Decimal("20.00")), (2, Decimal("4.00"))]


def test_a_relation_reaches_nothing_but_its_input(shop):
    shop.write(function("sales: duckdb.DuckDBPyRelation", "return sales.query('s', 'FROM people')"))
    assert "people does not exist" in shop.build(ok=False)["f"].error


def test_the_fingerprint_covers_imported_modules_but_not_comments_or_neighbours(shop):
    shop.write(
        {
            **function("", "from rules import factor; return pa.table({'n': [factor()]})", "[]"),
            "transforms/rules.py": "from lib.deep import N\ndef factor():\n    return N\n",
            "lib/deep.py": "N = 1\n",
        }
    ).build()
    shop.edit("transforms/rules.py", "    return", '    """Doc."""\n    # Why.\n    return')
    shop.edit(
        "transforms/f.py", "@transform", "@transform(reads=[])\ndef g():\n    return pa.table({'n': [0]})\n@transform"
    )
    assert shop.build().having("built") == {"g"}
    assert shop.write({"lib/deep.py": "N = 2\n"}).build()["f"].reason == "lib/deep.py changed"
    assert shop.value("FROM f") == 2


def test_only_the_parameters_that_it_reads_make_it_stale(shop):
    shop.write(function("parameters", "return pa.table({'n': [parameters['rate']]})", "[]")).build()
    assert shop.edit("transforms/parameters.yaml", "5", "6").build().having("built") == set()
    shop.edit("transforms/parameters.yaml", "rate: 1", "rate: 3").build()
    assert shop.value("FROM f") == 3
    shop.edit("transforms/f.py", "parameters['rate']", "sum(parameters.values())").build()
    shop.edit("transforms/parameters.yaml", "6", "7").build()
    assert shop.value("FROM f") == 10


@pytest.mark.parametrize(
    ("body", "said"),
    [
        ("return 1 / 0", "transforms/f.py:5: ZeroDivisionError"),
        ("raise SystemExit(3)", "transforms/f.py:5: SystemExit"),
        ("return None", "returned NoneType"),
        ("return parameters['rat']", 'Did you mean "rate"?'),
        ("return pa.table({'n': [1.5]})", '"1.5" in column "n" does not fit bigint'),
        ("return pa.table({'m': [1]})", 'f has no column "n"'),
    ],
)
def test_a_failure_has_its_place_and_stops_nothing_else(shop, body, said):
    build = shop.write({**function("sales, parameters", body), "transforms/f.yaml": "columns: {n: bigint}"}).build(
        ok=False
    )
    assert said in build["f"].error
    assert build.having("failed") == {"f"}


@pytest.mark.parametrize(
    ("files", "said"),
    [
        (function("sale", "pass"), 'f.py:4: The argument "sale" is not a declared input. Did you mean "sales"?'),
        (function("sales: list", "pass"), 'cannot provide "sales"'),
        (function("sale", "pass", '["sale"]'), 'f.py:4: There is no table "sale"'),
        (function("sales", "pass", '"sales"'), "f.py:3: @transform needs a list of inputs"),
        (function("sales", "pass", '["sales"], lineage={"a": ["sales.idd"]}'), 'sales has no column "idd"'),
        (function("sales", "return ("), "f.py:5: This is not valid Python"),
        ({"transforms/f.py": "import nothing_like_it"}, "f.py:1: ModuleNotFoundError"),
    ],
)
def test_check_finds_wrong_declarations(shop, files, said):
    [error] = shop.write(files).errors()
    assert said in error


def test_what_it_prints_stays_out_of_the_report(shop):
    done = shop.write(function("sales", "print('hello'); return sales")).forge("build", "--json")
    assert "hello" in done.stderr
    assert "hello" not in done.stdout


def test_what_is_imported_by_a_detour_or_read_on_import_counts_as_code(shop):
    code = """
        import pathlib, sys
        import pyarrow as pa
        from forge_dagster import transform
        HERE = pathlib.Path(__file__).parent
        sys.path.insert(0, str(HERE.parent / "lib"))
        import far
        RATE = int((HERE / "rate.txt").read_text())

        @transform(reads=[])
        def f():
            return pa.table({"n": [far.N * RATE]})
        """
    shop.write({"transforms/test_f.py": code, "lib/far.py": "N = 1", "transforms/rate.txt": "1"}).build()
    shop.write({"lib/far.py": "N = 2"}).build()
    shop.write({"transforms/rate.txt": "3"}).build()
    assert shop.value("FROM f") == 6


def test_new_rows_may_bring_a_column_that_a_dependent_already_uses(shop):
    body = "return pa.table({town: [1] for town in people['town'].to_pylist()})"
    shop.write({**function("people", body, '["people"]'), "transforms/u.sql": "SELECT Bonn FROM f"}).build()
    assert 'f has no column "Ulm"' in shop.write({"transforms/u.sql": "SELECT Ulm FROM f"}).errors()[0]
    shop.write({"data/people/2.csv": "id,name,town\n1,Ada,Ulm\n"}).build()
    assert shop.value("FROM u") == 1
