"""Tells apart *lookalikes*: values that compare equal without being the same.

In DuckDB `INTERVAL 30 DAY = INTERVAL 1 MONTH` and `0.0 = -0.0`, also inside lists, structs and maps. A query can
still tell them apart, as by adding them to a date. So whatever decides that a row has not changed must compare a
*discriminator* beside each such value: an expression that differs between its lookalikes.

All NaNs count as one value, because Parquet files do not keep their signs.
"""

import re
from collections.abc import Mapping

from forge_dagster.core.datatypes import FLOATS
from forge_dagster.core.quoting import equal_on, ident, idents
from forge_dagster.sql.engine import Engine

_TYPES_WITH_LOOKALIKES = re.compile(r"\b(FLOAT|DOUBLE|INTERVAL|VARIANT)\b")


def has_lookalikes(type_: str) -> bool:
    """Return whether two different values of this type can compare equal."""
    return _TYPES_WITH_LOOKALIKES.search(type_) is not None


def discriminators(columns: Mapping[str, str], of: str = "") -> list[str]:
    """Return one expression for each column whose type has lookalikes. `of` is the alias of the columns' table.

    For a DOUBLE `x` it is `(x = 0 AND signbit(x))`. For other types it is the value as text.
    """
    expressions = []
    for name, type_ in columns.items():
        value = idents([name], of)
        if type_ in FLOATS:
            expressions.append(f"({value} = 0 AND signbit({value}))")
        elif has_lookalikes(type_):
            expressions.append(f"replace({value}::TEXT, '-nan', 'nan')")
    return expressions


def identical_sql(columns: Mapping[str, str], left: str, right: str) -> str:
    """Return the condition that the rows with the aliases `left` and `right` hold the very same values."""
    pairs = zip(discriminators(columns, left), discriminators(columns, right), strict=True)
    return " AND ".join(
        [equal_on(columns, left, right), *(f"{one} IS NOT DISTINCT FROM {other}" for one, other in pairs)]
    )


def has_lookalike_rows(engine: Engine, rows: str, columns: Mapping[str, str]) -> bool:
    """Return whether a query has two rows that are equal but not identical. DISTINCT would keep either of them."""
    suspects = {name: type_ for name, type_ in columns.items() if has_lookalikes(type_)}
    if not suspects:
        return False
    if all(type_ in FLOATS for type_ in suspects.values()):
        # Zero is the only float with a lookalike.
        has_zero = " OR ".join(f"{ident(name)} = 0" for name in suspects)
        rows = f"FROM ({rows}) WHERE {has_zero}"
    variants = f"count(DISTINCT row({', '.join(discriminators(suspects))}))"
    return engine.exists(f"SELECT 1 FROM ({rows}) GROUP BY {idents(columns)} HAVING {variants} > 1")
