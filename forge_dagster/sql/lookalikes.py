"""Tells apart values that compare equal without being the same.

In DuckDB `INTERVAL 30 DAY = INTERVAL 1 MONTH` and `0.0 = -0.0`, also inside lists, structs and maps. A query can
still tell them apart, as by adding them to a date. So whatever decides that a row has not changed must compare a
*discriminator* beside each such value: an expression that differs between its lookalikes.

All NaNs count as one value, because Parquet files do not keep their signs.
"""

import re
from collections.abc import Mapping

from forge_dagster.core.datatypes import FLOATS
from forge_dagster.core.quoting import ident, idents, same
from forge_dagster.sql.engine import Engine

_LOOSE = re.compile(r"\b(FLOAT|DOUBLE|INTERVAL|VARIANT)\b")


def has_lookalikes(type_: str) -> bool:
    """Whether two different values of this type can compare equal."""
    return _LOOSE.search(type_) is not None


def discriminators(columns: Mapping[str, str], of: str = "") -> list[str]:
    """One expression for each column whose type has lookalikes. `of` is the alias of the columns' table."""
    found = []
    for name, type_ in columns.items():
        value = idents([name], of)
        if type_ in FLOATS:
            found.append(f"({value} = 0 AND signbit({value}))")
        elif has_lookalikes(type_):
            found.append(f"replace({value}::TEXT, '-nan', 'nan')")
    return found


def identical_sql(columns: Mapping[str, str], left: str, right: str) -> str:
    """The condition that two rows hold the very same values in these columns."""
    pairs = zip(discriminators(columns, left), discriminators(columns, right), strict=True)
    return " AND ".join([same(columns, left, right), *(f"{one} IS NOT DISTINCT FROM {other}" for one, other in pairs)])


def has_lookalike_rows(engine: Engine, rows: str, columns: Mapping[str, str]) -> bool:
    """Whether a query has two rows that are equal but not identical. DISTINCT would keep either of them."""
    loose = {name: type_ for name, type_ in columns.items() if has_lookalikes(type_)}
    if not loose:
        return False
    if all(type_ in FLOATS for type_ in loose.values()):
        rows = f"FROM ({rows}) WHERE {' OR '.join(f'{ident(name)} = 0' for name in loose)}"
    variants = f"count(DISTINCT row({', '.join(discriminators(loose))}))"
    return engine.exists(f"SELECT 1 FROM ({rows}) GROUP BY {idents(columns)} HAVING {variants} > 1")
