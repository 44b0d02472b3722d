"""Builds probes. A probe is an extra column of a SELECT that lists the hashes of the rows behind each result row.

To trace `total` back to the rows of `orders`:

    before:  SELECT region, sum(amount) AS total FROM orders o GROUP BY region
    after:   SELECT region, sum(amount) AS total, flatten(list([hash(o.id, o.region, o.amount)])) AS _forge_probe
             FROM orders o GROUP BY region

**Idea.** A probe starts as the hash of one row of a table in the FROM clause. It then takes the same path as the traced
value: through the same aggregate with the same FILTER, through the same window, and out of the same subquery.

**Invariant.** A probe lists every row whose values flow into the result row. If it may list more, it says why.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from forge_dagster.core.datatypes import FLOATS
from forge_dagster.core.quoting import ident
from forge_dagster.core.tables import INTERNAL_PREFIX, TableState
from forge_dagster.lineage.traced_rows import row_hash_sql
from forge_dagster.sql import nodes
from forge_dagster.sql.binding import column_path
from forge_dagster.sql.column_lineage.analysis import standalone_sql
from forge_dagster.sql.column_lineage.edges import ROWS
from forge_dagster.sql.column_lineage.relations import FromItem, InputTable, OutputColumn, Relation, Select, Use
from forge_dagster.sql.engine import Engine, SqlError
from forge_dagster.sql.functions import is_aggregate
from forge_dagster.sql.tree import Tree, find_modifier, function_name, has_plain_distinct, is_window, parse, rewrite

PROBE_COLUMN = f"{INTERNAL_PREFIX}probe"
#: In the SQL for `Prober.expression`, this name marks where a tree is put in.
_HOLE = f"{INTERNAL_PREFIX}hole"
#: Window functions that take their value from one row.
_ONE_ROW_WINDOWS = ("lag", "lead", "first_value", "last_value", "nth_value")
#: Members of a FROM clause that compute their rows, so that the trace goes on to their arguments.
_COMPUTED_TABLES = ("TABLE_FUNCTION", "EXPRESSION_LIST")


class UntraceableError(Exception):
    """A construct cannot be traced row by row. The text names it."""


class Probe(NamedTuple):
    """An expression that lists rows of `relation`, whose `outputs` the trace follows next."""

    relation: Relation
    outputs: list[OutputColumn]
    #: The expression. Its value is a list of row hashes.
    hashes: Tree
    #: If set, the lists of all rows in the same partition of this window count too.
    window: Tree | None = None
    #: Why the list may have more rows than are needed, if it may.
    inexact_reason: str = ""


def with_probe(select: Select, hashes: Tree) -> Tree:
    """Return the query of a SELECT with a probe as its last column."""
    query = select.query or {}
    # With a probe, DISTINCT no longer merges rows, so a LIMIT after it would keep the wrong ones. Both are dropped,
    # since the trace picks its rows by their values anyway.
    modifiers = [] if has_plain_distinct(query) else query["modifiers"]
    items = [*query["select_list"], nodes.with_alias(hashes, PROBE_COLUMN)]
    return {**query, "select_list": items, "modifiers": modifiers}


@dataclass(frozen=True)
class Prober:
    """Builds the probes for the SELECTs of one query."""

    engine: Engine
    inputs: Mapping[str, TableState]
    #: Whether the query may add up floats, whose last digits can differ from run to run.
    sums_floats: bool
    _hash_types: dict[Relation, list[str]] = field(default_factory=dict)

    def repeatable_types(self, types: Iterable[str]) -> list[str]:
        """Return the types to which computed values are cast for hashing. Sums of floats lose their last digits."""
        return ["FLOAT" if self.sums_floats and type_ in FLOATS else type_ for type_ in types]

    def hash_types(self, relation: Relation) -> list[str]:
        """Return the types by which a relation's rows are hashed. Raise SqlError for a correlated subquery."""
        if isinstance(relation, InputTable):
            return list(self.inputs[relation.name].columns.values())
        if relation.query is None:
            raise UntraceableError("a recursive CTE")
        if relation not in self._hash_types:
            columns = self.engine.describe(standalone_sql(self.engine, relation.query, relation.ctes))
            self._hash_types[relation] = self.repeatable_types(type_ for _, type_ in columns)
        return self._hash_types[relation]

    def _is_uncorrelated(self, relation: Relation) -> bool:
        try:
            self.hash_types(relation)
        except SqlError:
            return False
        return True

    def expression(self, sql: str, inserted: Tree | None = None) -> Tree:
        """Parse an expression. `inserted` takes the place of _HOLE, which may stand as a column or as a table."""
        tree: Tree = (parse(self.engine, f"SELECT {sql}") or {})["select_list"][0]
        if inserted is None:
            return tree

        def insert(node: Tree) -> Tree | None:
            if node.get("type") == "BASE_TABLE":
                return nodes.subquery(inserted)
            return nodes.with_alias(inserted, "") if column_path(node) == [_HOLE] else None

        filled: Tree = rewrite(tree, insert)
        return filled

    def probes(self, select: Select, outputs: Sequence[OutputColumn], *, all_rows: bool = False) -> Iterator[Probe]:
        """Yield a probe for each path on which values flow from a table or subquery into some outputs.

        `all_rows` says that every row of its FROM clause is traced, so that none has to be told from another.
        """
        for source, within, used in _SourceFinder(select).find(outputs):
            inner = source.inner if isinstance(source, FromItem) else source
            if isinstance(source, FromItem) and self._is_uncorrelated(inner):
                probes = [Probe(inner, used, self._hash_of_row(source))]
            elif isinstance(inner, Select):
                is_lateral = isinstance(source, FromItem) and not all_rows
                probes = list(self._subquery_probes(inner, used, is_lateral))
            else:
                raise UntraceableError("a set operation in a subquery")
            for probe in probes:
                yield self._through_window(self._through_aggregate(probe, select, within), within)

    def _hash_of_row(self, item: FromItem) -> Tree:
        """Return `[hash(t.a, t.b, ...)]` for a member of a FROM clause, and give the member an alias if needed."""
        item.alias = item.node["alias"] = item.alias or f"{INTERNAL_PREFIX}item{id(item)}"
        values = [f"{ident(item.alias)}.{ident(output.name or '')}" for output in item.outputs]
        return self.expression(f"[{row_hash_sql(values, self.hash_types(item.inner))}]")

    def _subquery_probes(self, subquery: Select, outputs: Sequence[OutputColumn], is_lateral: bool) -> Iterator[Probe]:
        """Yield probes that hold a probed copy of a subquery, so that it can still see the row around it."""
        for probe in self.probes(subquery, outputs, all_rows=_only_passes_on(subquery)):
            if probe.window:
                raise UntraceableError("a window in a subquery")
            probed = with_probe(subquery, probe.hashes)
            hashes = self.expression(f"(SELECT flatten(list({PROBE_COLUMN})) FROM {_HOLE})", probed)
            reason = probe.inexact_reason
            if is_lateral and not subquery.is_grouped and not find_modifier(subquery.query or {}, "LIMIT"):
                reason = "Every row that a LATERAL subquery gives for a traced row counts."
            yield probe._replace(hashes=hashes, inexact_reason=reason)

    def _through_aggregate(self, probe: Probe, select: Select, within: Sequence[Tree]) -> Probe:
        """In a SELECT that groups, turn a probe into `flatten(list(probe) FILTER (<the aggregate's filter>))`."""
        if not select.is_grouped:
            return probe
        lists = self.expression(f"list({_HOLE})", probe.hashes)
        condition = next((call["filter"] for call in within if is_aggregate(call)), None)
        return probe._replace(hashes=self.expression(f"flatten({_HOLE})", {**lists, "filter": condition}))

    @staticmethod
    def _through_window(probe: Probe, within: Sequence[Tree]) -> Probe:
        """Take a probe through the window that its value goes through, if there is one."""
        window = next(filter(is_window, within), None)
        if window is None:
            return probe
        if function_name(window) in _ONE_ROW_WINDOWS and not window["ignore_nulls"]:
            # lag(value, 2, default) becomes lag(probe, 2).
            value, *others = window["arguments"]
            return probe._replace(hashes={**window, "arguments": [{**value, "expression": probe.hashes}, *others[:1]]})
        reads_whole_partition = not (window["orders"] or window["filter_expr"]) and window["end"] == "CURRENT_ROW_RANGE"
        reason = "" if reads_whole_partition else "Every row of a window's partition counts, also outside its frame."
        return probe._replace(window=window, inexact_reason=probe.inexact_reason or reason)


