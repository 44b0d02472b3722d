"""Counts and sums up the objects of one type, in groups."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from forge_dagster.core.errors import InvalidError
from forge_dagster.core.quoting import ident
from forge_dagster.ontology.values.sets import null_if_empty_sql
from forge_dagster.services.objects.filters import comparable_property, single_valued_property
from forge_dagster.services.objects.listing import ObjectQuery, matching_sql
from forge_dagster.services.objects.visible import VisibleObjects

_FUNCTIONS = {
    "count": "count({})",
    "count_distinct": "count(DISTINCT {})",
    "sum": "sum({})",
    "avg": "avg({})",
    "min": "min({})",
    "max": "max({})",
}
METRIC_FUNCTIONS = tuple(_FUNCTIONS)
#: These take only a number.
ARITHMETIC_FUNCTIONS = ("sum", "avg")
#: What `count` takes to count the objects, and not the values of a property.
ALL_OBJECTS = "*"


@dataclass(frozen=True)
class Metric:
    #: One of METRIC_FUNCTIONS.
    function: str
    property: str


def aggregate(
    objects: VisibleObjects,
    query: ObjectQuery,
    group_by: Sequence[str],
    metrics: Mapping[str, Metric],
    *,
    limit: int,
    offset: int = 0,
) -> list[dict[str, Any]]:
    """Return a row for each group of the objects that a query lists, with its properties and its metrics by name.

    The rows are in the order of the groups' values. Grouped by a set, an object counts once for each of its values,
    or under NULL if it has none.
    """
    groups = list(dict.fromkeys(comparable_property(objects, name, "group by").name for name in group_by))
    if taken := next((name for name in groups if name in metrics), None):
        raise InvalidError(f'"{taken}" is the name of both a group and a metric.', hint="Rename the metric.")
    columns = [*map(ident, groups), *(_metric_sql(objects, metric) for metric in metrics.values())]
    positions = ", ".join(str(number) for number in range(1, len(groups) + 1))
    grouping = f"GROUP BY {positions} ORDER BY {positions}" if groups else ""
    members = matching_sql(objects, query)
    for name in groups:
        if objects.version.get_property(name).many:
            each_value = f"unnest(coalesce({null_if_empty_sql(ident(name))}, [NULL]))"
            members = f"SELECT * REPLACE ({each_value} AS {ident(name)}) FROM ({members})"
    rows = objects.session.engine.rows(
        f"SELECT {', '.join(columns)} FROM ({members}) {grouping} LIMIT {limit} OFFSET {offset}"
    )
    return [dict(zip([*groups, *metrics], row, strict=True)) for row in rows]


def _metric_sql(objects: VisibleObjects, metric: Metric) -> str:
    if (metric.function, metric.property) == ("count", ALL_OBJECTS):
        return "count(*)"
    prop = single_valued_property(objects, metric.property, "aggregate")
    if metric.function in ARITHMETIC_FUNCTIONS and not prop.is_number:
        raise InvalidError(f"{metric.function} takes a number, and {prop.name} is none.", fields={"column": prop.name})
    return _FUNCTIONS[metric.function].format(ident(prop.name))
