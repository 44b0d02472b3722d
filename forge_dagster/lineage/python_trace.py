"""Traces rows of a Python transform's result back to the rows of its inputs.

FORGE cannot see into a function, so it looks for columns that the function has copied unchanged and that identify
input rows: its `per` columns, or a key. The traced input rows are those with the same values in these columns. If there
are no such columns, every row of the input counts, and the trace says that it is not exact.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from forge_dagster.core.quoting import ident, idents
from forge_dagster.core.table_names import find_name
from forge_dagster.core.tables import TableState
from forge_dagster.lineage.traced_rows import RowHashes, TracedRows, row_hash_sql
from forge_dagster.sql.engine import Engine
from forge_dagster.transforms.python_recipe import PythonRecipe

#: Columns of the result, each with the column of an input that it copies.
_Copies = dict[str, str]


@dataclass(frozen=True)
class PythonTracer:
    """Traces rows through one build of a Python transform."""

    engine: Engine
    recipe: PythonRecipe
    inputs: Mapping[str, TableState]
    result: TableState
    #: Returns the declared key of a dataset.
    keys: Callable[[str], Sequence[str]]

    def trace_inputs(self, traced: TracedRows) -> Iterator[TracedRows]:
        """Yield the rows and columns of each input from which some rows of the result were made."""
        declared = [self._declared_origins(name) for name in traced.columns]
        origins = [origin for column_origins in declared for origin in column_origins or ()]
        for table, state in self.inputs.items():
            if None in declared:
                columns = frozenset(state.columns)
            else:
                names = [name for origin_table, name in origins if origin_table == table]
                columns = frozenset(find_name(name, state.columns) or name for name in names)
            if columns or not origins:
                yield self._trace_input(traced, table, columns)

    def _trace_input(self, traced: TracedRows, table: str, columns: frozenset[str]) -> TracedRows:
        for copies in self._identifying_copies(traced.table, table):
            if self._are_unchanged(copies, table):
                types = [self.inputs[table].columns[column] for column in copies.values()]
                row_hash = row_hash_sql(map(ident, copies), types)
                hashes = f"SELECT {row_hash} FROM ({self.engine.scan(self.result)}) WHERE {traced.condition}"
                condition = RowHashes(self.engine.materialize(hashes), types).matches_columns(copies.values())
                return TracedRows(table, columns, condition)
        inexact_reason = (
            f"{traced.table} is Python, and its result repeats neither per columns nor a key of {table}. "
            f"So every row of {table} counts."
        )
        return TracedRows(table, columns, "true", inexact_reason)

    def _declared_origins(self, name: str) -> Sequence[tuple[str, str]] | None:
        """Return the tables and columns that the function's `lineage` gives for a column, or None if it has none."""
        declared_name = find_name(name, self.recipe.lineage)
        return self.recipe.lineage[declared_name] if declared_name else None

    @property
    def _per_columns(self) -> tuple[str, ...]:
        return self.recipe.per if isinstance(self.recipe.per, tuple) else ()

    def _likely_copies(self, table: str) -> _Copies:
        """Return the result's columns that are declared to come from this input, or have a name that only it has."""
        copies = {}
        for name in self.result.columns:
            origins = self._declared_origins(name)
            if origins is None and find_name(name, self._per_columns):
                origins = [(table, name)]
            elif origins is None:
                origins = [(other, name) for other, state in self.inputs.items() if find_name(name, state.columns)]
            if len(origins) == 1:
                [(origin_table, origin_name)] = origins
                if origin_table == table and (column := find_name(origin_name, self.inputs[table].columns)):
                    copies[name] = column
        return copies

    def _identifying_copies(self, dataset: str, table: str) -> Iterator[_Copies]:
        """Yield the sets of copied columns that might identify an input's rows, the most reliable first."""
        copies = self._likely_copies(table)

        # The columns by which the function is called, or the input's key, if the result has all of them.
        for identifying in (self._per_columns, self.keys(table)):
            unchanged = {
                name: column
                for name, column in copies.items()
                if find_name(column, identifying) and self._are_unchanged({name: column}, table)
            }
            if identifying and len(set(unchanged.values())) == len(identifying):
                yield unchanged

        # The result's own key, if all of it is copied from this input.
        result_key = [find_name(name, copies) for name in self.keys(dataset)]
        if result_key and all(result_key):
            yield {name: copies[name] for name in result_key if name}

        # For a function that works row by row, any column that happens to be unique in its input.
        if self.recipe.per == "row" and table == self.recipe.inputs[0]:
            rows = self.engine.scan(self.inputs[table])
            for name, column in copies.items():
                if not self.engine.exists(f"SELECT 1 FROM ({rows}) GROUP BY {ident(column)} HAVING count(*) > 1"):
                    yield {name: column}

    def _are_unchanged(self, copies: _Copies, table: str) -> bool:
        """Return whether each combination of values that the result has in these columns also occurs in the input."""
        state = self.inputs[table]
        result = self.engine.scan(self.result)
        casts = {name: f"TRY_CAST({ident(name)} AS {state.columns[column]})" for name, column in copies.items()}
        input_values = f"SELECT {idents(copies.values())} FROM ({self.engine.scan(state)})"
        if self.engine.exists(f"SELECT {', '.join(casts.values())} FROM ({result}) EXCEPT {input_values}"):
            return False
        # A value that cannot be cast becomes NULL, which the input may well have.
        cast_fails = " OR ".join(f"{ident(name)} IS NOT NULL AND {cast} IS NULL" for name, cast in casts.items())
        return not self.engine.exists(f"FROM ({result}) WHERE {cast_fails}")
