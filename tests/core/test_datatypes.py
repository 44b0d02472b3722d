import duckdb
import pytest

from forge_dagster import ForgeError
from forge_dagster.core.datatypes import parse_declared_type


@pytest.mark.parametrize("text", ["text", "Int", "timestamptz", "decimal(9,2)", "DECIMAL(38, 38)", "decimal(09,0)"])
def test_a_usual_type_is_read_as_duckdb_reads_it(text):
    assert parse_declared_type(text) == str(duckdb.sqltype(text))


@pytest.mark.parametrize("text", ["decimal(39,2)", "decimal(2,3)", "decimal(0,0)", "decimal(٩,٢)"])
def test_an_impossible_decimal_is_no_type(text):
    with pytest.raises(ForgeError, match="is not a type"):
        parse_declared_type(text)
