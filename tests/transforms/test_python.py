from decimal import Decimal

import pytest

from forge_dagster.core.errors import ErrorCode

HEAD = "import duckdb, pandas as pd, polars as pl, pyarrow as pa\nfrom forge_dagster import transform\n"


def function(signature, body, reads='["sales"]', name="f"):
    return {f"transforms/{name}.py": f"{HEAD}@transform(reads={reads})\ndef {name}({signature}):\n    {body}\n"}


@pytest.fixture
def bare(scratch):
    """A project without sources, for functions that read nothing."""
    return scratch.write({"forge.yaml": "name: t", "transforms/parameters.yaml": "rate: 1\nunused: 5\n"})


def test_the_annotation_chooses_the_input_type(built_shop):
    cases = {
        "arrow": ("pa.Table", "return sales.select(['id', 'amount'])"),
        "pandas": ("pd.DataFrame", "return sales.set_index('id')[['amount']]"),
        "polars": ("'pl.DataFrame'", "return sales.select('id', 'amount')"),
        "lazy": ("pl.LazyFrame", "return sales.select('id', 'amount')"),
        "relation": ("duckdb.DuckDBPyRelation", "return sales.select('id, amount')"),
    }
    for name, (annotation, body) in cases.items():
        built_shop.write(function(f"sales: {annotation}", body, name=f"as_{name}"))
    built_shop.build()
    for name in cases:
        assert built_shop.rows(f"FROM as_{name} ORDER BY id") == [(1, Decimal("20.00")), (2, Decimal("4.00"))], name


def test_a_relation_reaches_nothing_but_its_input(built_shop):
    built_shop.write(function("sales: duckdb.DuckDBPyRelation", "return sales.query('s', 'FROM people')"))
    assert "people does not exist" in built_shop.build(ok=False)["f"].error


def test_the_fingerprint_covers_imported_modules_but_not_comments_or_neighbours(bare):
    bare.write(
        {
            **function("", "from rules import factor; return pa.table({'n': [factor()]})", "[]"),
            "transforms/rules.py": "from lib.deep import N\ndef factor():\n    return N\n",
            "lib/deep.py": "N = 1\n",
        }
    ).build()
    bare.edit("transforms/rules.py", "    return", '    """Doc."""\n    # Why.\n    return')
    bare.edit(
        "transforms/f.py", "@transform", "@transform(reads=[])\ndef g():\n    return pa.table({'n': [0]})\n@transform"
    )
    assert bare.build().having("built") == {"g"}
    assert bare.write({"lib/deep.py": "N = 2\n"}).build()["f"].reason == "lib/deep.py changed"
    assert bare.value("FROM f") == 2


def test_only_the_parameters_that_it_reads_make_it_stale(bare):
    bare.write(function("parameters", "return pa.table({'n': [parameters['rate']]})", "[]")).build()
    assert bare.edit("transforms/parameters.yaml", "5", "6").build().having("built") == set()
    bare.edit("transforms/parameters.yaml", "rate: 1", "rate: 3").build()
    assert bare.value("FROM f") == 3
    bare.edit("transforms/f.py", "parameters['rate']", "sum(parameters.values())").build()
    bare.edit("transforms/parameters.yaml", "6", "7").build()
    assert bare.value("FROM f") == 10


def test_a_failure_has_its_place_and_code_and_stops_nothing_else(shop):
    cases = {
        "divides": ("return 1 / 0", "transforms/divides.py:5: ZeroDivisionError", ErrorCode.TRANSFORM_FAILED),
        "exits": ("raise SystemExit(3)", "transforms/exits.py:5: SystemExit", ErrorCode.TRANSFORM_FAILED),
        "forgets": ("return None", "returned NoneType", ErrorCode.TRANSFORM_FAILED),
        "misspells": ("return parameters['rat']", 'Did you mean "rate"?', ErrorCode.UNKNOWN_NAME),
        "rounds": ("return pa.table({'n': [1.5]})", '"1.5" in column "n" does not fit bigint', ErrorCode.SQL_FAILED),
        "renames": ("return pa.table({'m': [1]})", 'renames has no column "n"', ErrorCode.CONTRACT_BROKEN),
    }
    for name, (body, _, _) in cases.items():
        shop.write(
            {**function("sales, parameters", body, name=name), f"transforms/{name}.yaml": "columns: {n: bigint}"}
        )
    build = shop.build(ok=False)
    assert build.having("failed") == set(cases)
    for name, (_, said, code) in cases.items():
        assert said in build[name].error
        assert [problem.code for problem in build[name].problems] == [code]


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


def test_what_it_prints_stays_out_of_the_report(built_shop):
    done = built_shop.write(function("sales", "print('hello'); return sales")).forge("build", "--json")
    assert "hello" in done.stderr
    assert "hello" not in done.stdout


def test_what_is_imported_by_a_detour_or_read_on_import_counts_as_code(bare):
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
    bare.write({"transforms/test_f.py": code, "lib/far.py": "N = 1", "transforms/rate.txt": "1"}).build()
    bare.write({"lib/far.py": "N = 2"}).build()
    bare.write({"transforms/rate.txt": "3"}).build()
    assert bare.value("FROM f") == 6


def test_new_rows_may_bring_a_column_that_a_dependent_already_uses(built_shop):
    body = "return pa.table({town: [1] for town in people['town'].to_pylist()})"
    built_shop.write({**function("people", body, '["people"]'), "transforms/u.sql": "SELECT Bonn FROM f"}).build()
    assert 'f has no column "Ulm"' in built_shop.write({"transforms/u.sql": "SELECT Ulm FROM f"}).errors()[0]
    built_shop.write({"data/people/2.csv": "id,name,town\n1,Ada,Ulm\n"}).build()
    assert built_shop.value("FROM u") == 1
