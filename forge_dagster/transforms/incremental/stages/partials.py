"""Computes aggregates from partial ones, which can be updated from a change and added up over several groups.

    avg(x)      from  sum(x), count(x)
    var_pop(x)  from  sum(x), count(x), sum(x * x)

Only exact numbers are added up. A sum of floats would keep the rounding errors of rows that are long gone.
"""

from forge_dagster.core import datatypes
from forge_dagster.core.quoting import literal
from forge_dagster.sql import nodes
from forge_dagster.sql.binding import is_dot_call
from forge_dagster.sql.functions import name_set
from forge_dagster.sql.tree import Tree, arguments, function_name, parse, rewrite
from forge_dagster.transforms.incremental.select import SelectRelation

_WHOLE_NUMBERS = name_set("TINYINT SMALLINT INTEGER BIGINT UTINYINT USMALLINT UINTEGER")
_EXTREMES = {"min": "min", "max": "max", "bool_and": "min", "bool_or": "max"}
_AVERAGES = name_set("avg mean")
_VARIANCES = name_set("stddev stddev_pop stddev_samp var_pop var_samp variance")


def can_be_merged(call: Tree, argument_type: str, is_final: bool) -> bool:
    """Return whether `Partials.merge` takes an aggregate, given the type of its first argument.

    A variance may differ from DuckDB's in its last bit, which `round` or a comparison could magnify. So it qualifies
    only if it `is_final`, and the query computes nothing from it.
    """
    name = function_name(call)
    if call["distinct"] or call["export_state"] or len(arguments(call)) > 1 or is_dot_call(call):
        return False
    if name in _EXTREMES:
        return argument_type == "BOOLEAN" or not (name.startswith("bool") or datatypes.nested_parts(argument_type)[0])
    if name in ("count", "count_star"):
        return bool(arguments(call)) == (name == "count")
    is_exact = argument_type in _WHOLE_NUMBERS or datatypes.decimal_digits(argument_type) is not None
    if name == "sum":
        return is_exact or argument_type in ("BOOLEAN", "HUGEINT")
    return is_exact and (name in _AVERAGES or (is_final and name in _VARIANCES))


class Partials:
    """Collects the aggregate columns of a stage, and writes the SQL that reads them."""

    def __init__(self, select: SelectRelation, regroups: bool) -> None:
        """If `regroups` is set, one group of the SELECT may be several rows of the stage."""
        self._select = select
        self._regroups = regroups
        #: The stage's aggregates, each with its column's name as the alias.
        self._by_form: dict[str, Tree] = {}
        self.column(nodes.call("count_star"))

    @property
    def items(self) -> list[Tree]:
        return list(self._by_form.values())

    def column(self, call: Tree) -> str:
        """Return the name of the stage's column for an aggregate."""
        aliased = nodes.with_alias(call, f"_stage_total{len(self._by_form)}")
        return str(self._by_form.setdefault(self._select.scope.canonical_form(call), aliased)["alias"])

    def merge(self, call: Tree, argument_type: str) -> str:
        """Return SQL over the stage's columns that has the value of an aggregate, though perhaps not its type."""
        name, values, where = function_name(call), arguments(call), call["filter"]
        if name in _EXTREMES:
            return self._read(_EXTREMES[name], values, where)
        count = self._read("count" if values else "count_star", values, where)
        if name.startswith("count"):
            return count
        total = self._read("sum", values, where)
        if name == "sum":
            return total
        if name in _AVERAGES:
            return self._average(total, count, argument_type, where)
        squares = self._read("sum", [self._square(values[0], argument_type)], where)
        return _variance(name, _unscaled(total, argument_type), squares, count, argument_type)

    def _read(self, function: str, values: list[Tree], where: Tree | None) -> str:
        column = self.column(nodes.call(function, *values, where=where))
        if not self._regroups:
            return column
        if function.startswith("count"):
            return f"coalesce(sum({column}), 0)"
        return f"{function}({column})"

    def _average(self, total: str, count: str, type_: str, where: Tree | None) -> str:
        """Divide exactly as DuckDB does, so that not even the last bit differs, which `round` could magnify."""
        grouping = self._select.grouping
        if not (grouping.group_by or grouping.has_grouping_sets or where):
            return f"{total}::DOUBLE / nullif({count}, 0)"
        # Otherwise it divides with more bits than a DOUBLE has. Only its own last step of avg does the same.
        precision, _ = datatypes.decimal_digits(type_) or (0, 0)
        signature = type_ if precision > 4 else f"DECIMAL(18,{_scale(type_)})" if precision else "BIGINT"
        state = f"{{'count': {count}::UBIGINT, 'value': coalesce({_unscaled(total, type_)}, 0)}}"
        return f"finalize(to_aggregate_state({state}, 'avg', {literal([signature])}))"

    def _square(self, value: Tree, type_: str) -> Tree:
        unscaled = _unscaled("x", type_)
        query = parse(self._select.engine, f"SELECT {unscaled} * {unscaled}")
        assert query is not None
        square: Tree = rewrite(query["select_list"][0], lambda node: value if "column_names" in node else None)
        return square


def _scale(type_: str) -> int:
    return (datatypes.decimal_digits(type_) or (0, 0))[1]


def _unscaled(value: str, type_: str) -> str:
    """Return the digits of a number as an integer: 1250 for the DECIMAL(9,2) 12.50."""
    if scale := _scale(type_):
        return f"({value}::DECIMAL(38,{scale}) * {10**scale})::HUGEINT"
    return f"{value}::HUGEINT"


def _variance(name: str, total: str, squares: str, count: str, type_: str) -> str:
    """Return a variance or standard deviation. The subtraction is exact, so it loses no digits."""
    degrees_of_freedom = count if name.endswith("_pop") else f"({count} - 1)"
    spread = f"({count} * {squares} - {total} * {total})::DOUBLE / 1e{2 * _scale(type_)}"
    variance = f"{spread} / nullif({count}::DOUBLE * {degrees_of_freedom}, 0)"
    return f"sqrt({variance})" if name.startswith("stddev") else variance
