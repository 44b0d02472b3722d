"""Traces some rows of a query's result back to the input rows whose values flow into them.

**Idea.** Nothing is recorded during a build. The trace runs each SELECT again with a probe (see `probes`), keeps the
traced rows, and reads from their probes which rows of the relation below went into them:

    SELECT DISTINCT unnest(_forge_probe) FROM (<the SELECT with a probe>) t(c0, c1) WHERE hash(c0, c1) IN (FROM traced)

It repeats this with that relation until it reaches the inputs. Rows are known only by the hash of their values.

**Invariant.** The trace misses no row. Where it cannot be exact, it takes in more rows and says why.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

from forge_dagster.core.quoting import ident, table_ident
from forge_dagster.core.tables import INTERNAL_PREFIX, InferredSchema, TableState
from forge_dagster.lineage.probes import PROBE_COLUMN, Prober, UntraceableError, with_probe
from forge_dagster.lineage.traced_rows import RowHashes, TracedRows, row_hash_sql
from forge_dagster.sql import nodes
from forge_dagster.sql.column_lineage.analysis import standalone_sql
from forge_dagster.sql.column_lineage.edges import ROWS
from forge_dagster.sql.column_lineage.queries import analyse_query
from forge_dagster.sql.column_lineage.relations import (
    InputTable,
    OutputColumn,
    Pivot,
    Relation,
    Select,
    SetOperation,
    Use,
    edges_of,
    uses_of,
)
from forge_dagster.sql.engine import Engine, SqlError
from forge_dagster.sql.functions import AGGREGATES
from forge_dagster.sql.tree import Tree, function_name, walk

#: Takes SQL for each column of a relation, and returns the condition that holds for the traced rows.
RowFilter = Callable[[Sequence[str]], str]
#: Aggregates that give the same result in each run, even over floats.
_EXACT_AGGREGATES = {"count", "count_star", "min", "max"}
_PARTITION_COLUMN = f"{INTERNAL_PREFIX}partition"


def trace_query(
    engine: Engine, query: str, inputs: Mapping[str, TableState], result: TableState, traced: TracedRows
) -> list[TracedRows]:
    """Return the rows of the inputs behind the `traced` rows of `result`, which the query made from these inputs."""

    def bind_rows() -> None:
        for table, state in inputs.items():
            engine.bind(table, engine.scan(state))

    bind_rows()
    schemas = {table: InferredSchema(state.columns) for table, state in inputs.items()}
    relation, names = analyse_query(engine, query, schemas, bind_rows), list(result.columns)
    positions = _output_positions(relation, names)
    if positions is None:
        return _every_row([*relation.all_columns(), Use(relation.rows)], "columns that only the data tells")
    outputs = [relation.outputs[at] for at, name in zip(positions, names, strict=True) if name in traced.columns]

    functions = {function_name(node) for node in walk(relation.query or {})}
    prober = Prober(engine, inputs, sums_floats=bool(functions & (AGGREGATES - _EXACT_AGGREGATES)))
    types = prober.repeatable_types(result.columns.values())
    hashes = f"SELECT {row_hash_sql(map(ident, names), types)} FROM ({engine.scan(result)}) WHERE {traced.condition}"
    row_filter = partial(_filter_reordered, RowHashes(engine.materialize(hashes), types), positions)

    tracer = _Tracer(engine, prober)
    found = tracer.trace(relation, outputs, row_filter)
    if not found and not engine.exists(tracer.rows_sql(relation, row_filter)):
        return _every_row(uses_of(outputs) or [Use(relation.rows)], "a result that differs when it is computed again")
    return found


def _output_positions(relation: Relation, names: Sequence[str]) -> list[int] | None:
    """Return the position among a relation's outputs of each stored column, or None if they cannot be matched."""
    if relation.unknown_columns:
        return None
    matches = [relation.outputs_named(name) for name in names]
    if all(matches):
        return [relation.outputs.index(outputs[0]) for outputs in matches]
    return list(range(len(names))) if len(names) == len(relation.outputs) else None


