import pytest

from forge_dagster.ingest.keys import has_repeated_keys
from forge_dagster.sql import writer


@pytest.mark.parametrize(
    ("rows", "is_repeated"),
    [
        ("(1, 1), (1, 2), (2, 1)", False),
        ("(2, 1), (1, 2), (1, 1)", False),
        ("(1, NULL), (1, 2), (NULL, 2)", False),
        ("(1, 1), (1, 2), (1, 2)", True),
        ("(1, 1), (2, 1), (1, 1)", True),
        ("(1, NULL), (1, NULL)", True),
        ("(NULL, NULL), (NULL, NULL)", True),
        ("(1, 1), (NULL, NULL), (1, 1)", True),
        ("(1, '-0.0'::DOUBLE), (1, 0.0)", True),
        ("(1, 'nan'::DOUBLE), (1, '-nan'::DOUBLE)", True),
        ("(1, [NULL]), (1, [NULL])", True),
    ],
)
def test_keys_are_repeated_if_they_fall_into_one_group(engine, rows, is_repeated):
    assert has_repeated_keys(engine, f"FROM (VALUES {rows}) t(previous0, this0)", ["previous0", "this0"]) == is_repeated


def test_a_key_that_a_later_file_repeats_is_replaced_in_a_full_build(scratch):
    scratch.source("path: '*.csv', key: [id]", {"1.csv": "id,v\n1,a\n2,b\n"}).build()
    scratch.write({"2.csv": "id,v\n2,c\n"}).build("raw.s")
    scratch.edit("forge.yaml", "key: [id]", "key: [id], order: arrival").build()
    assert scratch.rows("FROM s ORDER BY id") == [("1", "a"), ("2", "c")]


@pytest.mark.parametrize(("a", "b"), [("7", "1"), ("", "1"), ("7", ""), ("", "")])
def test_a_key_is_replaced_in_a_large_table(scratch, monkeypatch, a, b):
    monkeypatch.setattr(writer, "SMALL_FILE_ROWS", 1)
    keys = [(first, second) for first in ("7", "8", "9", "") for second in ("1", "2", "")]
    old = "a,b,v\n" + "".join(f"{first},{second},old\n" for first, second in keys)
    scratch.source("path: '*.csv', key: [a, b]", {"1.csv": old}).build()
    scratch.write({"2.csv": f"a,b,v\n{a},{b},new\n8,2,new\n"}).build()
    assert set(scratch.rows("SELECT a, b FROM s WHERE v = 'new'")) == {(a or None, b or None), ("8", "2")}
    assert scratch.value("SELECT count(*) FROM s") == 12
