import json

import pytest

from forge_dagster.core.tables import InferredSchema
from forge_dagster.sql import memo
from forge_dagster.sql.column_lineage.queries import query_flow
from forge_dagster.sql.result_columns import describe_result
from forge_dagster.sql.tree import parse, parse_ahead


@pytest.fixture
def new_process(monkeypatch):
    """Call it to forget what this process has remembered."""
    return lambda: monkeypatch.setattr(memo, "_results", {})


def ask(file, *names, answer):
    with memo.saved_in(file):
        return [memo.remembered((name,), lambda: json.dumps(answer)) for name in names]


def test_results_pass_to_the_next_process_of_the_same_code(tmp_path, new_process, monkeypatch):
    file = tmp_path / "memo.json"
    new_process()
    assert ask(file, "a", answer=1) == [1]
    new_process()
    assert ask(file, "a", "b", answer=2) == [1, 2]
    new_process()
    monkeypatch.setattr(memo, "code_version", lambda: "upgraded")
    assert ask(file, "a", "b", answer=3) == [3, 3]


def test_the_file_keeps_what_was_just_used_and_a_few_other_results(tmp_path, new_process, monkeypatch):
    file = tmp_path / "memo.json"
    monkeypatch.setattr(memo, "MAX_SPARE_CHARACTERS", 1)
    for number, names in enumerate(["a", "b", "cd"]):
        new_process()
        ask(file, *names, answer=number)
    new_process()
    assert ask(file, *"abcd", answer=9) == [9, 1, 2, 2]


def test_a_caller_may_change_its_tree(engine):
    parse(engine, "SELECT 1 AS one")["select_list"].clear()
    assert parse(engine, "SELECT 1 AS one")["select_list"][0]["alias"] == "one"


def test_the_same_text_gives_other_results_on_other_columns(engine):
    query, result = "SELECT #1 AS first FROM t", InferredSchema({"first": "DATE"})
    for columns in ({"a": "DATE", "b": "BIGINT"}, {"b": "BIGINT", "a": "DATE"}, {"b": "DOUBLE", "a": "DATE"}):
        name, type_ = next(iter(columns.items()))
        assert describe_result(engine, query, {"t": columns}) == [("first", type_)]
        edges = query_flow(engine, query, {"t": InferredSchema(columns)}, result)["first"]
        assert [str(edge.source) for edge in edges] == [f"t.{name}"]


def test_queries_that_are_parsed_ahead_get_their_own_trees(engine, new_process):
    queries = ["SELECT 1 AS one", "SELEC", "FROM t; FROM u", "", "SELECT 'ä' AS two", "SELECT 1 AS one"]
    new_process()
    expected = [parse(engine, query) for query in queries]
    new_process()
    parse_ahead(engine, queries)
    engine.close()
    assert [parse(engine, query) for query in queries] == expected