def _only_passes_on(select: Select) -> bool:
    """Return whether a SELECT gives all rows of one subquery, as that around a macro's body does."""
    query = select.query or {}
    with_tables = [each for each in select.from_items if not isinstance(each.inner, Select) or each.inner.from_items]
    is_filtered = any(query.get(clause) for clause in ("where_clause", "having", "qualify", "modifiers", "sample"))
    is_cross_join = query["from_table"].get("ref_type") == "CROSS"
    return len(with_tables) == 1 and is_cross_join and not is_filtered and not select.is_grouped


class _Source(NamedTuple):
    """A member of the FROM clause or a subquery, whose `outputs` flow into a value through the calls `within`."""

    relation: Relation
    within: tuple[Tree, ...]
    outputs: list[OutputColumn]


class _SourceFinder:
    """Finds where the values of some outputs of one SELECT come from."""

    def __init__(self, select: Select) -> None:
        self._select = select
        self._found: dict[tuple[Relation, tuple[int, ...]], _Source] = {}

    def find(self, outputs: Sequence[OutputColumn]) -> list[_Source]:
        for uses in [output.uses for output in outputs] or [[]]:
            if not self._visit(uses, ()):
                # A constant comes from the rows as such.
                self._add_all_tables(())
        return list(self._found.values())

    def _add(self, relation: Relation, within: tuple[Tree, ...], outputs: Sequence[OutputColumn]) -> None:
        source = self._found.setdefault((relation, tuple(map(id, within))), _Source(relation, within, []))
        source.outputs.extend([output for output in outputs if output.name != ROWS and output not in source.outputs])

    def _add_all_tables(self, within: tuple[Tree, ...]) -> None:
        for item in self._select.from_items:
            if item.node["type"] not in _COMPUTED_TABLES:
                self._add(item, within, [])

    def _visit(self, uses: Sequence[Use], within: tuple[Tree, ...], seen: set[OutputColumn] | None = None) -> bool:
        """Add the sources of some uses, and return whether it found any.

        `seen` is set while it searches inside a source, for the columns that a correlated one takes from this SELECT.
        """
        select, found_any = self._select, False
        for use in uses:
            output, owner = use.output, use.output.owner
            if use.way != "value" or output in (seen or ()):
                continue
            calls = (*within, *use.within) if seen is None else within
            if output is select.source_rows:
                self._add_all_tables(calls)
                found_any = True
            elif isinstance(owner, FromItem) and owner in select.from_items:
                inner_column = output.uses[0].output
                if owner.node["type"] in _COMPUTED_TABLES:
                    found_any |= self._visit(inner_column.uses, calls)
                else:
                    self._add(owner, calls, [inner_column])
                    self._visit(output.uses, calls, seen=set())
                    found_any = True
            elif seen is not None:
                seen.add(output)
                found_any |= self._visit(output.uses, calls, seen)
            elif owner is select:
                # An alias of the select list.
                found_any |= self._visit(output.uses, calls)
            elif not isinstance(owner, FromItem):
                # A subquery in an expression.
                self._add(owner, calls, [output])
                self._visit(output.uses, calls, seen=set())
                found_any = True
        return found_any
