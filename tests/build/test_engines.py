"""What needs no Spark to be told about a project on it."""

import sys


def one_task(project):
    return [str(each).partition(". ")[0] for each in project.project.check() if "one task" in each.message]


def test_check_names_what_spark_builds_in_one_task(shop):
    code = "from forge_dagster import transform\n\n@transform(reads=['sales'])\ndef whole(sales):\n    return sales\n"
    ranked = "SELECT id, $rate AS rate,\n  rank() OVER (ORDER BY amount) AS place\nFROM sales"
    shop.write({"transforms/ranked.sql": ranked, "transforms/code.py": code})
    assert one_task(shop) == []
    assert sorted(one_task(shop.edit("forge.yaml", "name: shop", "name: shop\nengine: spark"))) == [
        "transforms/code.py:4: Spark builds whole in one task, which holds its whole inputs",
        "transforms/ranked.sql:2: Spark builds ranked in one task, because of a window without PARTITION BY",
    ]
    shop.write({"transforms/ranked.yaml": "engine: duckdb", "transforms/wide.sql": "PIVOT sales ON customer"})
    assert [each.partition(":")[0] for each in sorted(one_task(shop))] == ["transforms/code.py", "transforms/wide.sql"]


def test_the_engine_is_no_part_of_a_result(shop, monkeypatch):
    monkeypatch.setitem(sys.modules, "pyspark.cloudpickle", None)
    shop.build()
    assert shop.edit("forge.yaml", "name: shop", "name: shop\nengine: spark").build().having("built") == set()
    assert 'pip install ".[spark]"' in shop.edit("transforms/sales.sql", "id,", "id, 1,").build(ok=False)["sales"].error


def test_a_misspelt_engine(shop):
    [error] = shop.write({"transforms/towns.yaml": "engine: sprak"}).errors()
    assert (error.startswith("transforms/towns.yaml:1"), 'Did you mean "spark"?' in error) == (True, True)