def _every_row(uses: Sequence[Use], cause: str) -> list[TracedRows]:
    """The fallback: returns all rows of each input whose values flow into these uses."""
    columns = defaultdict(set)
    for edge in edges_of(uses):
        if edge.way == "value":
            columns[edge.source.table].add(edge.source.name)
    return [
        TracedRows(table, frozenset(names - {ROWS}), "true", f"Because of {cause}, every row of {table} counts.")
        for table, names in columns.items()
    ]


def _filter_reordered(row_filter: RowFilter, positions: Sequence[int | None], values: Sequence[str]) -> str:
    """Apply a filter to a relation that has the filter's columns at these positions, or lacks them."""
    return row_filter(["NULL" if position is None else values[position] for position in positions])


def _positional_names(relation: Relation) -> list[str]:
    return [f"c{position}" for position in range(len(relation.outputs))]


@dataclass(frozen=True)
class _Tracer:
    engine: Engine
    prober: Prober

    def trace(self, relation: Relation, outputs: Sequence[OutputColumn], row_filter: RowFilter) -> list[TracedRows]:
        """Return the input rows behind some outputs of some rows. Without outputs, it traces why the rows exist."""
        try:
            match relation:
                case InputTable():
                    return self._trace_input(relation, outputs, row_filter)
                case SetOperation():
                    return list(self._trace_set_operation(relation, outputs, row_filter))
                case Pivot():
                    return list(self._trace_pivot(relation, outputs, row_filter))
                case Select():
                    found = list(self._trace_select(relation, outputs, row_filter))
                    # A value that no row gives, such as the NULL of an outer join, comes from the rows that exist.
                    return found or list(self._trace_select(relation, [], row_filter))
            cause = "a recursive CTE"
        except UntraceableError as error:
            cause = str(error)
        except RecursionError:
            cause = "the depth of the query"
        except SqlError as error:
            if error.systemic:
                raise
            cause = "a part of the query that cannot be run alone"
        return _every_row(uses_of(outputs), cause) or _every_row([Use(relation.rows)], cause)

    def rows_sql(self, relation: Relation, row_filter: RowFilter, query: Tree | None = None) -> str:
        """Return a relation's traced rows, with the columns c0, c1 and so on. `query` may stand in for its own."""
        sql, names = (
            standalone_sql(self.engine, query or relation.query or {}, relation.ctes),
            _positional_names(relation),
        )
        return f"FROM ({sql}) t({', '.join(names)}) WHERE {row_filter(names)}"

    def _trace_hashes(
        self, relation: Relation, outputs: Sequence[OutputColumn], hashes: str, inexact_reason: str = ""
    ) -> Iterator[TracedRows]:
        """Go on with those rows of a relation whose hashes a query returns."""
        table = self.engine.materialize(hashes)
        if self.engine.exists(f"FROM {table}"):
            for rows in self.trace(relation, outputs, RowHashes(table, self.prober.hash_types(relation))):
                yield replace(rows, inexact_reason=rows.inexact_reason or inexact_reason)

    def _trace_input(
        self, table: InputTable, outputs: Sequence[OutputColumn], row_filter: RowFilter
    ) -> list[TracedRows]:
        condition = row_filter([ident(output.name or "") for output in table.outputs])
        if not self.engine.exists(f"FROM {table_ident(table.name)} WHERE {condition}"):
            return []
        return [TracedRows(table.name, frozenset(output.name for output in outputs if output.name), condition)]

    def _trace_set_operation(
        self, operation: SetOperation, outputs: Sequence[OutputColumn], row_filter: RowFilter
    ) -> Iterator[TracedRows]:
        """A traced row comes from the equal rows of each operand."""
        for operand, known in operation.positions.items():
            if not known:
                raise UntraceableError("a set operation whose columns are not known")
            # With BY NAME, later operands may have added columns that this one lacks.
            positions = known + [None] * (len(operation.outputs) - len(known))
            wanted = [positions[operation.outputs.index(output)] for output in outputs]
            operand_outputs = [operand.outputs[position] for position in wanted if position is not None]
            rows = self.rows_sql(operand, partial(_filter_reordered, row_filter, positions))
            row_hash = row_hash_sql(_positional_names(operand), self.prober.hash_types(operand))
            yield from self._trace_hashes(operand, operand_outputs, f"SELECT DISTINCT {row_hash} {rows}")

    def _trace_pivot(
        self, pivot: Pivot, outputs: Sequence[OutputColumn], row_filter: RowFilter
    ) -> Iterator[TracedRows]:
        """A traced row comes from the source rows that have its kept columns, and its pivoted or unpivoted value."""
        source = pivot.source
        source_names, source_types = _positional_names(source), self.prober.hash_types(source)
        pivot_names, pivot_types = _positional_names(pivot), self.prober.hash_types(pivot)
        kept = [(position, source.outputs.index(output)) for position, output in enumerate(pivot.kept)]

        def agrees_with_traced_row(pairs: Sequence[tuple[int, int]]) -> str:
            """Return a condition on source rows. Each pair has a position in the pivot and one in the source."""
            types = [pivot_types[position] for position, _ in pairs]
            row_hash = row_hash_sql((pivot_names[position] for position, _ in pairs), types)
            hashes = self.engine.materialize(f"SELECT {row_hash} {self.rows_sql(pivot, row_filter)}")
            return RowHashes(hashes, types)([source_names[position] for _, position in pairs])

        for output in outputs or [pivot.rows]:
            sources = _value_sources(output, source)
            query = {**(source.query or {}), "where_clause": nodes.conjunction(pivot.cell_conditions.get(output, []))}
            rows, condition, reason = self.rows_sql(source, lambda _: "true", query), "", ""
            is_unpivoted_value = not pivot.cell_conditions and output in pivot.outputs[len(kept) :] and bool(sources)
            if is_unpivoted_value:
                values = [(pivot.outputs.index(output), source.outputs.index(column)) for column in sources]
                has_value = f"({' OR '.join(agrees_with_traced_row([*kept, pair]) for pair in values)})"
                if self.engine.exists(f"{rows} AND {has_value}"):
                    condition = has_value
                else:
                    reason = "Every row with the same values in the columns that UNPIVOT keeps counts."
            condition = condition or agrees_with_traced_row(kept)
            hashes = f"SELECT DISTINCT {row_hash_sql(source_names, source_types)} {rows} AND {condition}"
            yield from self._trace_hashes(source, sources, hashes, reason)

    def _trace_select(
        self, select: Select, outputs: Sequence[OutputColumn], row_filter: RowFilter
    ) -> Iterator[TracedRows]:
        for probe in self.prober.probes(select, outputs):
            query = with_probe(select, probe.hashes)
            if probe.window:
                rows = self._partition_rows_sql(select, query, probe.window["partitions"], row_filter)
            else:
                rows = self.rows_sql(select, row_filter, query)
            hashes = f"SELECT DISTINCT unnest({PROBE_COLUMN}) {rows}"
            yield from self._trace_hashes(probe.relation, probe.outputs, hashes, probe.inexact_reason)

    def _partition_rows_sql(self, select: Select, query: Tree, keys: Sequence[Tree], row_filter: RowFilter) -> str:
        """Return all rows of a probed query that share a window's partition with a traced row, before QUALIFY."""
        # The 1 keeps the call valid for a window without PARTITION BY.
        partition = self.prober.expression("hash(1)")
        partition["arguments"] += [{"name": "", "expression": key} for key in keys]
        traced_rows = self.rows_sql(select, row_filter, with_probe(select, partition))
        partitions = self.engine.materialize(f"SELECT DISTINCT {PROBE_COLUMN} {traced_rows}")
        items = [*query["select_list"], nodes.with_alias(partition, _PARTITION_COLUMN)]
        all_rows = {**query, "select_list": items, "qualify": None, "modifiers": []}
        return self.rows_sql(select, lambda _: f"{_PARTITION_COLUMN} IN (FROM {partitions})", all_rows)


def _value_sources(output: OutputColumn, source: Select) -> list[OutputColumn]:
    """Return the columns of a pivot's source whose values flow into one of the pivot's outputs."""
    used = {use.output for use in output.uses if use.way == "value"}
    return [column for column in source.outputs if column in used or any(use.output in used for use in column.uses)]
